//! All of a trace's tensors in one file, streamed so that none is held in memory.

use std::cmp::Reverse;
use std::io::{self, Write};

use indexmap::IndexMap;
use serde::Serialize;
use tensortap_format::Shape;
use tensortap_format::entry::Content;

use super::folder::UniqueNames;
use super::{Folder, stored_values, write_bytes};
use crate::model::Trace;
use crate::{Error, Result};

/// The one name that the format keeps for itself.
const RESERVED: &str = "__metadata__";
/// safetensors refuses to load a file with a longer one.
const MAX_HEADER_BYTES: usize = 100_000_000;

#[derive(Serialize)]
struct TensorInfo {
    dtype: &'static str,
    shape: Shape,
    data_offsets: (u64, u64),
}

pub fn write(trace: &Trace, folder: &mut Folder) -> Result<usize> {
    let mut tensors: Vec<_> = stored_values(trace).collect();
    if tensors.is_empty() {
        return Ok(0);
    }
    // The format allows no padding, so only this order keeps every tensor aligned.
    tensors.sort_by_key(|(_, numbers)| Reverse(numbers.content.dtype.size()));
    let (mut names, mut end) = (UniqueNames::default(), 0);
    names.claim(RESERVED.into());
    let infos = tensors.iter().map(|&(value, numbers)| {
        let info = info(&numbers.content, end);
        end = info.data_offsets.1;
        (names.claim(trace.value_name(value)), info)
    });
    let mut header = serde_json::to_vec(&infos.collect::<IndexMap<_, _>>()).map_err(io::Error::from)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err(Error::Usage(format!(
            "{} tensors are too many for one safetensors file. Use --format npy",
            tensors.len()
        )));
    }
    folder.add("tensors", "safetensors", |out| {
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        tensors.iter().try_for_each(|(_, numbers)| write_bytes(numbers, out))
    })?;
    Ok(tensors.len())
}

/// A complex type that the format lacks becomes a last axis of two real numbers.
fn info(content: &Content, start: u64) -> TensorInfo {
    let mut shape = content.shape.clone();
    let dtype = content.dtype.safetensors_name().unwrap_or_else(|| {
        shape.push(2);
        content.dtype.component().safetensors_name().expect("the format has every real type")
    });
    let length = content.elements() * content.dtype.size() as u64;
    TensorInfo { dtype, shape, data_offsets: (start, start.saturating_add(length)) }
}
