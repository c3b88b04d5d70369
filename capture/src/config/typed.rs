//! Files that people type. An error is the cause alone, without the file's name.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::error::Category;

const MAX_MEBIBYTES: u64 = 16;
const QUOTED_CHARACTERS: usize = 60;

/// UTF-8, or UTF-16 with its byte order mark. The path may be a pipe.
pub fn read_text(path: &Path) -> Result<String, String> {
    let (mut bytes, limit) = (Vec::new(), MAX_MEBIBYTES << 20);
    let decoded = |file| DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    File::open(path)
        .and_then(|file| decoded(file).take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > limit {
        return Err(format!("it is larger than the limit of {MAX_MEBIBYTES} MiB"));
    }
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = valid.split('\0').next().unwrap_or_default();
    if text.len() < bytes.len() {
        return Err(format!("line {} is not UTF-8 text. Save the file as UTF-8", text.split('\n').count()));
    }
    Ok(text.into())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let text = read_text(path)?;
    if text.trim().is_empty() {
        return Err("it is empty".into());
    }
    serde_json::from_str::<UniqueKeys>(&text).and_then(|_| serde_json::from_str(&text)).map_err(|error| {
        let rules = "JSON has no comments and no comma before a closing bracket. It needs plain double quotes and \
                     spaces, \\\\ for a backslash, and true, false and null in lower case";
        match error.classify() {
            Category::Syntax => format!("{error}{}. {rules}", quoted_line(&text, error.line())),
            _ => error.to_string(),
        }
    })
}

/// For a message, with escapes for what would be invisible. Lines count from 1.
pub fn quoted_line(text: &str, line: usize) -> String {
    let Some(line) = line.checked_sub(1).and_then(|index| text.lines().nth(index)) else { return String::new() };
    let spelled = |c: char| if matches!(c, '"' | '\'' | '\\') { c.into() } else { c.escape_debug().to_string() };
    format!(", in `{}`", line.trim_ascii().chars().take(QUOTED_CHARACTERS).map(spelled).collect::<String>())
}

/// Any JSON in which no object has a key twice. serde would keep the last, and the user may have meant the first.
struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        let mut keys = BTreeSet::new();
        while let Some(key) = members.next_key::<String>()? {
            if let Some(key) = keys.replace(key) {
                return Err(de::Error::custom(format!("the key {key:?} stands twice; remove one, such as that")));
            }
            members.next_value::<Self>()?;
        }
        Ok(self)
    }
}
