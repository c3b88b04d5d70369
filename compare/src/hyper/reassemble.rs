//! Puts a config together from the fragments of one process.
//!
//! `pprint` sorts keys and sets each item under the first of its container. A fragment that is plainly something else
//! is passed over. One that looks like the config's but breaks this layout means that lines are lost, and is refused:
//! reading on could hang keys under the wrong parent.

use super::start::Fragment;
use crate::logs::{Builder, Kind, Literal, Place, Token, Tokens, depth_after, is_whole};

/// Warnings and tracebacks indent their quoted source by less.
const DEEP: usize = 8;
const CLOSED_EARLY: &str = "more brackets close than were opened";

pub struct Reassembled {
    pub value: Literal,
    /// A paste that lost its indentation leaves only brackets and the order of keys to check.
    pub lacks_indentation: bool,
}

pub enum Refusal {
    Unfinished { line: usize, path: String },
    Broken { at: Fragment, why: &'static str },
}

#[derive(Default)]
struct Assembly {
    builder: Builder,
    is_json: bool,
    /// Where the next token stands if it continues the line.
    column: usize,
    /// The last fragment ended inside a container that is printed on one line.
    continues_line: bool,
    /// Indentation that came as fragments of its own. Zero if an editor trimmed it.
    spaces: Option<usize>,
    indented_lines: usize,
    bare_lines: usize,
}

pub fn reassemble(mut fragments: impl Iterator<Item = Fragment>) -> Result<Reassembled, Refusal> {
    let (mut assembly, mut line, mut disorder) = (Assembly::default(), 0, None);
    while let Some(fragment) = fragments.next() {
        let value = match assembly.tokens_of(&fragment.text) {
            Ok(None) => continue,
            Ok(Some((text, tokens))) => assembly.add(text, tokens),
            Err(why) => Err(why),
        };
        line = fragment.line;
        let Assembly { builder, indented_lines, bare_lines, .. } = &assembly;
        if builder.keys_out_of_order > 0 && disorder.is_none() {
            disorder = Some(Fragment { line, text: fragment.text.clone() });
        }
        let Some(value) = value.map_err(|why| Refusal::Broken { at: fragment, why })? else { continue };
        if let Some(at) = fragments.next().filter(|next| next.text.starts_with([',', '}'])) {
            return Err(Refusal::Broken { at, why: CLOSED_EARLY });
        }
        // A config that was printed unsorted is out of order throughout.
        let is_sorted = builder.keys_out_of_order < 3.max(builder.keys_in_order / 8);
        if let Some(at) = disorder.filter(|_| is_sorted && !assembly.is_json && indented_lines + bare_lines > 0) {
            return Err(Refusal::Broken { at, why: "its key is out of order" });
        }
        return Ok(Reassembled { value, lacks_indentation: *bare_lines > *indented_lines });
    }
    Err(Refusal::Unfinished { line, path: assembly.builder.path() })
}

impl Assembly {
    /// The part of a fragment that belongs to the config, if any does.
    fn tokens_of<'a>(&mut self, text: &'a str) -> Result<Option<(&'a str, Vec<Token>)>, &'static str> {
        if text.trim().is_empty() {
            *self.spaces.get_or_insert(0) += text.len();
            return Ok(None);
        }
        let mut tokens: Vec<_> = Tokens::new(text).collect();
        if self.builder.keys_in_order == 0 {
            self.is_json =
                tokens.iter().find(|token| token.is_string()).is_some_and(|key| text[key.start..].starts_with('"'));
        }
        // Python follows a comma with a space or a newline, so whatever touches one was glued on.
        let touches = |pair: &[Token]| matches!(pair[0].kind, Kind::Comma) && pair[0].end == pair[1].start;
        if let Some(comma) = tokens.windows(2).position(touches).filter(|_| !self.is_json) {
            tokens.truncate(comma + 1);
        }
        if is_whole(text, &tokens) {
            return Ok((!self.is_stray_value(text, &tokens)).then_some((text, tokens)));
        }
        let (indent, expected) = (self.indent(text), self.builder.indentation());
        let is_in_place = indent > 0 && expected == Some(indent);
        let has_key = matches!(&tokens[..], [key, Token { kind: Kind::Colon, .. }, ..] if key.is_string());
        let is_quoted = text.trim_start().starts_with(['\'', '"']);
        let must_be_ours = self.builder.depth() == 0
            || (is_quoted && is_in_place)
            || (text.trim_start().starts_with('\'') && indent >= DEEP)
            || (has_key && (indent > 0 || self.may_lack_indentation()));
        if must_be_ours || is_in_place || !self.is_between_lines() {
            let mut depth = self.builder.depth() as isize;
            let last_bracket = tokens.iter().position(|token| {
                depth += token.change_of_depth();
                depth == 0
            });
            if let Some(end) =
                last_bracket.or_else(|| tokens.iter().rposition(|token| matches!(token.kind, Kind::Comma)))
            {
                tokens.truncate(if last_bracket.is_some() { end + 2 } else { end + 1 });
                return Ok(Some((text, tokens)));
            }
        }
        if must_be_ours { Err("it is cut short or garbled") } else { Ok(behind_noise(text)) }
    }

    /// A value that someone printed between two lines of the config.
    fn is_stray_value(&self, text: &str, tokens: &[Token]) -> bool {
        let indent = self.indent(text);

        let is_value = match tokens {
            [only] => matches!(only.kind, Kind::Scalar(_)) && !text.trim_start().starts_with('\''),
            [.., last] => last.change_of_depth() < 0 && Builder::parse(text).is_some() && depth_after(tokens) == 0,
            [] => false,
        };
        self.is_between_lines()
            && !self.is_json
            && is_value
            && indent < DEEP
            && self.builder.indentation() != Some(indent)
    }

    fn is_between_lines(&self) -> bool {
        self.builder.place == Place::Comma && !self.continues_line
    }

    fn may_lack_indentation(&self) -> bool {
        self.spaces.is_some() || self.indented_lines == 0
    }

    fn indent(&self, text: &str) -> usize {
        let own = text.len() - text.trim_start().len();
        // A progress bar erases itself with a line of spaces.
        if own > 0 && self.builder.indentation() == Some(own) { own } else { own + self.spaces.unwrap_or(0) }
    }

    /// The column of a fragment's first token, which must be where `pprint` would have put it.
    fn first_column(&mut self, text: &str, first: &Token) -> Result<usize, &'static str> {
        let indent = self.indent(text);
        let begins_line = match self.builder.place {
            Place::Comma => !(self.continues_line && indent == 0),
            place => place == Place::String && first.is_string(),
        };
        match self.builder.indentation().filter(|_| begins_line) {
            None if self.is_json => Ok(indent),
            None if first.start <= 1 || indent == self.column => Ok(self.column),
            Some(expected) if indent == expected => {
                self.indented_lines += 1;
                Ok(expected)
            }
            Some(expected) if indent == 0 && self.may_lack_indentation() => {
                self.bare_lines += 1;
                Ok(expected)
            }
            _ => Err("its indentation does not fit the lines before it"),
        }
    }

