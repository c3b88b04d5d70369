//! The commands and flags of msprobe that change little or nothing here. Each is answered: as needless, or as refused.

use super::tell;
use crate::{Error, Result};

pub const SPELLINGS: &[(&str, &str)] = &[
    ("-tp", "--target_path"),
    ("-gp", "--golden_path"),
    ("-fm", "--fuzzy_match"),
    ("-dm", "--data_mapping"),
    ("-cm", "--cell_mapping"),
    ("-lm", "--layer_mapping"),
    ("-am", "--api_mapping"),
    ("-da", "--diff_analyze"),
    ("-tensor_log", "--is_print_compare_log"),
    ("-vc", "--verl-compare"),
    ("-vv", "--verl-verify"),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Accepted from msprobe")]
pub struct InertFlags {
    /// auto or atb. The kind of dump is always detected, and atb writes msprobe's workbook for ATB models
    #[arg(short, long, default_value = "auto")]
    pub mode: String,
    /// Always on: calls are paired by structure (also -fm)
    #[arg(long = "fuzzy_match")]
    fuzzy_match: bool,
    /// Always on: the culprit is the first difference (also -da)
    #[arg(long = "diff_analyze")]
    diff_analyze: bool,
    #[arg(long = "api_mapping", hide = true)]
    api_mapping: Option<Option<String>>,
    #[arg(long, hide = true)]
    config: Option<String>,
}

impl InertFlags {
    pub fn answer(&self) -> Result<()> {
        refuse(&[
            (!["auto", "atb"].contains(&&*self.mode), &format!("-m {}", self.mode), "the modes are auto and atb"),
            (self.api_mapping.is_some(), "-am/--api_mapping", "it is for MindSpore; use --data_mapping"),
            (
                self.config.is_some(),
                "--config",
                "tensors are compared as recorded; transform them after tensortap.load",
            ),
        ])?;
        let needless = [
            (self.fuzzy_match, "-fm/--fuzzy_match", "calls are paired by structure, never by their numbers"),
            (
                self.diff_analyze,
                "-da/--diff_analyze",
                "the culprit is the first difference, and --json gives it as JSON",
            ),
        ];
        for (_, flag, why) in needless.iter().filter(|(is_given, ..)| *is_given) {
            tell(&format!("{flag} is always on: {why}"));
        }
        Ok(())
    }
}

pub fn refuse_command(name: &str) -> Result<()> {
    let is = |names: &[&str]| names.contains(&name);
    refuse(&[
        (
            is(&["acc_check", "multi_acc_check", "api_precision_compare", "opcheck"]),
            name,
            "operators are not run again; dump a golden run, and use compare",
        ),
        (is(&["graph_visualize"]), name, "open the report.html that compare writes"),
        (is(&["merge_result"]), name, "compare takes all ranks at once"),
        (is(&["data2db", "parse"]), name, "use show, export or tensortap.load"),
        (is(&["offline_dump", "install_deps"]), name, "ONNX and OM models are not captured; keep msprobe for them"),
        (is(&["errcheck"]), name, "use llm dump, then advisor"),
    ])
}

/// Fails at the first of these flags that is given, with its name and the reason.
pub fn refuse(flags: &[(bool, &str, &str)]) -> Result<()> {
    let given = flags.iter().find(|(is_given, ..)| *is_given);
    given.map_or(Ok(()), |(_, flag, why)| Err(Error::Usage(format!("{flag} is not supported: {why}"))))
}
