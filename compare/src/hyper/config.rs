//! The config of a log, or the reason why there is none.

use std::path::Path;

use serde::Serialize;

use super::leaves::check_paths;
use super::locate::{Excerpt, FIRST_KEY, Found, MAX_MEGABYTES, locate};
use super::reassemble::{Refusal, reassemble};
use super::start::fragments;
use crate::logs::{Dict, Literal};
use crate::{Error, Result};

const QUOTED_CHARACTERS: usize = 80;
const ADVICE: &str = "Use the unedited log, Ray's worker-*.out file of the TaskRunner, or wandb's logs/debug.log";

#[derive(Serialize)]
pub struct Config {
    pub log: String,
    pub line: usize,
    #[serde(skip)]
    pub tree: Dict,
    #[serde(skip)]
    pub notes: Vec<String>,
}

impl Config {
    pub fn read(log: &Path) -> Result<Self> {
        let Found { printed, one_line } = locate(log)?;
        let excerpt = if printed.count > 0 { &printed } else { &one_line };
        let (line, name) = (excerpt.line, log.display());
        let refuse = |problem: String| Error::malformed(log, format!("{problem}. {ADVICE}"));
        if excerpt.count == 0 {
            return Err(refuse(format!(
                "holds no verl config, which the RL trainers print at start-up as {{'{FIRST_KEY}': ...}} and the SFT \
                 trainers do not print"
            )));
        }
        let incomplete = |why: &str| refuse(format!("the last config, at line {line}, is incomplete: {why}"));
        let fragments = fragments(excerpt).ok_or_else(|| incomplete("its opening brace is missing"))?;
        let whole = reassemble(fragments).map_err(|refusal| incomplete(&explain(refusal, excerpt)))?;
        let mut tree = holder_of_first_key(whole.value).ok_or_else(|| incomplete("its opening brace is missing"))?;
        tree.shift_remove("_wandb");
        check_paths(&tree)
            .map_err(|problem| Error::malformed(log, format!("in the config at line {line}, {problem}")))?;

        let mut notes = Vec::new();
        if excerpt.count > 1 {
            notes.push(format!("{name} holds {} configs; the last, at line {line}, counts", excerpt.count));
        }
        if one_line.line > line {
            notes
                .push(format!("{name}: line {} holds a config too; verl's own, at line {line}, counts", one_line.line));
        }
        if whole.lacks_indentation {
            notes
                .push(format!("{name} has lost its indentation, so only brackets and key order vouch for the nesting"));
        }
        Ok(Self { log: name.to_string(), line, tree, notes })
    }
}

fn explain(refusal: Refusal, excerpt: &Excerpt) -> String {
    match refusal {
        Refusal::Unfinished { line, path } if excerpt.is_cut => {
            format!("it stops at line {line}, in {path}, and does not go on within {MAX_MEGABYTES} MB of its start")
        }
        Refusal::Unfinished { line, path } => format!("it stops at line {line}, in {path}"),
        Refusal::Broken { at, why } => {
            let text: String = at.text.trim().chars().take(QUOTED_CHARACTERS).collect();
            format!("text is lost or damaged at or before line {} (`{text}`): {why}", at.line)
        }
    }
}

/// Frameworks built on verl print its config inside their own.
fn holder_of_first_key(value: Literal) -> Option<Dict> {
    match value {
        Literal::Dict(dict) if dict.contains_key(FIRST_KEY) => Some(dict),
        Literal::Dict(dict) => dict.into_values().find_map(holder_of_first_key),
        _ => None,
    }
}
