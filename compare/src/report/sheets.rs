//! The files with every row: one for each rank, holding all its steps.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tensortap_format::layout::RankFolder;

use super::columns::{Mode, Table};
use super::csv::Csv;
use super::xlsx::Xlsx;
use crate::read::Unit;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub enum Format {
    Csv,
    Xlsx { rows_per_sheet: u32 },
}

pub struct Sheets {
    folder: PathBuf,
    /// `None` writes no files.
    format: Option<Format>,
    logs_tensors: bool,
    stamp: String,
}

/// One rank's file, which its first table opens, since that decides the columns.
pub struct Sheet<'a> {
    sheets: &'a Sheets,
    rank: RankFolder,
    open: Option<(PathBuf, Sink)>,
}

enum Sink {
    Csv(Csv),
    Xlsx(Box<Xlsx>, File),
}

impl Sheets {
    pub fn new(folder: &Path, format: Option<Format>, logs_tensors: bool) -> Result<Self> {
        if format.is_some() {
            fs::create_dir_all(folder).map_err(Error::at(folder))?;
        }
        let stamp = jiff::Zoned::now().strftime("%Y%m%d%H%M%S").to_string();
        Ok(Self { folder: folder.into(), format, logs_tensors, stamp })
    }

    pub fn of_rank(&self, rank: RankFolder) -> Sheet<'_> {
        Sheet { sheets: self, rank, open: None }
    }

    fn open(&self, rank: RankFolder, format: Format, mode: Mode) -> Result<(PathBuf, Sink)> {
        let (path, file) = self.create(rank, if matches!(format, Format::Csv) { "csv" } else { "xlsx" })?;
        let sink = match format {
            Format::Csv => Csv::new(file, mode).map(Sink::Csv),
            Format::Xlsx { rows_per_sheet } => Xlsx::new(&self.folder, mode, rows_per_sheet)
                .map(|xlsx| Sink::Xlsx(Box::new(xlsx), file))
                .map_err(io::Error::other),
        };
        let sink = sink.map_err(Error::at(&path))?;
        Ok((path, sink))
    }

    /// Never overwrites: two comparisons may begin in the same second.
    fn create(&self, rank: RankFolder, extension: &str) -> Result<(PathBuf, File)> {
        for attempt in 1.. {
            let suffix = if attempt == 1 { String::new() } else { format!("-{attempt}") };
            let path = self.folder.join(format!("compare_result_{rank}_{}{suffix}.{extension}", self.stamp));
            match OpenOptions::new().write(true).create_new(true).mode(0o640).open(&path) {
                Ok(file) => return Ok((path, file)),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(Error::File { path, cause }),
            }
        }
        unreachable!("the attempts do not end")
    }
}

impl Sheet<'_> {
    /// The table is made only if something is to be written.
    pub fn add<'a>(&mut self, unit: &Unit, table: impl Fn() -> Table<'a>) -> Result<()> {
        if self.sheets.logs_tensors {
            // A closed stderr is no reason to stop.
            _ = table().log(&unit.to_string(), &mut BufWriter::new(io::stderr().lock()));
        }
        let Some(format) = self.sheets.format else { return Ok(()) };
        let table = table();
        let (path, sink) = match &mut self.open {
            Some(open) => open,
            closed => closed.insert(self.sheets.open(self.rank, format, table.mode())?),
        };
        let written = match sink {
            Sink::Csv(csv) => csv.add(&table),
            Sink::Xlsx(xlsx, _) => xlsx.add(&table).map_err(io::Error::other),
        };
        written.map_err(Error::at(path))
    }

    pub fn finish(self) -> Result<Option<PathBuf>> {
        let Some((path, sink)) = self.open else { return Ok(None) };
        if let Sink::Xlsx(xlsx, file) = sink {
            xlsx.save(file).map_err(io::Error::other).map_err(Error::at(&path))?;
        }
        Ok(Some(path))
    }
}
