//! ATB's paths: `<device>_<pid>/<token>/<id>_<Name>[/<index>_<Name>].../<before|after>/<in|out>tensor<i>[_<name>].bin`.
//!
//! They are read as bytes, because the gates cannot afford to validate them.

/// The folder of one execution of an operation or kernel.
#[derive(Clone, Copy)]
pub struct Folder<'a> {
    /// `None` where ATB does not know it.
    pub device: Option<u32>,
    pub pid: u64,
    pub token: u64,
    pub operation: Operation<'a>,
}

/// The path below the token, such as `40_Decoder_layer/0_Attention`.
#[derive(Clone, Copy)]
pub struct Operation<'a>(pub &'a [u8]);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Before,
    After,
}

/// Which of an execution's tensors a file is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot {
    pub phase: Phase,
    pub is_output: bool,
    pub index: u64,
}

impl<'a> Folder<'a> {
    #[inline]
    pub fn parse(path: &'a [u8]) -> Option<Self> {
        let (device, rest) = match path.strip_prefix(b"-1_") {
            Some(rest) => (None, rest),
            None => number_before(b'_', path).map(|(device, rest)| (u32::try_from(device).ok(), rest))?,
        };
        let (pid, rest) = number_before(b'/', rest)?;
        let (token, rest) = number_before(b'/', rest)?;
        Some(Self { device, pid, token, operation: Operation(rest) })
    }

    /// The folder that a file is directly in, and the file's name. Every level of it is well formed.
    pub fn of_file(path: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (folder, name) = split_last(path)?;
        let is_well_formed = |folder: &Self| folder.operation.levels().all(|level| level.is_some());
        Some((Self::parse(folder).filter(is_well_formed)?, name))
    }

    pub fn of_tensor(path: &'a [u8]) -> Option<(Self, Slot)> {
        let (phase_folder, file) = split_last(path)?;
        let (folder, phase) = match Self::of_file(phase_folder)? {
            (folder, b"before") => (folder, Phase::Before),
            (folder, b"after") => (folder, Phase::After),
            _ => return None,
        };
        let output = file.strip_prefix(b"outtensor");
        let (index, _) = number(output.or(file.strip_prefix(b"intensor"))?)?;
        Some((folder, Slot { phase, is_output: output.is_some(), index }))
    }
}

impl<'a> Operation<'a> {
    /// The id or index and the type of each level, from the top. A type may have `_` in it.
    pub fn levels(self) -> impl Iterator<Item = Option<(u64, &'a [u8])>> {
        self.0.split(|&byte| byte == b'/').map(|level| number_before(b'_', level))
    }

    /// As the numbers of [`levels`](Self::levels), but it reads no further than it is asked to.
    #[inline]
    pub fn ids(self) -> impl Iterator<Item = u64> + Clone {
        let (mut rest, mut is_first) = (self.0, true);
        std::iter::from_fn(move || {
            if !std::mem::take(&mut is_first) {
                rest = &rest[rest.iter().position(|&byte| byte == b'/')? + 1..];
            }
            number(rest).map(|(id, _)| id)
        })
    }

    /// The operations that enclose this one, from the top, and then this one.
    pub fn lineage(self) -> impl Iterator<Item = Self> {
        let ends = (0..self.0.len()).filter(move |&at| self.0[at] == b'/');
        ends.map(move |end| Self(&self.0[..end])).chain([self])
    }

    pub fn class(self) -> &'a [u8] {
        let own = split_last(self.0).map_or(self.0, |(_, own)| own);
        number_before(b'_', own).map_or(own, |(_, class)| class)
    }

    /// Nothing else in the calls tells a kernel from an operation.
    #[inline]
    pub fn is_kernel(self) -> bool {
        self.0.ends_with(b"Kernel") && self.0.contains(&b'/')
    }
}

fn split_last(path: &[u8]) -> Option<(&[u8], &[u8])> {
    path.iter().rposition(|&byte| byte == b'/').map(|slash| (&path[..slash], &path[slash + 1..]))
}

#[inline]
fn number(text: &[u8]) -> Option<(u64, &[u8])> {
    let (mut value, mut rest) = (0u64, text);
    while let [digit @ b'0'..=b'9', after @ ..] = rest {
        (value, rest) = (value.wrapping_mul(10).wrapping_add(u64::from(digit - b'0')), after);
    }
    (1..20).contains(&(text.len() - rest.len())).then_some((value, rest))
}

#[inline]
fn number_before(separator: u8, text: &[u8]) -> Option<(u64, &[u8])> {
    let (value, rest) = number(text)?;
    Some((value, rest.strip_prefix(&[separator])?))
}
