use std::io::Write;
use std::path::{Path, PathBuf};

use super::next_step::tell_of_empty;
use super::{Status, write_json};
use crate::Result;
use crate::advisor::{Advice, advise};
use crate::read::Contents;
use crate::report::advice::{anomalies, write_advice};
use crate::report::file::save;
use crate::report::html;

const LOG: &str = "advisor.log";

/// Name the place where a NaN, an Inf or a spike was born
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tensortap advisor -i dump -o advisor.log")]
pub struct Flags {
    #[command(flatten)]
    input: Input,
    /// The file that gets the answer, or a folder for it. report.html goes beside it
    #[arg(short, long, alias = "output_path", value_name = "FILE", default_value = LOG)]
    output: PathBuf,
}

/// The advisor under msprobe's name, with its file of results
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tensortap overflow_check -i dump/step0 -o output")]
pub struct OverflowFlags {
    #[command(flatten)]
    input: Input,
    /// The folder for advisor.log and report.html, and for anomaly_analyze_<time>.json if there is a finding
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
    if !advice.missing.is_empty() && Contents::open(&input.input)?.pieces.is_empty() {
        tell_of_empty(&input.input);
    }
    let mut text = Vec::new();
    write_advice(&mut text, advice)?;
    if !input.json {
        // First, so that a log that cannot be written does not cost the answer.
        out.write_all(&text)?;
    }
    save(log, &text)?;
    // Nothing belongs beside /dev/null or /dev/stdout.
    let folder = log.parent().filter(|_| log.symlink_metadata().is_ok_and(|log| log.is_file()));
    let page = folder.map(|folder| html::advice::save(folder, &input.input, advice)).transpose()?;
    if input.json {
        write_json(out, &html::with_page(advice, page.as_deref()))?;
    } else {
        html::write_path(out, page.as_deref())?;
    }
    Ok(match (advice.findings.is_empty(), advice.missing.is_empty()) {
        (false, _) => Status::Found,
        (true, true) => Status::NothingFound,
        (true, false) => Status::Undetermined,
    })
}
