//! `report.html`: one file that opens offline. Each command gives its data as JSON, and the scripts in `front/`,
//! which `build.rs` joins, draw it.

pub mod advice;
pub mod compare;
pub mod curves;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use super::cells::non_finite;
use super::terminal::plain;
use crate::{Error, Result};

const BEFORE_DATA: &str = include_str!(concat!(env!("OUT_DIR"), "/before.html"));
const AFTER_DATA: &str = include_str!(concat!(env!("OUT_DIR"), "/after.html"));
/// How every version's page begins.
const MARK: &[u8] = b"<!doctype html><!-- tensortap report -->";

/// An answer as `--json` prints it.
#[derive(Serialize)]
pub struct WithPage<'a, T> {
    #[serde(flatten)]
    answer: &'a T,
    #[serde(skip_serializing_if = "Option::is_none")]
    page: Option<String>,
}

pub fn with_page<'a, T>(answer: &'a T, page: Option<&Path>) -> WithPage<'a, T> {
    WithPage { answer, page: page.map(|path| path.to_string_lossy().into()) }
}

pub fn write_path(out: &mut dyn Write, page: Option<&Path>) -> io::Result<()> {
    page.map_or(Ok(()), |path| writeln!(out, "In a browser: {}", plain(&path.to_string_lossy())))
}

/// A number with the digits of an `f32`, which are all that a page shows. NaN and the infinities are strings.
#[derive(Clone, Copy)]
pub struct Short(pub f64);

impl Serialize for Short {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match non_finite(self.0) {
            Some(word) => serializer.serialize_str(word),
            None if (self.0 as f32).is_normal() => serializer.serialize_f32(self.0 as f32),
            None => serializer.serialize_f64(self.0),
        }
    }
}

/// The page appears whole or not at all, since several commands may share a folder.
fn save(folder: &Path, data: &impl Serialize) -> Result<PathBuf> {
    let path = free_path(folder);
    let write = || {
        // Only a `<` can end a script element, and in JSON it stands only within strings.
        let data = serde_json::to_string(data)?.replace('<', "\\u003c");
        fs::create_dir_all(folder)?;
        super::file::replace(&path, &[BEFORE_DATA, &data, AFTER_DATA])
    };
    write().map_err(Error::at(&path))?;
    Ok(path)
}

/// An earlier page is replaced. Anyone else's `report.html` is not, since the folder is often the current one.
fn free_path(folder: &Path) -> PathBuf {
    let is_ours = |path: &Path| {
        let mut start = [0; MARK.len()];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MARK
    };
    let names = std::iter::once("report.html".into()).chain((2u64..).map(|number| format!("report-{number}.html")));
    let is_free = |path: &PathBuf| fs::symlink_metadata(path).ok().is_none_or(|found| found.is_file() && is_ours(path));
    names.map(|name| folder.join(name)).find(is_free).expect("the names do not end")
}
