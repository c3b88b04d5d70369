//! One tensor in a file that `torch.load` reads, also with `weights_only`.

use std::io::{self, Seek, Write};

use tensortap_format::TensorView;
use tensortap_format::entry::Content;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::write_bytes;
use crate::Result;
use crate::model::Numbers;
use crate::read::files::torch::STORAGES;

/// torch's own, on which its mapped loading relies.
const ALIGNMENT: u16 = 64;

pub fn write(numbers: &Numbers, out: impl Write + Seek) -> Result<()> {
    let content = &numbers.content;
    let is_large = content.elements().saturating_mul(content.dtype.size() as u64) >= u32::MAX.into();
    let options =
        SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored).with_alignment(ALIGNMENT);
    let mut zip = ZipWriter::new(out);
    for (name, bytes) in [("data.pkl", &pickle(content)[..]), ("byteorder", b"little"), ("version", b"3\n")] {
        zip.start_file(format!("tensor/{name}"), options).map_err(io::Error::from)?;
        zip.write_all(bytes)?;
    }
    zip.start_file("tensor/data/0", options.large_file(is_large)).map_err(io::Error::from)?;
    write_bytes(numbers, &mut zip)?;
    zip.finish().map_err(io::Error::from)?;
    Ok(())
}

/// `_rebuild_tensor_v2(storage, 0, shape, strides, False, OrderedDict())`, or `v3` with the dtype after these.
fn pickle(content: &Content) -> Vec<u8> {
    let global = |module: &str, name: &str| format!("c{module}\n{name}\n").into_bytes();
    let text = |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    let integer = |number: u64| [&b"\x8a\x08"[..], &number.to_le_bytes()].concat();
    let tuple = |items: Vec<Vec<u8>>| [b"(", &items.concat()[..], b"t"].concat();

    let (dtype, elements) = (content.dtype, content.elements());
    let (function, class, length, last) = match STORAGES.iter().find(|(known, _)| *known == dtype) {
        Some((_, class)) => ("_rebuild_tensor_v2", global("torch", class), elements, Vec::new()),
        None => {
            let (class, length) = (global("torch.storage", "UntypedStorage"), elements * dtype.size() as u64);
            ("_rebuild_tensor_v3", class, length, global("torch", dtype.name()))
        }
    };
    let storage = tuple(vec![text("storage"), class, text("0"), text("cpu"), integer(length)]);
    let arguments = tuple(vec![
        [&storage[..], b"Q"].concat(),
        integer(0),
        tuple(content.shape.iter().map(|&length| integer(length)).collect()),
        tuple(TensorView::row_major_strides(&content.shape).iter().map(|&stride| integer(stride as u64)).collect()),
        b"\x89".into(),
        [&global("collections", "OrderedDict")[..], b")R"].concat(),
        last,
    ]);
    [&b"\x80\x02"[..], &global("torch._utils", function), &arguments, b"R."].concat()
}
