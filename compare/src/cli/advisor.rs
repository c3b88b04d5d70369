use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{Status, write_json};
use crate::advisor::{Advice, advise};
use crate::report::advice::{anomalies, write_advice};
use crate::{Error, Result};

const LOG: &str = "advisor.log";

/// Name the place where a NaN, an Inf or a spike was born
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tensortap advisor -i dump -o advisor.log")]
pub struct Flags {
    #[command(flatten)]
    input: Input,
    /// The file that gets what is printed, or a folder for it
    #[arg(short, long, alias = "output_path", value_name = "FILE", default_value = LOG)]
    output: PathBuf,
}

/// The advisor under msprobe's name, with its file of results
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tensortap overflow_check -i dump/step0 -o output")]
pub struct OverflowFlags {
    #[command(flatten)]
    input: Input,
    /// The folder for advisor.log, and for anomaly_analyze_<time>.json if there is a finding
    #[arg(short, long, alias = "output_path", value_name = "DIR", default_value = "output")]
    output: PathBuf,
}

#[derive(clap::Args)]
struct Input {
    /// A whole run, a step, a rank, or the root of a verl collector
    #[arg(short, long, alias = "input_path", value_name = "DUMP")]
    input: PathBuf,
    /// Print the answer as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(Flags { input, output }: Flags, out: &mut dyn Write) -> Result<Status> {
    let is_folder = output.is_dir() || output.as_os_str().as_encoded_bytes().ends_with(b"/");
    let advice = advise(&input.input)?;
    answer(&advice, &input, &if is_folder { output.join(LOG) } else { output }, out)
}

pub fn run_overflow_check(OverflowFlags { input, output }: OverflowFlags, out: &mut dyn Write) -> Result<Status> {
    let advice = advise(&input.input)?;
    if !advice.findings.is_empty() {
        let name = format!("anomaly_analyze_{}.json", jiff::Timestamp::now().as_nanosecond());
        save(&output.join(name), format!("{:#}\n", anomalies(&advice)).as_bytes())?;
    }
    answer(&advice, &input, &output.join(LOG), out)
}

fn answer(advice: &Advice, input: &Input, log: &Path, out: &mut dyn Write) -> Result<Status> {
    let mut text = Vec::new();
    write_advice(&mut text, advice)?;
    if input.json {
        save(log, &text)?;
        write_json(out, advice)?;
    } else {
        // First, so that a log that cannot be written does not cost the answer.
        out.write_all(&text)?;
        save(log, &text)?;
    }
    Ok(match (advice.findings.is_empty(), advice.missing.is_empty()) {
        (false, _) => Status::Found,
        (true, true) => Status::NothingFound,
        (true, false) => Status::Undetermined,
    })
}

fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(Error::at(path))?;
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o640).open(path);
    file.and_then(|mut file| file.write_all(bytes)).map_err(Error::at(path))
}
