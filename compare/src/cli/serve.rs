//! The other end of Python's `tensortap.load`, which keeps all readers out of the Python process.
//!
//! It first prints the units and the dump's own gaps. Then each line of input is `UNIT` or `UNIT VALUE`. The reply
//! is a line of JSON: the unit, or `{"bytes": N}` followed by the tensor's row-major bytes, or `{"error": ...}`.

use std::io::{self, Write};
use std::path::PathBuf;

use serde_json::json;

use super::{Status, write_json};
use crate::model::{Trace, try_for_each_chunk};
use crate::read::Contents;
use crate::report::Listed;
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct Flags {
    dump: PathBuf,
    #[arg(long)]
    json: bool,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    let dump = Contents::open(&flags.dump)?;
    let units: Vec<_> = dump.pieces.iter().map(|piece| json!([piece.unit.step, piece.unit.folder.rank])).collect();
    write_json(out, &json!({ "units": units, "gaps": dump.gaps }))?;
    out.flush()?;
    let mut loaded = None;
    for request in io::stdin().lines() {
        if let Err(error) = reply(&dump, &mut loaded, &request?, out) {
            write_json(out, &json!({ "error": error.to_string() }))?;
        }
        out.flush()?;
    }
    Ok(Status::NothingFound)
}

fn reply(dump: &Contents, loaded: &mut Option<(usize, Trace)>, request: &str, out: &mut dyn Write) -> Result<()> {
    let unknown = || Error::Usage(format!("the dump has no such data: {request}"));
    let mut numbers = request.split(' ').map(|number| number.parse::<usize>().map_err(|_| unknown()));
    let index = numbers.next().ok_or_else(unknown)??;
    let piece = dump.pieces.get(index).ok_or_else(unknown)?;
    let trace = match loaded.take().filter(|(known, _)| *known == index) {
        Some((_, trace)) => trace,
        None => piece.read()?,
    };
    let (_, trace) = loaded.insert((index, trace));
    let Some(value) = numbers.next().transpose()? else {
        return write_json(out, &Listed::of(piece, trace, &trace.records()).with_numbered_stacks());
    };
    let numbers = &trace.values.get(value).and_then(|value| value.tensor()).ok_or_else(unknown)?.numbers;
    let sent = numbers.read(|view| {
        write_json(out, &json!({ "bytes": view.byte_len() }))?;
        try_for_each_chunk(view, |chunk| out.write_all(chunk))
    });
    sent?.ok_or_else(unknown)
}
