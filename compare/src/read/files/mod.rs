//! Files of tensors. Only their headers are parsed; the numbers stay where they lie.

pub mod npy;
mod pickle;
mod safetensors;
pub mod torch;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tensortap_format::{DType, Shape, Strides, TensorView};

use super::atb;
use super::folders::plain_file;
use super::limits::{TENSOR_ALLOWANCE, check_shape, max_expansion};
use crate::model::{Datum, Numbers, Stored, StoredFile, Tensor, Text};
use crate::{Error, Result};

/// What is wrong with a file, without the file's name.
pub type Parsed<T> = std::result::Result<T, String>;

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
            bytes => parse(bytes, &mut unopened)
                .and_then(|items| check_total_size(bytes, &items).map(|()| items))
                .map_err(|problem| Error::malformed(path, problem))?,
        };
        Ok(Self { file, items, unopened })
    }

    /// Reads the whole of a tensor, to summarise it. The result does not keep the file mapped.
    pub fn datum(&self, item: &Item) -> Result<Datum> {
        let layout = match item {
            Item::Tensor(layout) => layout,
            Item::Other(datum) => return Ok(datum.clone()),
        };
        let view = layout.view(self.file.bytes()?).map_err(|problem| Error::malformed(self.file.path(), problem))?;
        let Layout { offset, ref strides, .. } = *layout;
        let stored = Stored { file: self.file.clone(), offset, strides: strides.clone(), digest: None };
        let numbers = Arc::new(Numbers::of(&view, &stored));
        Ok(Datum::Tensor(Tensor { numbers, storage: 0, requires_grad: false, layout: Text::default() }))
    }
}

/// The one value of a file within `folder`.
pub fn only_value(folder: &Path, path: &Path) -> Result<Datum> {
    plain_file(folder, path)?;
    let file = TensorFile::open(path)?;
    let [(_, item)] = &file.items[..] else { return Err(Error::malformed(path, "it is not one plain tensor")) };
    file.datum(item)
}

impl Layout {
    /// Fails unless the tensor lies wholly within `bytes`, which begin where the file does.
    fn view<'a>(&self, bytes: &'a [u8]) -> Parsed<TensorView<'a>> {
        check_shape(&self.shape)?;
        let strides = self.strides.clone().unwrap_or_else(|| TensorView::row_major_strides(&self.shape));
        let memory = bytes.get(self.offset as usize..).unwrap_or_default();
        TensorView::strided(memory, self.dtype, &self.shape, &strides)
            .map_err(|error| format!("it is cut short or corrupt: {error}"))
    }
}

/// Views may repeat a file's bytes any number of times, but a few bytes must not cost hours.
fn check_total_size(bytes: &[u8], items: &[(String, Item)]) -> Parsed<()> {
    let (mut total, limit) = (0u64, max_expansion(bytes.len() as u64, TENSOR_ALLOWANCE));
    for (_, item) in items {
        if let Item::Tensor(layout) = item {
            total = total.saturating_add(layout.view(bytes)?.byte_len() as u64);
        }
    }
    if total > limit {
        return Err(format!("its {} bytes are shared or broadcast to {total}, and the limit is {limit}", bytes.len()));
    }
    Ok(())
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
        _ => Err("it is not a .safetensors, .npy or .pt file, nor a dump.json or debug.json. For logs, use curves or config_check".into()),
    }
}

/// The path of a file that another file names.
pub fn named_in(folder: &Path, name: &str) -> Result<PathBuf> {
    let mut parts = Path::new(name).components();
    let (Some(Component::Normal(_)), None) = (parts.next(), parts.next()) else {
        return Err(Error::malformed(folder, format!("{name:?} is not a plain file name, and is not read")));
    };
    Ok(folder.join(name))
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
        assert!(check_total_size(&[7], &[(String::new(), Item::Tensor(layout))]).unwrap_err().contains("broadcast to"));
    }

    #[test]
    fn names_that_leave_the_folder() {
        for name in ["../x.pt", "/x.pt", "a/../../x.pt", "..", ".", ""] {
            assert!(named_in(Path::new("dump"), name).unwrap_err().to_string().contains("not a plain file name"));
        }
    }
}
