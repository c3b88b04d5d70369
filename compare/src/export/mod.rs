//! Writing a trace for other tools.

mod atb;
mod folder;
mod msprobe;
mod npy;
mod safetensors;
mod torch;
mod tree;

use std::io::{self, Write};

use crate::Result;
use crate::model::{Numbers, Trace, ValueIx};
use crate::read::Unit;
pub use atb::ROOT as ATB_ROOT;
pub use folder::Folder;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One tensors.safetensors for each step and rank
    Safetensors,
    /// One .npy file for each tensor
    Npy,
    /// A dump that `msprobe compare` reads
    Msprobe,
    /// An ATB dump as .bin files, for `msit llm compare` and `msprobe compare -m atb`
    Atb,
}

/// Returns how many tensors were written in full.
pub fn write(trace: &Trace, unit: &Unit, format: Format, folder: &mut Folder) -> Result<usize> {
    match format {
        Format::Safetensors => safetensors::write(trace, folder),
        Format::Npy => npy::write(trace, folder),
        Format::Msprobe => msprobe::write(trace, folder),
        Format::Atb => atb::write(trace, unit, folder.path()),
    }
}

/// The values whose numbers the dump has in full.
fn stored_values(trace: &Trace) -> impl Iterator<Item = (ValueIx, &Numbers)> {
    let tensors = trace.value_indices().filter_map(|value| Some((value, &*trace[value].tensor()?.numbers)));
    tensors.filter(|(_, numbers)| numbers.stored.is_some())
}

/// Visits a stored tensor's row-major bytes, once they have passed their checksum.
fn for_each_chunk(numbers: &Numbers, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
    let Some(stored) = numbers.stored.as_ref().map(|stored| stored.briefly()) else { return Ok(()) };
    let bytes = stored.open(&numbers.content)?;
    bytes.verify()?;
    let mut written = Ok(());
    bytes.view.for_each_chunk(|chunk| {
        if written.is_ok() {
            written = visit(chunk);
        }
    });
    Ok(written?)
}

fn write_bytes(numbers: &Numbers, out: &mut impl Write) -> Result<()> {
    for_each_chunk(numbers, |chunk| out.write_all(chunk))
}
