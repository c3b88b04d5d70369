//! Picks out of an excerpt what the process that printed the config wrote, from the opening brace on.

use std::sync::LazyLock;

use regex::Regex;

use super::locate::{Excerpt, FIRST_KEY};
use crate::logs::{Kind, Piece, Tokens, depth_after, is_whole, line_around, pieces};

/// A brace before a key, or before the end of a line that was cut.
static OPENING: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"\{ *(?:['"]|$)"#).expect("the pattern is valid"));

/// A line of `pprint`'s, a part of one, or something else that the same process wrote.
pub struct Fragment {
    pub line: usize,
    pub text: String,
}

/// None if the opening brace is not there.
pub fn fragments(excerpt: &Excerpt) -> Option<impl Iterator<Item = Fragment>> {
    let (before, after) = excerpt.bytes.split_at(line_around(&excerpt.bytes, excerpt.position).start);
    let numbered = |(line, bytes)| pieces(bytes).into_iter().map(move |piece| (line, piece));
    let lines_before = (1..excerpt.line).rev().zip(before.split(|&byte| byte == b'\n').rev().skip(1));
    let mut after = (excerpt.line..).zip(after.split(|&byte| byte == b'\n')).flat_map(numbered);

    let mut same_line = Vec::new();
    let (key, Piece { process, text }) = loop {
        let (line, piece) = after.next()?;
        match ['\'', '"'].iter().find_map(|quote| piece.text.find(&format!("{quote}{FIRST_KEY}{quote}"))) {
            Some(key) => break (key, piece),
            None => same_line.push((line, piece)),
        }
    };
    let own =
        move |(line, piece): (usize, Piece)| (piece.process == process).then_some(Fragment { line, text: piece.text });
    let mut backwards = vec![Fragment { line: excerpt.line, text: text.clone() }];
    let brace = OPENING.find(&text[..=key]).map(|brace| brace.start()).or_else(|| {
        let earlier = same_line.into_iter().rev().chain(lines_before.flat_map(|line| numbered(line).rev()));
        walk_back(earlier.filter_map(&own), text[..key].trim_end(), &mut backwards)
    })?;
    let mut first = backwards.pop()?;
    let margin: String = first.text.drain(..brace).collect();
    let rest = backwards.into_iter().rev().chain(after.filter_map(own));
    let rest = rest.map(move |Fragment { line, text }| Fragment { line, text: without_margin(&text, &margin).into() });
    Some(std::iter::once(first).chain(rest))
}

/// The brace is on an earlier line if that was cut, or if a fork has a key that sorts first. Collects fragments up to
/// the one that holds it, and gives its position there.
fn walk_back(earlier: impl Iterator<Item = Fragment>, margin: &str, backwards: &mut Vec<Fragment>) -> Option<usize> {
    let mut depth = 0;
    for fragment in earlier {
        let text = without_margin(&fragment.text, margin).trim_start();
        let tokens: Vec<_> = Tokens::new(text).collect();
        // The bracket of `[INFO] ...` is not the config's.
        if is_whole(text, &tokens) || tokens.iter().any(|token| matches!(token.kind, Kind::Comma)) {
            depth += depth_after(&tokens);
        }
        let brace = (depth > 0 && text.starts_with('{')).then_some(fragment.text.len() - text.len());
        backwards.push(fragment);
        if brace.is_some() {
            return brace;
        }
    }
    None
}

/// Drops a timestamp or a launcher's tag: a beginning that equals `margin` in all but its numbers.
fn without_margin<'a>(text: &'a str, margin: &str) -> &'a str {
    let is_digit = |c: char| c.is_ascii_digit();
    let mut rest = text;
    let mut margin = margin.chars().peekable();
    while let Some(c) = margin.next() {
        let Some(after) = rest.strip_prefix(|other| other == c || (is_digit(c) && is_digit(other))) else {
            // Trailing spaces of an otherwise empty line are often trimmed.
            return if rest.is_empty() { rest } else { text };
        };
        rest = after;
        if is_digit(c) {
            while margin.next_if(char::is_ascii_digit).is_some() {}
            rest = rest.trim_start_matches(is_digit);
        }
    }
    rest
}
