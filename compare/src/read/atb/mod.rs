//! Dumps of ATB models: msit's, msprobe's and our own, and msit's dump of the PyTorch model beside them.
//!
//! `folders` finds the tokens. For another tool's dump, `files`, `bin` and `statistic` read a token's tensors and
//! `tree` nests them as our own capture does. [`interpret`] then adds what follows for a dump of any origin.

pub mod bin;
mod files;
mod folders;
mod meaning;
mod models;
pub mod names;
pub mod statistic;
mod tiles;
mod topology;
pub mod torch;
mod tree;

use std::path::Path;

use tensortap_format::layout::ATB_LEVEL;

use super::Detail;
use super::files::Item;
use crate::Result;
use crate::model::{Datum, Trace};
pub use folders::{find_units, is_token_folder, lone_unit};
pub use models::topology_files;
pub use tiles::UNTILED;

/// The attribute of an outermost operation that counts, from 0, those of its type in its model.
pub const POSITION: &str = "position";
/// The fact that holds how many models the process ran. MindIE has one for prefill and one for decode.
pub const MODELS: &str = "atb_models";
/// The fact that some part of the model computes in int8, recorded or not.
pub const QUANTISED: &str = "atb_quantised";

pub fn is_atb(trace: &Trace) -> bool {
    trace.header.level == ATB_LEVEL
}

pub(super) fn read(folder: &Path, detail: Detail) -> Result<Trace> {
    let mut trace = Trace::default();
    let mut operations = files::read(folder, detail, &mut trace)?;
    let has_table = statistic::add(folder, &mut operations, &mut trace)?;
    tree::build(operations, &mut trace);
    let is_stored = trace.values.iter().any(|value| value.tensor().is_some_and(|t| t.numbers.stored.is_some()));
    trace.header.level = ATB_LEVEL.into();
    trace.header.task = if is_stored { "tensor" } else { "statistics" }.into();
    trace.header.writer_version = if has_table { "msprobe" } else { "msit" }.into();
    trace.header.pid = folders::process_of(folder).map_or(0, |process| process.pid);
    Ok(trace)
}

pub(super) fn interpret(trace: &mut Trace, folder: &Path) {
    // Other tools do not say what they left out, but a whole pass begins with the embedding.
    trace.header.filtered |= !trace.roots.iter().any(|&root| names::is_embedding(&trace[root].class));
    meaning::spell(trace);
    topology::apply(trace, folder);
    meaning::mark_roles(trace);
    meaning::mark_quantised(trace);
    tiles::untile_all(trace);
}

/// A `.bin` file that was named by itself.
pub(super) fn lone_file(path: &Path) -> Result<Vec<(String, Item)>> {
    let records = bin::read(path, Detail::Everything)?;
    let is_alone = records.len() == 1;
    let items = records.into_iter().enumerate().map(|(index, record)| {
        let mut datum = record.datum;
        if let Datum::Tensor(tensor) = &mut datum {
            *tensor = tiles::untiled(tensor).transpose()?.unwrap_or(tensor.clone());
        }
        Ok((if is_alone { String::new() } else { index.to_string() }, Item::Other(datum)))
    });
    items.collect()
}
