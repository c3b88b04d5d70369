//! What a dump holds, as text and as JSON.

use std::io::{self, Write};

use serde_json::{Value as Json, json};
use tensortap_format::entry::Outcome;

use super::terminal::plain;
use crate::model::{Datum, Frame, Record, Trace, ValueIx};
use crate::read::Unit;

pub fn unit_json(unit: &Unit, trace: &Trace, records: &[Record]) -> Json {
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
        "records": records.iter().map(|record| record_json(trace, record)).collect::<Json>(),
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

pub fn write_overview(out: &mut dyn Write, unit: &Unit, trace: &Trace, records: usize) -> io::Result<()> {
    let header = &trace.header;
    let state = if trace.gaps.is_empty() { "complete" } else { "INCOMPLETE" };
    let origin =
        plain(&format!("level {}, task {}, from {} (pid {})", header.level, header.task, header.host, header.pid));
    writeln!(out, "{unit}: {records} records, {state}; {origin}")?;
    trace.gaps.iter().try_for_each(|gap| writeln!(out, "  incomplete: {}", plain(gap)))?;
    trace.unseen.iter().try_for_each(|what| writeln!(out, "  not seen: {}", plain(what)))
}

pub fn write_record(out: &mut dyn Write, trace: &Trace, record: &Record) -> io::Result<()> {
    let call = &trace[record.call];
    let marks = [(call.recomputed, " (recomputed)"), (call.outcome == Some(Outcome::Raised), " (raised)")];
    let marks: String = marks.into_iter().filter_map(|(applies, mark)| applies.then_some(mark)).collect();
    let inside = Some(trace.module_path(record.call)).filter(|path| !path.is_empty() && **path != *call.name);
    let inside = inside.map(|path| format!(" in {path}")).unwrap_or_default();
    let source = call.stack.source().map(Frame::place).unwrap_or_default();
    writeln!(
        out,
        "  {}",
        plain(format!("{}{marks}{inside}  {source}", trace.record_name(record.call, record.section)).trim_end())
    )?;
    for &index in &record.values {
        let mut line = format!("{:<20} {}", trace.slot_name(index), trace[index].datum);
        if let Some(tensor) = trace[index].tensor() {
            let s = &tensor.numbers.content.summary;
            line = format!(
                "{line:<48} min {:<10.3e} max {:<10.3e} mean {:<10.3e} norm {:<10.3e}",
                s.min, s.max, s.mean, s.norm
            );
            for (count, name) in
                [(s.nan, "NaN"), (s.pos_inf, "+Inf"), (s.neg_inf, "-Inf")].into_iter().filter(|(count, _)| *count > 0)
            {
                line += &format!(" {count} {name}");
            }
            line += &format!(" {}", tensor.layout);
        }
        writeln!(out, "    {}", plain(line.trim_end()))?;
    }
    Ok(())
}

/// Outermost frame first, as Python prints it.
pub fn write_stack(out: &mut dyn Write, trace: &Trace, record: &Record) -> io::Result<()> {
    let frames: Vec<_> = trace[record.call].stack.frames().collect();
    frames.iter().rev().try_for_each(|frame| {
        writeln!(out, "    File \"{}\", line {}, in {}", plain(&frame.file), frame.line, plain(&frame.function))?;
        if frame.code.is_empty() { Ok(()) } else { writeln!(out, "      {}", plain(&frame.code)) }
    })
}
