//! Writing a trace for other tools.

mod atb;
mod folder;
mod msprobe;
mod npy;
mod safetensors;
mod torch;
mod tree;

use std::io::Write;

use crate::Result;
use crate::model::{Numbers, Trace, ValueIx, try_for_each_chunk};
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

/// Nothing if the tensor was not stored.
fn write_bytes(numbers: &Numbers, out: &mut impl Write) -> Result<()> {
    numbers.read(|view| try_for_each_chunk(view, |chunk| out.write_all(chunk))).map(drop)
}
