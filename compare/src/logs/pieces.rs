//! A line of a log, taken apart into what each process wrote.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// Terminal codes, and Ray's colours once a browser or syslog has lost or spelled out their escape character.
static COLOUR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\x1b\[[0-9;?]*[A-Za-z]|(?:\x{fffd}|␛|\^\[|#033)?\[(?:0|2|32|33|36)m").expect("the pattern is valid")
});
/// `(TaskRunner pid=7, ip=10.0.0.2) `, `(pid=7) `, `(raylet) `. Copying by hand often drops the first bracket.
static RAY_PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?:\([^()]{0,120}|^[A-Za-z_ ]*)pid=[0-9]+(?:, ip=[^ (),]+)?\) ?|\((?:raylet|autoscaler|gcs_server)[^()]*\) ?",
    )
    .expect("the pattern is valid")
});

pub struct Piece {
    /// Ray's `pid=7, ip=10.0.0.2`, without the name, which changes as a process becomes an actor. Empty if unknown.
    pub process: String,
    pub text: String,
}

/// A process that writes no newline has the next one's line glued on, and a progress bar redraws after `\r`.
pub fn pieces(line: &[u8]) -> Vec<Piece> {
    let line = text_of(line);
    let line = COLOUR.replace_all(line.trim_end_matches(['\r', '\n']), "");
    let mut pieces = Vec::new();
    let mut add = |process: &str, text: &str| {
        let parts = text.split('\r').map(without_repeat_count);
        pieces.extend(parts.map(|text| Piece { process: process.into(), text: text.into() }));
    };
    let (mut process, mut start) = ("", 0);
    for prefix in RAY_PREFIX.find_iter(&line) {
        if prefix.start() > 0 {
            add(process, &line[start..prefix.start()]);
        }
        let name = prefix.as_str().trim_end();
        (process, start) = (&name[name.rfind("pid=").unwrap_or(0)..], prefix.end());
    }
    add(process, &line[start..]);
    pieces
}

/// Bytes that are not UTF-8 stay distinct, so that two texts in GBK do not pass for one. Python escapes a no-break
/// space, so a bare one was a space before a browser showed it.
fn text_of(line: &[u8]) -> String {
    let mut text = String::with_capacity(line.len());
    for chunk in line.utf8_chunks() {
        text += &chunk.valid().replace('\u{a0}', " ");
        text.extend(chunk.invalid().iter().map(|&byte| char::from(byte)));
    }
    text
}

/// Ray prints one of several like lines, and ends it in ` [repeated 3x across cluster]`.
fn without_repeat_count(text: &str) -> &str {
    text.rsplit_once(" [repeated ")
        .filter(|(_, rest)| rest.contains("x across cluster]"))
        .map_or(text, |(text, _)| text)
}

/// The line that holds a position, without its newline.
pub fn line_around(bytes: &[u8], position: usize) -> Range<usize> {
    let start = memchr::memrchr(b'\n', &bytes[..position]).map_or(0, |newline| newline + 1);
    start..memchr::memchr(b'\n', &bytes[position..]).map_or(bytes.len(), |length| position + length)
}
