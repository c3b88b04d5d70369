//! What a dump holds, as JSON.

use std::io::{self, BufWriter, Seek, Write};

use serde::{Serialize, Serializer};
use serde_json::{Value as Json, json};
use tempfile::SpooledTempFile;
use tensortap_format::entry::Outcome;

use crate::model::{Datum, Frame, Record, Trace, ValueIx};
use crate::read::{Piece, Unit};

const MOST_BYTES_IN_MEMORY: usize = 8 << 20;

/// `show --json`. It is kept in a file until it is whole, so that it fits into memory and an error can take its place.
pub struct JsonListing {
    text: BufWriter<SpooledTempFile>,
    units: usize,
}

impl Default for JsonListing {
    fn default() -> Self {
        Self { text: BufWriter::new(tempfile::spooled_tempfile(MOST_BYTES_IN_MEMORY)), units: 0 }
    }
}

impl JsonListing {
    pub fn add(&mut self, piece: &Piece, trace: &Trace, records: &[Record]) -> io::Result<()> {
        self.text.write_all(if self.units == 0 { b"" } else { b"," })?;
        self.units += 1;
        Ok(serde_json::to_writer(&mut self.text, &Listed::of(piece, trace, records))?)
    }

    pub fn write(self, out: &mut dyn Write, notes: &[String]) -> io::Result<()> {
        let mut text = self.text.into_inner()?;
        text.rewind()?;
        out.write_all(br#"{"units":["#)?;
        io::copy(&mut text, out)?;
        writeln!(out, r#"],"notes":{}}}"#, json!(notes))
    }
}

/// One unit. Each record is spelled out only as it is written.
#[derive(Serialize)]
pub struct Listed<'a> {
    #[serde(flatten)]
    unit: Json,
    records: Records<'a>,
}

impl<'a> Listed<'a> {
    pub fn of(piece: &Piece, trace: &'a Trace, records: &'a [Record]) -> Self {
        Self { unit: piece.with_stage(unit_json(&piece.unit, trace)), records: Records(trace, records) }
    }
}

struct Records<'a>(&'a Trace, &'a [Record]);

impl Serialize for Records<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.1.iter().map(|record| record_json(self.0, record)))
    }
}

fn unit_json(unit: &Unit, trace: &Trace) -> Json {
    let header = &trace.header;
    json!({
        "step": unit.step,
        "rank": unit.folder.rank,
        "path": unit.path.to_string_lossy(),
        "host": header.host,
        "pid": header.pid,
        "level": header.level,
        "task": header.task,
        "complete": trace.gaps.is_empty(),
        "gaps": trace.gaps,
        "unseen": trace.unseen,
        "facts": trace.facts,
    })
}

fn record_json(trace: &Trace, record: &Record) -> Json {
    let call = &trace[record.call];
    let name_of = |call| trace.record_name(call, tensortap_format::Section::Call);
    json!({
        "name": trace.record_name(record.call, record.section),
        "kind": call.kind,
        "phase": record.phase(trace),
        "module": trace.module_path(record.call),
        "parent": call.parent.map(name_of),
        "origin": call.origin.map(name_of),
        "source": call.stack.source().map(Frame::place).unwrap_or_default(),
        "stack": call.stack.frames().map(Frame::to_string).collect::<Json>(),
        "recomputed": call.recomputed,
        "raised": call.outcome == Some(Outcome::Raised),
        "values": record.values.iter().map(|&value| value_json(trace, value)).collect::<Json>(),
    })
}

fn value_json(trace: &Trace, index: ValueIx) -> Json {
    let value = &trace[index];
    let mut object = match &value.datum {
        Datum::Tensor(tensor) => {
            let content = &tensor.numbers.content;
            let summary = &content.summary;
            json!({
                "dtype": content.dtype.name(),
                "shape": content.shape,
                "min": summary.min,
                "max": summary.max,
                "mean": summary.mean,
                "norm": summary.norm,
                "nan": summary.nan,
                "pos_inf": summary.pos_inf,
                "neg_inf": summary.neg_inf,
                "hash": summary.hash.map(|hash| format!("{hash:016x}")),
                "md5": content.checksum.map(|checksum| checksum.to_string()),
                "requires_grad": tensor.requires_grad,
                "layout": tensor.layout,
                "storage": tensor.storage,
                "stored": tensor.numbers.stored.is_some(),
            })
        }
        Datum::Bool(value) => json!({ "scalar": value }),
        Datum::Int(value) => json!({ "scalar": value }),
        Datum::Float(value) if value.is_finite() => json!({ "scalar": value }),
        Datum::Unreadable(why) => json!({ "unreadable": why }),
        other => json!({ "scalar": other.to_string() }),
    };
    object["name"] = trace.slot_name(index).into();
    object["role"] = json!(value.role);
    object["index"] = index.0.into();
    object
}
