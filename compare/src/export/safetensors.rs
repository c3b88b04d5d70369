//! All of a trace's tensors in one file, streamed so that none is held in memory.

use std::cmp::Reverse;
use std::io::{self, Write};

use safetensors::tensor::{Metadata, TensorInfo};
use tensortap_format::entry::Content;

use super::folder::UniqueNames;
use super::{Folder, stored_values, write_bytes};
use crate::Result;
use crate::model::Trace;
use crate::read::files::safetensors::DTYPES;

/// The one name that the format keeps for itself.
const RESERVED: &str = "__metadata__";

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
    let metadata = Metadata::new(None, infos.collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&metadata).map_err(io::Error::from)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    folder.add("tensors", "safetensors", |out| {
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        tensors.iter().try_for_each(|(_, numbers)| write_bytes(numbers, out))
    })?;
    Ok(tensors.len())
}

/// A complex type that the format lacks becomes a last axis of two real numbers.
fn info(content: &Content, start: usize) -> TensorInfo {
    let theirs = |dtype| DTYPES.iter().find(|(ours, _)| *ours == dtype).map(|&(_, theirs)| theirs);
    let mut shape: Vec<_> = content.shape.iter().map(|&length| length as usize).collect();
    let dtype = theirs(content.dtype).unwrap_or_else(|| {
        shape.push(2);
        theirs(content.dtype.component()).expect("the format has every real type")
    });
    let length = (content.elements() as usize).saturating_mul(content.dtype.size());
    TensorInfo { dtype, shape, data_offsets: (start, start.saturating_add(length)) }
}
