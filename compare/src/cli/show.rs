use std::io::Write;
use std::path::PathBuf;

use super::Status;
use super::next_step::tell_of_empty;
use crate::Result;
use crate::model::{Record, Trace};
use crate::read::Contents;
use crate::report::{JsonListing, listing};

const RECORDS_IN_A_GLANCE: usize = 20;

/// List what a dump holds
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  tensortap show dump\n  tensortap show dump/step0 layers.2.mlp\n  tensortap show dump linear --stack"
)]
pub struct Flags {
    /// A whole run, a step, a rank or a verl collector's root
    dump: PathBuf,
    /// List the records whose name holds this text, in any case; `*` stands for anything
    pattern: Option<String>,
    /// Print each distinct call stack of the matching records once, in place of their values.
    /// The pattern may then also match the text of the innermost frame
    #[arg(long)]
    stack: bool,
    /// Print everything as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    let dump = Contents::open(&flags.dump)?;
    if dump.pieces.is_empty() {
        tell_of_empty(&flags.dump);
    }
    let pattern = flags.pattern.as_deref().unwrap_or_default().to_lowercase();
    let (mut units, mut stacks) = (JsonListing::default(), listing::Stacks::default());
    let (mut matched, mut damaged) = (0, false);
    for piece in &dump.pieces {
        let (unit, trace) = (&piece.unit, piece.read()?);
        let mut records = trace.records();
        let total = records.len();
        records.retain(|record| is_wanted(&trace, record, &pattern, flags.stack));
        damaged |= trace.damaged;
        let is_first = matched == 0;
        matched += records.len();
        if flags.json {
            units.add(piece, &trace, &records)?;
            continue;
        }
        write!(out, "{}", piece.prefix())?;
        listing::write_overview(out, unit, &trace, total)?;
        if flags.stack {
            records.iter().try_for_each(|record| stacks.write(out, &trace, record))?;
        } else if flags.pattern.is_some() || is_first {
            let limit = if flags.pattern.is_some() { usize::MAX } else { RECORDS_IN_A_GLANCE };
            records.iter().take(limit).try_for_each(|record| listing::write_record(out, &trace, record))?;
            if records.len() > limit {
                writeln!(out, "  and {} more. Add a pattern to see them, or '*' for all", records.len() - limit)?;
            }
        }
    }
    let notes = [dump.gaps, dump.notes].concat();
    if flags.json {
        units.write(out, &notes)?;
    } else {
        crate::report::terminal::write_list(out, "Notes", &notes)?;
        match (dump.pieces.len(), matched, &flags.pattern) {
            (0, ..) => writeln!(out, "{} holds no recorded step", flags.dump.display())?,
            (_, 0, Some(pattern)) => writeln!(out, "no record matches \"{pattern}\". '*' lists all")?,
            _ => {}
        }
    }
    Ok(match () {
        () if damaged => Status::Error,
        () if matched == 0 => Status::Undetermined,
        () => Status::NothingFound,
    })
}

fn is_wanted(trace: &Trace, record: &Record, pattern: &str, in_source_too: bool) -> bool {
    let holds = |text: &str| {
        let text = text.to_lowercase();
        pattern.split('*').try_fold(&text[..], |rest, part| Some(rest.split_once(part)?.1)).is_some()
    };
    let innermost = trace[record.call].stack.frames().next().filter(|_| in_source_too);
    pattern.is_empty()
        || holds(&trace.record_name(record.call, record.section))
        || innermost.is_some_and(|frame| holds(&frame.code))
}
