//! The tokens of a printed Python or JSON value.

use super::Literal;

#[derive(Clone)]
pub enum Kind {
    OpenDict,
    CloseDict,
    OpenList,
    CloseList,
    Colon,
    Comma,
    Scalar(Literal),
}

#[derive(Clone)]
pub struct Token {
    pub kind: Kind,
    /// In bytes.
    pub start: usize,
    pub end: usize,
}

impl Token {
    pub fn is_string(&self) -> bool {
        matches!(self.kind, Kind::Scalar(Literal::Text(_)))
    }

    pub fn change_of_depth(&self) -> isize {
        match self.kind {
            Kind::OpenDict | Kind::OpenList => 1,
            Kind::CloseDict | Kind::CloseList => -1,
            _ => 0,
        }
    }
}

/// Ends at the first thing that is no token.
pub struct Tokens<'a> {
    text: &'a str,
    position: usize,
    follows_colon: bool,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, position: 0, follows_colon: false }
    }
}

impl Iterator for Tokens<'_> {
    type Item = Token;

    fn next(&mut self) -> Option<Token> {
        let rest = self.text[self.position..].trim_start();
        let scalar = |(value, length)| (Kind::Scalar(value), length);
        let (kind, length) = match rest.bytes().next()? {
            b'{' => (Kind::OpenDict, 1),
            b'}' => (Kind::CloseDict, 1),
            b'[' => (Kind::OpenList, 1),
            b']' => (Kind::CloseList, 1),
            b':' => (Kind::Colon, 1),
            b',' => (Kind::Comma, 1),
            b'\'' | b'"' => scalar(string(rest)?),
            // Too much of a log's prose would pass for an object anywhere else.
            _ => scalar(word(rest).or_else(|| object(rest).filter(|_| self.follows_colon))?),
        };
        let start = self.text.len() - rest.len();
        (self.position, self.follows_colon) = (start + length, matches!(kind, Kind::Colon));
        Some(Token { kind, start, end: self.position })
    }
}

fn word(text: &str) -> Option<(Literal, usize)> {
    let length = text.find(|c: char| c.is_whitespace() || ",:]}".contains(c)).unwrap_or(text.len());
    let value = match &text[..length] {
        "None" | "null" => Literal::None,
        "True" | "true" => Literal::Bool(true),
        "False" | "false" => Literal::Bool(false),
        number => number.parse().map(Literal::Int).or_else(|_| number.parse().map(Literal::Float)).ok()?,
    };
    Some((value, length))
}

/// `<Mode.SYNC: 1>`, `PosixPath('/data')`, `(1, 2)`.
fn object(text: &str) -> Option<(Literal, usize)> {
    let after_name = text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.');
    let (open, close) =
        if text.starts_with('<') { ('<', '>') } else { after_name.starts_with('(').then_some(('(', ')'))? };
    let mut depth = 0;
    let (last, _) = text.char_indices().find(|&(_, c)| {
        depth += i32::from(c == open) - i32::from(c == close);
        c == close && depth == 0
    })?;
    Some((Literal::Object(text[..=last].into()), last + 1))
}

fn string(text: &str) -> Option<(Literal, usize)> {
    let mut rest = text.chars();
    let (quote, mut value) = (rest.next()?, String::new());
    loop {
        match rest.next()? {
            c if c == quote => return Some((Literal::Text(value), text.len() - rest.as_str().len())),
            '\\' => value.push(escaped(&mut rest)?),
            c => value.push(c),
        }
    }
}

fn escaped(rest: &mut std::str::Chars) -> Option<char> {
    let digits = match rest.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        'b' => return Some('\x08'),
        'f' => return Some('\x0c'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        c => return Some(c),
    };
    let hex = |text: &str| u32::from_str_radix(text.get(..digits)?, 16).ok();
    let mut code = hex(rest.as_str())?;
    rest.nth(digits - 1);
    // JSON spells a character beyond the basic plane as two halves.
    if let (0xd800..0xdc00, Some(low @ 0xdc00..0xe000)) = (code, rest.as_str().strip_prefix("\\u").and_then(hex)) {
        code = 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
        rest.nth(digits + 1);
    }
    Some(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
}

/// Nothing but these tokens is in the text.
pub fn is_whole(text: &str, tokens: &[Token]) -> bool {
    tokens.last().is_some_and(|last| last.end == text.trim_end().len())
}

pub fn depth_after(tokens: &[Token]) -> isize {
    tokens.iter().map(Token::change_of_depth).sum()
}
