//! What a dump holds, as JSON.

use std::io::{self, BufWriter, Seek, Write};

use foldhash::HashMap;
use serde::{Serialize, Serializer};
use serde_json::{Value as Json, json};
use tempfile::SpooledTempFile;
use tensortap_format::entry::Outcome;

use crate::model::{Datum, Frame, Record, Stack, Trace, ValueIx};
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    frames: Vec<(String, usize)>,
    records: Records<'a>,
}

impl<'a> Listed<'a> {
    pub fn of(piece: &Piece, trace: &'a Trace, records: &'a [Record]) -> Self {
        let records = Records { trace, records, stack_numbers: None };
        Self { unit: piece.with_stage(unit_json(&piece.unit, trace)), frames: Vec::new(), records }
    }

    /// Stacks would be most of the text. Here a stack is a number: 0 is empty, and N is the Nth of `frames`, which
    /// are each a text and the stack of its caller.
    pub fn with_numbered_stacks(mut self) -> Self {
        let mut numbers = HashMap::from_iter([(Stack::default().identity(), 0)]);
        for call in &self.records.trace.calls {
            let outwards = std::iter::successors(Some(&call.stack), |stack| Some(&stack.split()?.1));
            let new: Vec<_> = outwards.take_while(|stack| !numbers.contains_key(&stack.identity())).collect();
            for (stack, (frame, caller)) in new.into_iter().rev().filter_map(|stack| Some((stack, stack.split()?))) {
                self.frames.push((frame.to_string(), numbers[&caller.identity()]));
                numbers.insert(stack.identity(), self.frames.len());
            }
        }
        self.records.stack_numbers = Some(numbers);
        self
    }
}

struct Records<'a> {
    trace: &'a Trace,
    records: &'a [Record],
    stack_numbers: Option<HashMap<usize, usize>>,
}

impl Serialize for Records<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stack_json = |stack: &Stack| match &self.stack_numbers {
            Some(numbers) => numbers[&stack.identity()].into(),
            None => stack.frames().map(Frame::to_string).collect(),
        };
        let json = |record: &Record| record_json(self.trace, record, stack_json(&self.trace[record.call].stack));
        serializer.collect_seq(self.records.iter().map(json))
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

fn record_json(trace: &Trace, record: &Record, stack: Json) -> Json {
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
        "stack": stack,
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
