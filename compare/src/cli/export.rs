use std::io::Write;
use std::path::PathBuf;

use super::next_step::tell_of_empty;
use super::{Status, write_json};
use crate::export::{self, Folder, Format};
use crate::read::{Contents, Detail, Dump, Piece};
use crate::report::terminal::write_list;
use crate::{Error, Result};

/// Write a dump's data for other tools
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  tensortap export dump/step0 -o tensors --format npy\n  tensortap export dump -o for_msprobe --format msprobe"
)]
pub struct Flags {
    /// A whole run, a step, a rank, a verl collector's root or a file of tensors
    dump: PathBuf,
    /// The folder in which a folder for each step and rank is made
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// What to write
    #[arg(long, value_enum, default_value = "safetensors")]
    format: Format,
    /// Print what was written as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    let (dump, is_atb) = (Contents::open(&flags.dump)?, flags.format == Format::Atb);
    if dump.pieces.is_empty() {
        tell_of_empty(&flags.dump);
    }
    if is_atb && !Dump::open(&flags.dump)?.is_atb() {
        return Err(Error::malformed(&flags.dump, "it holds no ATB dump. For this one, use --format msprobe or npy"));
    }
    let place = |piece: &Piece| flags.output.join(if is_atb { export::ATB_ROOT.into() } else { piece.to_string() });
    if let Some(taken) = dump.pieces.iter().map(place).find(|path| path.symlink_metadata().is_ok()) {
        return Err(Error::Usage(format!("{} exists already. Remove it, or choose another -o", taken.display())));
    }
    let (mut tensors, mut records, mut gaps, mut damaged) = (0, 0, dump.gaps.clone(), false);
    for piece in &dump.pieces {
        let trace = if is_atb { piece.unit.read_as_recorded(Detail::Everything) } else { piece.read() }?;
        tensors += export::write(&trace, &piece.unit, flags.format, &mut Folder::new(place(piece)))?;
        records += trace.records().len();
        gaps.extend(trace.gaps.iter().map(|gap| format!("{piece}: {gap}")));
        damaged |= trace.damaged;
    }
    let has_data = tensors > 0 || (matches!(flags.format, Format::Msprobe | Format::Atb) && records > 0);
    if flags.json {
        let output = flags.output.to_string_lossy();
        let answer = serde_json::json!({ "output": output, "records": records, "tensors": tensors, "gaps": gaps });
        write_json(out, &answer)?;
    } else {
        match (has_data, records) {
            (true, _) if tensors == 0 => {
                writeln!(out, "wrote the statistics of {records} records to {}", flags.output.display())?
            }
            (true, _) => writeln!(out, "wrote {tensors} tensors of {records} records to {}", flags.output.display())?,
            (false, 0) => writeln!(out, "{} holds no record", flags.dump.display())?,
            (false, _) => writeln!(out, "the dump has statistics only. For tensors, record with task 'tensor'")?,
        }
        write_list(out, "The dump is incomplete", &gaps)?;
        write_list(out, "Notes", &dump.notes)?;
    }
    Ok(match () {
        () if damaged => Status::Error,
        () if !has_data => Status::Undetermined,
        () => Status::NothingFound,
    })
}
