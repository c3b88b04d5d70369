use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Status, write_json};
use crate::Result;
use crate::hyper::{self, Config, Outcome, Rule, report};
use crate::report::terminal::{plain, write_list};

/// Compare or verify the hyperparameters in verl's logs
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("job").required(true),
    after_help = "Examples:\n  tensortap config_check -vc npu.log gpu.log\n  tensortap config_check -vv npu.log\n  tensortap config_check -vv rules.yaml npu.log -o result"
)]
pub struct Flags {
    /// Also -vc. Compare the last config of one log with that of another
    #[arg(long, group = "job", num_args = 2, action = clap::ArgAction::Set, value_names = ["NPU_LOG", "BENCH_LOG"])]
    verl_compare: Option<Vec<PathBuf>>,
    /// Also -vv. `[RULES.yaml] LOG`: hold a log's last config against your rules, or else the built-in ones
    #[arg(long, group = "job", num_args = 1..=2, action = clap::ArgAction::Set, value_name = "FILE")]
    verl_verify: Vec<PathBuf>,
    /// The folder for the CSV and the configs [default: verl_param_compare_result or verl_param_verify_result]
    #[arg(short, long, alias = "output_path", value_name = "DIR")]
    output: Option<PathBuf>,
    /// Print the answer as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    match (flags.verl_compare.as_deref(), &flags.verl_verify[..]) {
        (Some([npu, bench]), _) => compare(&flags, npu, bench, out),
        (_, [rules, log]) => verify(&flags, &Rule::read(rules)?, log, out),
        (_, [log]) => verify(&flags, &Rule::built_in(), log, out),
        _ => unreachable!("clap counts the values"),
    }
}

fn compare(flags: &Flags, npu: &Path, bench: &Path, out: &mut dyn Write) -> Result<Status> {
    let (npu, bench) = rayon::join(|| Config::read(npu), || Config::read(bench));
    let (npu, bench) = (npu?, bench?);
    let comparison = hyper::compare(&npu, &bench);
    let folder = flags.output.as_deref().unwrap_or("verl_param_compare_result".as_ref());
    report::save_config(folder, "NPU_config.json", &npu)?;
    report::save_config(folder, "bench_config.json", &bench)?;
    let csv = report::save_comparison(folder, &comparison)?;

    let (differences, notes) = (comparison.differences(), [&npu.notes[..], &bench.notes].concat());
    let (verdict, status) =
        if differences.is_empty() { ("same", Status::NothingFound) } else { ("different", Status::Found) };
    if flags.json {
        let answer = json!({
            "verdict": verdict, "compared": comparison.pairs.len(), "differences": differences,
            "npu": npu, "bench": bench, "notes": notes, "csv": csv.to_string_lossy(),
        });
        write_json(out, &answer)?;
    } else {
        report::write_comparison(out, &comparison)?;
        write_ending(out, &notes, &csv)?;
    }
    Ok(status)
}

fn verify(flags: &Flags, rules: &[Rule], log: &Path, out: &mut dyn Write) -> Result<Status> {
    let config = Config::read(log)?;
    let checks = hyper::verify(&config, rules);
    let folder = flags.output.as_deref().unwrap_or("verl_param_verify_result".as_ref());
    report::save_config(folder, "tgt_config.json", &config)?;
    let csv = report::save_checks(folder, &checks)?;

    let any = |outcome| checks.iter().any(|check| check.outcome == outcome);
    let (verdict, status) = match (any(Outcome::Failed), any(Outcome::Passed)) {
        (true, _) => ("failed", Status::Found),
        (_, true) => ("passed", Status::NothingFound),
        _ => ("undetermined", Status::Undetermined),
    };
    if flags.json {
        let answer = json!({
            "verdict": verdict, "rules": checks, "target": config, "notes": config.notes, "csv": csv.to_string_lossy(),
        });
        write_json(out, &answer)?;
    } else {
        report::write_checks(out, &checks)?;
        write_ending(out, &config.notes, &csv)?;
    }
    Ok(status)
}

pub(super) fn write_ending(out: &mut dyn Write, notes: &[String], csv: &Path) -> Result<()> {
    write_list(out, "Notes", notes)?;
    Ok(writeln!(out, "\nEvery row: {}", plain(&csv.to_string_lossy()))?)
}
