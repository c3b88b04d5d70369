//! msprobe's files, and the answer for a terminal.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::config::Config;
use super::differences::{Bearing, Comparison};
use super::verify::{Check, Outcome};
use crate::Result;
use crate::logs::{Literal, Sheet, write_file};
use crate::report::cells::Cell;
use crate::report::terminal::plain;

const ABSENT: &str = "NA";
const MAX_ONE_SIDED: usize = 10;
const MAX_VALUE_CHARACTERS: usize = 70;

pub fn save_config(folder: &Path, name: &str, config: &Config) -> Result<PathBuf> {
    write_file(folder, name, &serde_json::to_vec_pretty(&config.tree).map_err(io::Error::from)?)
}

pub fn save_comparison(folder: &Path, comparison: &Comparison) -> Result<PathBuf> {
    let mut sheet = Sheet::new("超参名称,NPU生效值,bench生效值,是否一致");
    for pair in &comparison.pairs {
        add_row(&mut sheet, &pair.key, [pair.npu, pair.bench], if pair.npu == pair.bench { "是" } else { "否" });
    }
    write_file(folder, "hyper_params_compare.csv", &sheet.bytes)
}

pub fn save_checks(folder: &Path, checks: &[Check]) -> Result<PathBuf> {
    let mut sheet = Sheet::new("关键参数名称,bench生效值,target生效值,是否一致");
    for check in checks {
        let verdict = match check.outcome {
            Outcome::Passed => "是",
            Outcome::Failed => "否",
            Outcome::NotApplicable => "不适用",
        };
        add_row(&mut sheet, check.key, [Some(check.required), check.actual], verdict);
    }
    write_file(folder, "hyper_params_verify.csv", &sheet.bytes)
}

fn add_row(sheet: &mut Sheet, key: &str, values: [Option<&Literal>; 2], verdict: &'static str) {
    sheet.cell(Cell::Text(key.into()));
    for value in values {
        match value {
            Some(value) => sheet.literal(value),
            None => sheet.cell(Cell::Word(ABSENT)),
        }
    }
    sheet.end_row(verdict);
}

pub fn write_comparison(out: &mut dyn Write, comparison: &Comparison) -> io::Result<()> {
    let differences = comparison.differences();
    writeln!(out, "{} of {} hyperparameters differ", differences.len(), comparison.pairs.len())?;
    for group in differences.chunk_by(|a, b| (a.bearing, a.is_one_sided()) == (b.bearing, b.is_one_sided())) {
        let title = match group[0].bearing {
            Bearing::Numerics => "May change the numbers",
            Bearing::Housekeeping => "Memory, logging and checkpoints",
            Bearing::PathOrName => "Paths and names",
        };
        let (remark, limit) =
            if group[0].is_one_sided() { (", in one log only", MAX_ONE_SIDED) } else { ("", usize::MAX) };
        writeln!(out, "\n{title}{remark} (NPU | bench):")?;
        for pair in group.iter().take(limit) {
            writeln!(out, "  {}: {} | {}", plain(&pair.key), shown(pair.npu), shown(pair.bench))?;
        }
        if group.len() > limit {
            writeln!(out, "  and {} more; see the CSV", group.len() - limit)?;
        }
    }
    Ok(())
}

pub fn write_checks(out: &mut dyn Write, checks: &[Check]) -> io::Result<()> {
    let [failed, passed, skipped] = [Outcome::Failed, Outcome::Passed, Outcome::NotApplicable]
        .map(|outcome| checks.iter().filter(|check| check.outcome == outcome).collect::<Vec<_>>());
    writeln!(out, "Rules: {} failed, {} passed, {} not applicable", failed.len(), passed.len(), skipped.len())?;
    if !failed.is_empty() {
        writeln!(out, "\nFailed:")?;
    }
    for check in failed {
        writeln!(out, "  {} is {}, should be {}", plain(check.key), shown(check.actual), shown(Some(check.required)))?;
        writeln!(out, "    {}", plain(&check.reason))?;
    }
    if !skipped.is_empty() {
        writeln!(out, "\nNot applicable:")?;
    }
    skipped.iter().try_for_each(|check| writeln!(out, "  {}: {}", plain(check.key), plain(&check.reason)))
}

fn shown(value: Option<&Literal>) -> String {
    let text: Vec<_> = value.map_or("absent".into(), |value| plain(&value.to_string())).chars().collect();
    if text.len() <= MAX_VALUE_CHARACTERS {
        return String::from_iter(text);
    }
    let half = MAX_VALUE_CHARACTERS / 2;
    format!("{}...{}", String::from_iter(&text[..half]), String::from_iter(&text[text.len() - half..]))
}
