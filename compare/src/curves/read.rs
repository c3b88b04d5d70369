//! Finds the metrics in a log, whichever trainer wrote it.

use std::path::Path;
use std::sync::LazyLock;

use regex::{Regex, bytes};

use super::lines::{Verl, add_megatron_line};
use super::series::{Curves, Format};
use super::trainer::{Bar, Trainer};
use crate::logs::{Builder, Dict, Literal, line_around, pieces, read_blocks};
use crate::{Error, Result};

const MAX_STATE_BYTES: usize = 256 << 20;

/// Lets the search pass over nearly all other lines unread.
static OF_INTEREST: LazyLock<bytes::Regex> = LazyLock::new(|| {
    bytes::Regex::new(r#"step:[0-9]|iteration[ \xa0]+[0-9]|epoch['"]:|step['"]:|%\|"#).expect("the pattern is valid")
});
/// The Trainer's own bar has no title.
static BAR: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^[^A-Za-z]*[0-9]%\|[^|]*\| *([0-9]+)/([0-9]+) \[").expect("the pattern is valid"));

pub struct Logs {
    pub target: Curves,
    pub golden: Curves,
    /// Neither log names its steps, so the steps here count logged entries.
    pub counts_entries: bool,
    /// Entries that could be given no step.
    pub unplaced: usize,
}

enum Metrics {
    Stepped(Curves),
    Trainer(Trainer),
}

pub fn read_both(target: &Path, golden: &Path) -> Result<Logs> {
    let (target_metrics, golden_metrics) = rayon::join(|| read(target), || read(golden));
    let (mut both, mut counts_entries, mut unplaced) = ([target_metrics?, golden_metrics?], false, 0);
    if let [Metrics::Trainer(a), Metrics::Trainer(b)] = &mut both {
        let (leader, follower) = if (a.has_steps(), a.len()) > (b.has_steps(), b.len()) { (a, b) } else { (b, a) };
        if !follower.has_steps() {
            leader.drop_abandoned();
            follower.drop_abandoned();
            counts_entries = !leader.has_steps();
            if counts_entries {
                leader.number_entries();
            }
            follower.take_steps_from(leader);
        }
    }
    let mut finish = |metrics, path| match metrics {
        Metrics::Stepped(curves) => Ok(curves),
        Metrics::Trainer(trainer) if trainer.has_steps() || trainer.unplaced > 0 => {
            unplaced += trainer.unplaced;
            Ok(trainer.finish())
        }
        Metrics::Trainer(_) => Err(Error::malformed(path, "names no steps; pass the run's trainer_state.json instead")),
    };
    let [target_metrics, golden_metrics] = both;
    let (target, golden) = (finish(target_metrics, target)?, finish(golden_metrics, golden)?);
    Ok(Logs { target, golden, counts_entries, unplaced })
}

struct Readers {
    verl: Verl,
    megatron: Curves,
    trainer: Trainer,
}

fn read(path: &Path) -> Result<Metrics> {
    let mut readers =
        Readers { verl: Verl::new(), megatron: Curves::new(Format::Megatron), trainer: Trainer::default() };
    let mut state = Vec::new();
    read_blocks(path, |block| {
        let begins_state = || {
            block.bytes.trim_ascii_start().starts_with(b"{")
                && memchr::memmem::find(block.bytes, b"\"log_history\"").is_some()
        };
        if !state.is_empty() || (block.first_line == 1 && begins_state()) {
            if block.is_inside_a_line || state.len() > MAX_STATE_BYTES {
                return Err(Error::malformed(
                    path,
                    "a trainer_state.json must be indented as saved, and at most 256 MB",
                ));
            }
            state.extend_from_slice(block.bytes);
            return Ok(());
        }
        let mut position = 0;
        while let Some(hit) = OF_INTEREST.find_at(block.bytes, position) {
            let line = line_around(block.bytes, hit.start());
            position = line.end;
            pieces(&block.bytes[line]).iter().for_each(|piece| readers.add(&piece.text));
        }
        Ok(())
    })?;
    if !state.is_empty() {
        let history = history(&state).ok_or_else(|| Error::malformed(path, "is not a whole trainer_state.json"))?;
        history.iter().for_each(|entry| {
            if let Literal::Dict(entry) = entry {
                readers.trainer.add(entry)
            }
        });
    }
    readers.fullest().ok_or_else(|| {
        let forms = "verl's `step:1 - name:value` or its file logger's lines, the Hugging Face Trainer's `{'loss': ...}` \
                     or trainer_state.json, or Megatron's `iteration 1/ 100 | lm loss: ...`, which its last rank prints";
        Error::malformed(path, format!("holds no per-step metrics; expected {forms}"))
    })
}

fn history(state: &[u8]) -> Option<Vec<Literal>> {
    let Literal::Dict(mut state) = Builder::parse(&String::from_utf8_lossy(state))? else { return None };
    if let Literal::List(entries) = state.swap_remove("log_history")? { Some(entries) } else { None }
}

impl Readers {
    fn add(&mut self, text: &str) {
        self.verl.add_line(text);
        add_megatron_line(&mut self.megatron, text);
        if let Some((Ok(step), Ok(total))) = BAR.captures(text).map(|bar| (bar[1].parse(), bar[2].parse())) {
            self.trainer.add_bar(Bar { step, total });
        }
        if let Some(Literal::Dict(dict)) = text.find('{').and_then(|brace| Builder::parse(&text[brace..])) {
            self.add_dict(&dict);
        }
    }

    fn add_dict(&mut self, dict: &Dict) {
        match (dict.get("step").and_then(Literal::number), dict.get("data")) {
            (Some(step), Some(Literal::Dict(data))) => self.verl.add_record(step as u64, data),
            _ => self.trainer.add(dict),
        }
    }

    /// A log can quote a line or two in another trainer's form.
    fn fullest(mut self) -> Option<Metrics> {
        let stepped = std::cmp::max_by_key(self.megatron, self.verl.finish(), Curves::len);
        if self.trainer.len() > stepped.len() {
            self.trainer.take_steps_from_bars();
            return Some(Metrics::Trainer(self.trainer));
        }
        (stepped.len() > 0).then_some(Metrics::Stepped(stepped))
    }
}
