use std::io::Write;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::config_check::write_ending;
use super::{Status, write_json};
use crate::Result;
use crate::curves::{Options, Tolerance, Verdict, analyse, read_both, report};
use crate::report::html;

/// Find the step at which the loss and other metrics of two logs part
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  tensortap curves npu.log gpu.log\n  tensortap curves a/trainer_state.json b/trainer_state.json --metric loss --rtol 0.001"
)]
pub struct Flags {
    /// A log of verl, the Hugging Face Trainer or Megatron, or a trainer_state.json
    target_log: PathBuf,
    /// The same of the run that is taken to be right
    golden_log: PathBuf,
    /// Where curves.csv and report.html go
    #[arg(short, long, value_name = "DIR", default_value = "curves_result")]
    output: PathBuf,
    /// A metric parts once it is off by more than this share of the golden value, plus --atol
    #[arg(long, default_value_t = 0.01, value_parser = tolerance)]
    rtol: f64,
    /// Keeps values that are zero in theory from parting. It does not apply to learning rates
    #[arg(long, default_value_t = 1e-6, value_parser = tolerance)]
    atol: f64,
    /// Judge only the metrics whose name holds this text. May be repeated
    #[arg(long, value_name = "TEXT")]
    metric: Vec<String>,
    /// Judge only these steps, as in 100-200, 100- or 7
    #[arg(long, value_name = "FROM-TO", default_value = "0-", value_parser = steps)]
    steps: RangeInclusive<u64>,
    /// Print the answer, with both series of every metric, as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    let tolerance = Tolerance { relative: flags.rtol, absolute: flags.atol };
    let options = Options { tolerance, steps: flags.steps, metrics: flags.metric };
    let analysis = analyse(read_both(&flags.target_log, &flags.golden_log)?, &options)?;
    let csv = report::save(&flags.output, &analysis)?;
    let page = html::curves::save(&flags.output, [&flags.target_log, &flags.golden_log], &analysis, &csv)?;
    if flags.json {
        write_json(out, &html::with_page(&analysis, Some(&page)))?;
    } else {
        report::write_answer(out, &analysis)?;
        write_ending(out, &analysis.notes, &csv)?;
        html::write_path(out, Some(&page))?;
    }
    Ok(match analysis.verdict {
        Verdict::Identical | Verdict::WithinTolerance => Status::NothingFound,
        Verdict::Diverged => Status::Found,
        Verdict::Undetermined => Status::Undetermined,
    })
}

fn tolerance(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (0.0..f64::INFINITY).contains(number))
        .ok_or("expected a number such as 0.01, or 0")
}

fn steps(text: &str) -> std::result::Result<RangeInclusive<u64>, &'static str> {
    let (from, to) = text.split_once('-').unwrap_or((text, text));
    let range = from.parse().ok().zip(if to.is_empty() { Some(u64::MAX) } else { to.parse().ok() });
    range.filter(|(from, to)| from <= to).map(|(from, to)| from..=to).ok_or("expected steps such as 100-200, 100- or 7")
}
