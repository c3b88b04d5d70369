//! Picks out of an excerpt what the process that printed the config wrote, from the opening brace on.

use std::sync::LazyLock;

use regex::Regex;

use super::locate::{Excerpt, FIRST_KEY};
use crate::logs::{Piece, line_around, pieces};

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

    let mut head = Vec::new();
    let key = loop {
        let (line, piece) = after.next()?;
        let key = piece.text.find(&format!("'{FIRST_KEY}'")).or_else(|| piece.text.find(&format!("\"{FIRST_KEY}\"")));
        head.push((line, piece));
        if let Some(key) = key {
            break key;
        }
    };
    let (line, Piece { process, text }) = head.pop()?;
    let mut own = Vec::new();
    let (first, brace) = match OPENING.find(&text[..=key]) {
        Some(brace) => (Fragment { line, text: text.clone() }, brace.start()),
        None => {
            own.push(Fragment { line, text: text.clone() });
            let earlier = head.into_iter().rev().chain(lines_before.flat_map(|line| numbered(line).rev()));
            let mut earlier = earlier.filter(|(_, piece)| piece.process == process);
            loop {
                let (line, piece) = earlier.next()?;
                let rest = without_margin(&piece.text, text[..key].trim_end());
                let rest = rest.strip_prefix(' ').unwrap_or(rest);
                let brace =
                    OPENING.find(rest).filter(|brace| brace.start() == 0).map(|_| piece.text.len() - rest.len());
                match (Fragment { line, text: piece.text }, brace) {
                    (fragment, Some(brace)) => break (fragment, brace),
                    (fragment, None) => own.push(fragment),
                }
            }
        }
    };
    let margin = first.text[..brace].to_owned();
    let after = after.filter(move |(_, piece)| piece.process == process);
    let rest = own.into_iter().rev().chain(after.map(|(line, piece)| Fragment { line, text: piece.text }));
    let rest = rest.map(move |Fragment { line, text }| Fragment { line, text: without_margin(&text, &margin).into() });
    Some(std::iter::once(Fragment { line: first.line, text: first.text[brace..].into() }).chain(rest))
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
