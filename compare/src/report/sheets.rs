//! The files with every row: one for each rank, holding all its steps.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use tensortap_format::layout::RankFolder;

use super::columns::{Cell, Mode, Table};
use crate::{Error, Result};

const ROWS_PER_TASK: usize = 4096;

pub struct Sheets {
    folder: PathBuf,
    stamp: String,
    files: BTreeMap<RankFolder, (PathBuf, Mode)>,
}

impl Sheets {
    pub fn new(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).map_err(Error::at(folder))?;
        let stamp = jiff::Zoned::now().strftime("%Y%m%d%H%M%S").to_string();
        Ok(Self { folder: folder.into(), stamp, files: BTreeMap::new() })
    }

    pub fn add(&mut self, rank: RankFolder, table: &Table) -> Result<()> {
        if !self.files.contains_key(&rank) {
            let mode = table.mode();
            self.files.insert(rank, (self.create(rank, mode)?, mode));
        }
        let (path, mode) = &self.files[&rank];
        let mut file = OpenOptions::new().append(true).open(path).map_err(Error::at(path))?;
        for rows in table.rows().chunks(ROWS_PER_TASK * rayon::current_num_threads()) {
            let render = |rows: &[_]| {
                let (mut writer, mut cells) = (csv::Writer::from_writer(Vec::new()), Vec::new());
                for &row in rows {
                    table.fill(*mode, row, &mut cells);
                    write_row(&mut writer, &cells).expect("a Vec takes any write, and rows are equally long");
                }
                writer.into_inner().expect("a Vec takes any write")
            };
            let texts: Vec<_> = rows.par_chunks(ROWS_PER_TASK / 4).map(render).collect();
            texts.iter().try_for_each(|text| file.write_all(text)).map_err(Error::at(path))?;
        }
        Ok(())
    }

    pub fn finish(self) -> Vec<PathBuf> {
        self.files.into_values().map(|(path, _)| path).collect()
    }

    /// Never overwrites: two comparisons may begin in the same second.
    fn create(&self, rank: RankFolder, mode: Mode) -> Result<PathBuf> {
        for attempt in 1.. {
            let suffix = if attempt == 1 { String::new() } else { format!("-{attempt}") };
            let path = self.folder.join(format!("compare_result_{rank}_{}{suffix}.csv", self.stamp));
            match OpenOptions::new().write(true).create_new(true).mode(0o640).open(&path) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                file => {
                    file.and_then(|mut file| writeln!(file, "{}", mode.headers().join(",")))
                        .map_err(Error::at(&path))?;
                    return Ok(path);
                }
            }
        }
        unreachable!("the attempts do not end")
    }
}

fn write_row(writer: &mut csv::Writer<Vec<u8>>, cells: &[Cell]) -> csv::Result<()> {
    let mut digits = zmij::Buffer::new();
    for cell in cells {
        match cell {
            // A spreadsheet would run these as formulas.
            Cell::Text(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => {
                writer.write_field(format!("'{text}"))
            }
            Cell::Text(text) => writer.write_field(&**text),
            Cell::Word(word) => writer.write_field(word),
            Cell::Number(number) if number.is_nan() => writer.write_field("nan"),
            Cell::Number(number) => writer.write_field(digits.format(*number).trim_end_matches(".0")),
            Cell::Percent(number) => writer.write_field([digits.format(*number), "%"].concat()),
        }?;
    }
    writer.write_record(None::<&[u8]>)
}
