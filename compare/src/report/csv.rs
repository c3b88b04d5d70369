//! Rows as CSV, rendered in parallel.

use std::fs::File;
use std::io::{self, Write};

use rayon::prelude::*;

use super::cells::{Cell, non_finite};
use super::columns::{Mode, Row, Table};

/// Few enough that a task's text stays in the cache.
const ROWS_PER_TASK: usize = 512;
const TASKS_PER_THREAD: usize = 4;
const USUAL_ROW_BYTES: usize = 512;

pub struct Csv {
    file: File,
    mode: Mode,
}

impl Csv {
    pub fn new(mut file: File, mode: Mode) -> io::Result<Self> {
        writeln!(file, "{}", mode.headers().join(","))?;
        Ok(Self { file, mode })
    }

    pub fn add(&mut self, table: &Table) -> io::Result<()> {
        for rows in table.rows().chunks(ROWS_PER_TASK * TASKS_PER_THREAD * rayon::current_num_threads()) {
            let texts: Vec<_> = rows.par_chunks(ROWS_PER_TASK).map(|rows| render(table, self.mode, rows)).collect();
            texts.iter().try_for_each(|text| self.file.write_all(text))?;
        }
        Ok(())
    }
}

fn render(table: &Table, mode: Mode, rows: &[Row]) -> Vec<u8> {
    let (mut text, mut cells) = (Vec::with_capacity(rows.len() * USUAL_ROW_BYTES), Vec::new());
    let dialect = csv_core::Writer::new();
    for &row in rows {
        table.fill(mode, row, &mut cells);
        push_row(&cells, &dialect, &mut text);
    }
    text
}

pub fn push_row(cells: &[Cell], dialect: &csv_core::Writer, text: &mut Vec<u8>) {
    for cell in cells {
        push(cell, dialect, text);
        text.push(b',');
    }
    text.pop();
    text.push(b'\n');
}

/// Straight into the text: most cells are numbers, and a CSV writer would copy and scan each of them again.
pub fn push(cell: &Cell, dialect: &csv_core::Writer, out: &mut Vec<u8>) {
    let mut digits = zmij::Buffer::new();
    match cell {
        // A spreadsheet would run these as formulas.
        Cell::Text(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => {
            push_text(&format!("'{text}"), dialect, out);
        }
        Cell::Text(text) => push_text(text, dialect, out),
        Cell::Word(word) => push_text(word, dialect, out),
        Cell::Number(0.0) => out.push(b'0'),
        Cell::Number(number) => {
            let text = non_finite(*number).unwrap_or_else(|| digits.format_finite(*number));
            out.extend_from_slice(text.strip_suffix(".0").unwrap_or(text).as_bytes());
        }
        Cell::Percent(number) => {
            out.extend_from_slice(digits.format(*number).as_bytes());
            out.push(b'%');
        }
    }
}

pub fn push_text(text: &str, dialect: &csv_core::Writer, out: &mut Vec<u8>) {
    if !dialect.should_quote(text.as_bytes()) {
        return out.extend_from_slice(text.as_bytes());
    }
    let start = out.len() + 1;
    // Room for every byte to be doubled. What is not written over gives the two outer quotes.
    out.resize(start + 2 * text.len() + 1, b'"');
    let (.., written) = csv_core::quote(text.as_bytes(), &mut out[start..], b'"', b'"', true);
    out.truncate(start + written + 1);
}