    fn add(&mut self, text: &str, tokens: Vec<Token>) -> Result<Option<Literal>, &'static str> {
        self.column = self.first_column(text, &tokens[0])?;
        let (mut position, mut tokens) = (tokens[0].start, tokens.into_iter());
        let mut end = position;
        while let Some(token) = tokens.next() {
            self.column += text[position..token.start].chars().count();
            (position, end) = (token.start, token.end);
            if let Some(value) = self.builder.push(token.kind, self.column)? {
                let goes_on =
                    tokens.next().is_some_and(|next| matches!(next.kind, Kind::Comma) || next.change_of_depth() < 0);
                return if goes_on { Err(CLOSED_EARLY) } else { Ok(Some(value)) };
            }
        }
        self.column += text[position..end].chars().count();
        self.column += usize::from(matches!(self.builder.place, Place::Colon | Place::Comma));
        (self.continues_line, self.spaces) = (&text[end..] == " ", None);
        Ok(None)
    }
}

/// A line of the config that follows a progress bar, or other text that ended in no newline.
fn behind_noise(text: &str) -> Option<(&str, Vec<Token>)> {
    const MAX_TRIES: usize = 8;
    let after_bar = text.match_indices("/s]").map(|(start, end)| start + end.len());
    let after_slow_bar = text.match_indices("s/it]").map(|(start, end)| start + end.len());
    let before_spaces =
        text.match_indices("        ").map(|(start, _)| start).filter(|&start| !text[..start].ends_with(' '));
    after_bar.chain(after_slow_bar).chain(before_spaces).take(MAX_TRIES).find_map(|start| {
        let tokens: Vec<_> = Tokens::new(&text[start..]).collect();
        let is_item = tokens.len() > 1 || tokens.first().is_some_and(Token::is_string);
        (is_item && is_whole(&text[start..], &tokens)).then_some((&text[start..], tokens))
    })
}
