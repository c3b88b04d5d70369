//! What a dump holds, as text.

use std::io::{self, Write};

use foldhash::HashSet;
use tensortap_format::entry::Outcome;

use super::terminal::plain;
use crate::model::{Frame, Record, Trace};
use crate::read::Unit;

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

/// Prints each distinct call stack once, from its outermost frame as Python does.
#[derive(Default)]
pub struct Stacks {
    shown: HashSet<Vec<String>>,
    last: Vec<String>,
}

impl Stacks {
    /// Leaves out the framework's frames but for the innermost, and the outer ones that the last stack had too.
    pub fn write(&mut self, out: &mut dyn Write, trace: &Trace, record: &Record) -> io::Result<()> {
        let stack = &trace[record.call].stack;
        let is_all_internal = stack.frames().all(|frame| frame.internal);
        let frames =
            stack.frames().enumerate().filter(|(depth, frame)| *depth == 0 || is_all_internal || !frame.internal);
        let mut frames: Vec<_> = frames.map(|(_, frame)| spelled(frame)).collect();
        frames.reverse();
        if !self.shown.insert(frames.clone()) {
            return Ok(());
        }
        write_record(out, trace, &Record { values: Vec::new(), ..*record })?;
        let shared = frames.iter().zip(&self.last).take_while(|(own, last)| own == last).count();
        let left_out = shared.saturating_sub(1);
        if left_out > 0 {
            writeln!(out, "    ... as above, down to")?;
        }
        self.last = frames;
        self.last[left_out..].iter().try_for_each(|frame| writeln!(out, "{frame}"))
    }
}

fn spelled(frame: &Frame) -> String {
    let place = format!("    File \"{}\", line {}, in {}", plain(&frame.file), frame.line, plain(&frame.function));
    if frame.code.is_empty() { place } else { format!("{place}\n      {}", plain(&frame.code)) }
}
