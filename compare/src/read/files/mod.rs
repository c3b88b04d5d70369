//! Files of tensors. Only their headers are parsed; the numbers stay where they lie.

pub mod npy;
mod pickle;
pub mod safetensors;
pub mod torch;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tensortap_format::{DType, Shape, Strides, TensorView};

use super::atb;
use crate::model::{Datum, Numbers, Stored, StoredFile};
use crate::{Error, Result};

/// What is wrong with a file, without the file's name.
pub type Parsed<T> = std::result::Result<T, String>;

/// NumPy's limit. It bounds the recursion over a tensor's axes.
pub const MAX_AXES: usize = 64;
/// A broadcast tensor has more elements than its file, but a few bytes must not cost hours.
const MAX_BROADCAST_BYTES: usize = 16 << 30;

pub struct TensorFile {
    file: Arc<StoredFile>,
    /// A file that is just one tensor gives it the empty name.
    pub items: Vec<(String, Item)>,
    /// The classes of pickled objects, which only Python could rebuild.
    pub unopened: BTreeSet<String>,
}

pub enum Item {
    Tensor(Layout),
    Other(Datum),
}

/// Where a tensor lies in its file.
pub struct Layout {
    dtype: DType,
    shape: Shape,
    offset: u64,
    /// `None` for row-major.
    strides: Option<Strides>,
}

impl TensorFile {
    /// The format is told by the content, since `.bin`, `.pth` and `.ckpt` all name torch's.
    pub fn open(path: &Path) -> Result<Self> {
        let file = StoredFile::new(path.into(), false);
        let mut unopened = BTreeSet::new();
        let items = match file.bytes()? {
            bytes if bytes.starts_with(atb::bin::MAGIC) => atb::lone_file(path)?,
            bytes => parse(bytes, &mut unopened).map_err(|problem| Error::malformed(path, problem))?,
        };
        Ok(Self { file, items, unopened })
    }

    /// Reads the whole tensor, to summarise it. The result does not keep the file mapped.
    pub fn numbers(&self, layout: &Layout) -> Result<Numbers> {
        let view = layout.view(self.file.bytes()?).map_err(|problem| Error::malformed(self.file.path(), problem))?;
        let Layout { offset, ref strides, .. } = *layout;
        Ok(Numbers::of(&view, &Stored { file: self.file.clone(), offset, strides: strides.clone(), digest: None }))
    }
}

impl Layout {
    /// Fails unless the tensor lies wholly within `bytes`, which begin where the file does.
    fn view<'a>(&self, bytes: &'a [u8]) -> Parsed<TensorView<'a>> {
        if self.shape.len() > MAX_AXES {
            return Err(format!("a tensor has {} dimensions, and the limit is {MAX_AXES}", self.shape.len()));
        }
        let strides = self.strides.clone().unwrap_or_else(|| TensorView::row_major_strides(&self.shape));
        let memory = bytes.get(self.offset as usize..).unwrap_or_default();
        let view = TensorView::strided(memory, self.dtype, &self.shape, &strides)
            .map_err(|error| format!("it is cut short or corrupt: {error}"))?;
        if view.byte_len() > memory.len().max(MAX_BROADCAST_BYTES) {
            return Err(format!("a tensor of {} bytes is broadcast to {}", view.memory().len(), view.byte_len()));
        }
        Ok(view)
    }
}

fn parse(bytes: &[u8], unopened: &mut BTreeSet<String>) -> Parsed<Vec<(String, Item)>> {
    match bytes {
        [] => Err("it is empty".into()),
        [b'P', b'K', 3, 4, ..] => torch::parse(bytes, unopened),
        _ if bytes.starts_with(npy::MAGIC) => Ok(vec![(String::new(), npy::parse(bytes)?)]),
        _ if bytes.get(8) == Some(&b'{') => safetensors::parse(bytes),
        [0x80, 2..=5, ..] => {
            Err("it is a bare pickle, as torch wrote before 1.6. Load it and save it again with torch.save".into())
        }
        _ if bytes.starts_with(b"version https://git-lfs") => {
            Err("it is a Git LFS pointer. Fetch the data with `git lfs pull`".into())
        }
        _ => Err("it is not a .safetensors, .npy or .pt file, nor a dump.json or debug.json".into()),
    }
}

/// The path of a file that another file names, which must not lead out of `folder`.
pub fn named_in(folder: &Path, name: &str) -> Result<PathBuf> {
    let mut parts = Path::new(name).components();
    let (Some(Component::Normal(_)), None) = (parts.next(), parts.next()) else {
        return Err(Error::malformed(folder, format!("{name:?} is not a plain file name, and is not read")));
    };
    let path = folder.join(name);
    if path.is_file() { Ok(path) } else { Err(Error::malformed(&path, "it is missing")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(bytes: &[u8]) -> String {
        parse(bytes, &mut BTreeSet::new()).err().expect("it is refused")
    }

    #[test]
    fn empty_file() {
        assert_eq!(problem(b""), "it is empty");
    }

    #[test]
    fn file_of_another_kind() {
        assert!(problem(b"hello, world").starts_with("it is not a .safetensors"));
    }

    #[test]
    fn torch_file_of_before_zip() {
        assert!(problem(b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.").contains("save it again"));
    }

    #[test]
    fn git_lfs_pointer() {
        assert!(problem(b"version https://git-lfs.github.com/spec/v1\n").contains("git lfs pull"));
    }

    #[test]
    fn one_element_broadcast_to_a_terabyte() {
        let layout = Layout { dtype: DType::U8, shape: vec![1 << 40].into(), offset: 0, strides: Some(vec![0].into()) };
        assert!(layout.view(&[7]).unwrap_err().contains("is broadcast to"));
    }

    #[test]
    fn names_that_leave_the_folder() {
        for name in ["../x.pt", "/x.pt", "a/../../x.pt", "..", ".", ""] {
            assert!(named_in(Path::new("dump"), name).unwrap_err().to_string().contains("not a plain file name"));
        }
    }
}
