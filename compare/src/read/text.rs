//! Files of text that are read whole: those that programs leave in a dump, and the YAML that people type.

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;
use tensortap_capture::config::typed::{quoted_line, read_text};

use super::folders::plain_file;
use crate::{Error, Result};

const MAX_MEBIBYTES: u64 = 256;
/// By YAML's aliases.
const MAX_REPEATED_VALUES: usize = 100_000;

/// Of a file within `folder`.
pub fn contents(folder: &Path, path: &Path) -> Result<String> {
    plain_file(folder, path)?;
    if path.metadata().is_ok_and(|metadata| metadata.len() > MAX_MEBIBYTES << 20) {
        return Err(Error::malformed(path, format!("it is larger than the limit of {MAX_MEBIBYTES} MiB")));
    }
    let bytes = fs::read(path).map_err(Error::at(path))?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())
}

/// `kind` is what the file should be.
pub fn json<T: DeserializeOwned>(folder: &Path, path: &Path, kind: &str) -> Result<T> {
    serde_json::from_str(&contents(folder, path)?)
        .map_err(|error| Error::malformed(path, format!("it is not {kind}: {error}")))
}

/// `None` if it holds only comments. `form` says what was expected.
pub fn yaml<T: DeserializeOwned>(path: &Path, form: &str) -> Result<Option<T>> {
    let text = read_text(path).map_err(|cause| Error::malformed(path, format!("{cause}; {form}")))?;
    let alias_limits = serde_saphyr::alias_limits! { max_total_replayed_events: MAX_REPEATED_VALUES };
    // YAML's wider booleans would turn the key `n` and the value `off` into False.
    let options = serde_saphyr::options! { with_snippet: false, strict_booleans: true, alias_limits: alias_limits };
    serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
        let line = quoted_line(&text, error.location().map_or(0, |location| location.line() as usize));
        let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        Error::malformed(path, format!("{cause}{line}; {form}"))
    })
}
