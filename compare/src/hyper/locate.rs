//! Finds the last config of a log in one pass, and keeps only the text around it.

use std::collections::VecDeque;
use std::path::Path;

use memchr::memmem::Finder;

use crate::Result;
use crate::logs::{Block, Kind, Tokens, line_around, pieces, read_blocks};

/// Every config of verl's RL trainers has this key at the top, and `pprint` nearly always puts it first.
pub const FIRST_KEY: &str = "actor_rollout_ref";
/// How far a config may reach past that key, with other processes' lines, and how far before it.
pub const MAX_MEGABYTES: usize = 8;
const BYTES_BEFORE: usize = 32 << 10;
/// How much of its line is read to tell what a mention of the key is.
const GLANCE_BYTES: usize = 400;
const USUAL_CONFIG_BYTES: usize = 64 << 10;
const PPRINT_WIDTH: usize = 80;

#[derive(Default)]
pub struct Excerpt {
    pub bytes: Vec<u8>,
    /// Where in `bytes` the key is, and on which line of the log.
    pub position: usize,
    pub line: usize,
    /// How many configs of this kind the log holds.
    pub count: usize,
    /// The log goes on beyond `bytes`.
    pub is_cut: bool,
}

#[derive(Default)]
pub struct Found {
    /// By verl's `pprint` or in wandb's `debug.log`: each marks a run.
    pub printed: Excerpt,
    /// Any other dict on one line. Forks print unresolved configs and mere overrides in this way.
    pub one_line: Excerpt,
}

pub fn locate(path: &Path) -> Result<Found> {
    let (mut found, mut before, finder) = (Found::default(), VecDeque::new(), Finder::new(FIRST_KEY));
    read_blocks(path, |block| {
        let mut starts = [None, None];
        let excerpts = [&mut found.printed, &mut found.one_line];
        for position in finder.find_iter(block.bytes) {
            if let Some(form) = form(block.bytes, position) {
                starts[form as usize] = Some(position);
                excerpts[form as usize].count += 1;
            }
        }
        for (excerpt, start) in excerpts.into_iter().zip(starts) {
            match start {
                Some(position) => excerpt.restart(&before, block, position),
                None => excerpt.extend(block),
            }
        }
        before.extend(&block.bytes[block.bytes.len().saturating_sub(BYTES_BEFORE)..]);
        // Inside a line, the next block brings these bytes again.
        before.drain(..before.len().saturating_sub(if block.is_inside_a_line { 0 } else { BYTES_BEFORE }));
        Ok(())
    })?;
    Ok(found)
}

impl Excerpt {
    fn restart(&mut self, before: &VecDeque<u8>, block: &Block, position: usize) {
        self.bytes.clear();
        self.bytes.extend(before);
        self.bytes.extend(block.bytes);
        self.position = before.len() + position;
        self.line = block.first_line + memchr::memchr_iter(b'\n', &block.bytes[..position]).count();
        self.is_cut = false;
    }

    fn extend(&mut self, block: &Block) {
        self.is_cut = self.bytes.len() > self.position + (MAX_MEGABYTES << 20);
        if self.count > 0 && !self.is_cut && !block.is_inside_a_line {
            self.bytes.extend(block.bytes);
        }
    }
}

#[derive(Clone, Copy)]
enum Form {
    Printed,
    OneLine,
}

/// None where the key is not that of a config, as in `{'actor_rollout_ref': <RayWorkerGroup object>}`.
fn form(bytes: &[u8], position: usize) -> Option<Form> {
    let quote = position.checked_sub(1).filter(|&quote| matches!(bytes[quote], b'\'' | b'"'))?;
    if bytes.get(position + FIRST_KEY.len()) != Some(&bytes[quote]) {
        return None;
    }
    let from = quote.saturating_sub(GLANCE_BYTES);
    let glance = &bytes[from..bytes.len().min(quote + GLANCE_BYTES)];
    let line = line_around(glance, quote - from);
    let before = pieces(&glance[line.start..quote - from]).pop()?.text;
    let text = pieces(&glance[quote - from..line.end]).swap_remove(0).text;
    let tokens: Vec<_> = Tokens::new(&text).collect();
    let rest = text[tokens.last()?.end..].trim();
    // As in `KeyError: 'actor_rollout_ref'`.
    let is_prose = before.trim_end().trim_end_matches(':').ends_with(char::is_lowercase);
    match &tokens.iter().map(|token| &token.kind).collect::<Vec<_>>()[..] {
        [_, Kind::Colon, Kind::OpenDict, ..] => {}
        // The line was cut here.
        [_] | [_, Kind::Colon] if rest.is_empty() && !is_prose => {}
        [_] | [_, Kind::Colon] if before.ends_with('{') && !rest.starts_with('<') => {}
        _ => return None,
    }
    let mut depth = 0;
    let closes = tokens.iter().any(|token| {
        depth += token.change_of_depth();
        depth < 0
    });
    let runs_on = tokens
        .windows(2)
        .any(|pair| matches!(pair[0].kind, Kind::Comma) && pair[1].is_string() && pair[1].start > PPRINT_WIDTH);
    if !closes && !runs_on {
        return Some(Form::Printed);
    }
    let onward = &bytes[position..bytes.len().min(position + USUAL_CONFIG_BYTES)];
    let is_wandb = memchr::memmem::find(&onward[line_around(onward, 0)], b"'_wandb': {").is_some();
    Some(if is_wandb { Form::Printed } else { Form::OneLine })
}
