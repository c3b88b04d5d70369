//! The files written about a log.

use std::path::{Path, PathBuf};

use super::Literal;
use crate::Result;
use crate::report::cells::Cell;
use crate::report::{csv, file};

pub fn write_file(folder: &Path, name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let path = folder.join(name);
    file::save(&path, bytes)?;
    Ok(path)
}

/// A CSV, filled a cell at a time.
pub struct Sheet {
    pub bytes: Vec<u8>,
    dialect: csv_core::Writer,
}

impl Sheet {
    /// Excel needs the byte order mark to show Chinese.
    pub fn new(header: &str) -> Self {
        Self { bytes: format!("\u{feff}{header}\n").into(), dialect: csv_core::Writer::new() }
    }

    pub fn cell(&mut self, cell: Cell) {
        csv::push(&cell, &self.dialect, &mut self.bytes);
        self.bytes.push(b',');
    }

    /// No `repr` begins as a formula does, and a negative number must stay a number.
    pub fn literal(&mut self, value: &Literal) {
        csv::push_text(&value.to_string(), &self.dialect, &mut self.bytes);
        self.bytes.push(b',');
    }

    pub fn end_row(&mut self, last: &'static str) {
        csv::push_text(last, &self.dialect, &mut self.bytes);
        self.bytes.push(b'\n');
    }
}
