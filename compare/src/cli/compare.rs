use std::io::Write;
use std::path::PathBuf;

use super::{Status, write_json};
use crate::read::Dump;
use crate::report::{Sheets, terminal};
use crate::verdict::Verdict;
use crate::{Error, Result, pipeline};

/// Name the place where two runs really part
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tensortap compare dump/npu dump/gpu -o report")]
pub struct Flags {
    /// The run under test, then the run that is known to be right. Each is a whole run, a step or a rank
    #[arg(value_name = "TARGET GOLDEN", num_args = 0..=2)]
    dumps: Vec<PathBuf>,
    /// The target, as msprobe spells it (also -tp)
    #[arg(long = "target_path", value_name = "DUMP")]
    target: Option<PathBuf>,
    /// The golden run, as msprobe spells it (also -gp)
    #[arg(long = "golden_path", value_name = "DUMP")]
    golden: Option<PathBuf>,
    /// The folder for the files with every row
    #[arg(short, long, alias = "output_path", value_name = "DIR", default_value = "output")]
    output: PathBuf,
    /// Print the answer as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    let mut positional = flags.dumps.into_iter();
    let paths = [flags.target, flags.golden].map(|flag| flag.or_else(|| positional.next()));
    let ([Some(target), Some(golden)], None) = (paths, positional.next()) else {
        return Err(Error::Usage("give two dumps: tensortap compare TARGET GOLDEN".into()));
    };
    let dumps = [&Dump::open(&target)?, &Dump::open(&golden)?];
    let mut sheets = Sheets::new(&flags.output)?;
    let answer = pipeline::compare(dumps, &mut sheets)?.answer(sheets.finish());
    if flags.json {
        write_json(out, &answer)?;
    } else {
        terminal::write_answer(out, &answer)?;
    }
    Ok(match answer.verdict {
        Verdict::Identical | Verdict::WithinNoise => Status::NothingFound,
        Verdict::Diverged => Status::Found,
        Verdict::Undetermined => Status::Undetermined,
    })
}
