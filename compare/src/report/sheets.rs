//! The files with every row: one for each rank, holding all its steps. msit's and msprobe's hold all ranks.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tensortap_format::layout::RankFolder;

use super::atb::{Form, Report, Rows};
use super::columns::{Mode, Table};
use super::csv::{Csv, push_row};
use super::html::compare::Page;
use super::xlsx::{MAX_SHEET_ROWS, Xlsx};
use crate::metrics::Columns;
use crate::read::{Dump, Unit};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub enum Format {
    Csv,
    Xlsx { rows_per_sheet: u32 },
    Atb(Report),
}

pub struct Sheets {
    folder: PathBuf,
    /// `None` writes no files.
    format: Option<Format>,
    logs_tensors: bool,
    stamp: String,
    /// The rows of the files that hold all ranks.
    shared: Mutex<BTreeMap<Form, BTreeMap<RankFolder, Rows>>>,
    pub page: Option<Page>,
}

/// One rank's file, which its first table opens, since that decides the columns.
pub struct Sheet<'a> {
    sheets: &'a Sheets,
    rank: RankFolder,
    open: Option<(PathBuf, Sink)>,
}

enum Sink {
    Csv(Csv),
    Xlsx(Box<Xlsx>, Mode, File),
}

impl Sheets {
    pub fn new(folder: &Path, format: Option<Format>, logs_tensors: bool) -> Result<Self> {
        if format.is_some() {
            fs::create_dir_all(folder).map_err(Error::at(folder))?;
        }
        let (mut now, mut shared) = (jiff::Zoned::now(), BTreeMap::new());
        if let Some(Format::Atb(report @ Report::Msit { .. })) = format {
            now = now.with_time_zone(jiff::tz::TimeZone::UTC);
            shared.extend(report.fixed_form().map(|form| (form, BTreeMap::new())));
        }
        let stamp = now.strftime("%Y%m%d%H%M%S").to_string();
        Ok(Self { folder: folder.into(), format, logs_tensors, stamp, shared: shared.into(), page: None })
    }

    /// Has `report.html` gathered too, unless no files are written.
    pub fn add_page(&mut self, dumps: [&Dump; 2]) {
        self.page = self.format.map(|_| Page::new(&self.folder, dumps.map(|dump| &*dump.path)));
    }

    pub fn columns(&self) -> Columns {
        match self.format {
            Some(Format::Atb(Report::Msit { of_statistics: false, .. })) => Columns::WithMsit,
            _ => Columns::Usual,
        }
    }

    /// Writes the files that hold all ranks, once every rank is done.
    pub fn finish(&self) -> Result<Vec<String>> {
        let write = |(form, ranks): (Form, BTreeMap<RankFolder, Rows>)| {
            let (path, mut file) = self.create(form.stem, if form.is_workbook { "xlsx" } else { "csv" })?;
            let mut rows = ranks.into_values().flatten();
            let written = if form.is_workbook {
                let fill = |mut xlsx: Xlsx| {
                    rows.try_for_each(|(cells, grade)| xlsx.add_row(&cells, grade)).and_then(|()| xlsx.save(file))
                };
                Xlsx::new(&self.folder, form.headers, MAX_SHEET_ROWS).and_then(fill).map_err(io::Error::other)
            } else {
                let (mut text, dialect) =
                    (format!("{}\n", form.headers.join(",")).into_bytes(), csv_core::Writer::new());
                rows.for_each(|(cells, _)| push_row(&cells, &dialect, &mut text));
                file.write_all(&text)
            };
            written.map_err(Error::at(&path))?;
            Ok(path.display().to_string())
        };
        std::mem::take(&mut *self.shared.lock().expect("no holder panics")).into_iter().map(write).collect()
    }

    pub fn of_rank(&self, rank: RankFolder) -> Sheet<'_> {
        Sheet { sheets: self, rank, open: None }
    }

    fn open(&self, rank: RankFolder, format: Format, mode: Mode) -> Result<(PathBuf, Sink)> {
        let extension = if matches!(format, Format::Xlsx { .. }) { "xlsx" } else { "csv" };
        let (path, file) = self.create(&format!("compare_result_{rank}"), extension)?;
        let sink = match format {
            Format::Xlsx { rows_per_sheet } => {
                Xlsx::new(&self.folder, mode.headers().into_iter().map(String::from).collect(), rows_per_sheet)
                    .map(|xlsx| Sink::Xlsx(Box::new(xlsx), mode, file))
                    .map_err(io::Error::other)
            }
            _ => Csv::new(file, mode).map(Sink::Csv),
        };
        let sink = sink.map_err(Error::at(&path))?;
        Ok((path, sink))
    }

    /// Never overwrites: two comparisons may begin in the same second.
    fn create(&self, stem: &str, extension: &str) -> Result<(PathBuf, File)> {
        for attempt in 1.. {
            let suffix = if attempt == 1 { String::new() } else { format!("-{attempt}") };
            let path = self.folder.join(format!("{stem}_{}{suffix}.{extension}", self.stamp));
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
    pub fn add<'a>(&mut self, unit: &Unit, units: [Option<&Unit>; 2], table: impl Fn() -> Table<'a>) -> Result<()> {
        if self.sheets.logs_tensors {
            // A closed stderr is no reason to stop.
            _ = table().log(&unit.to_string(), &mut BufWriter::new(io::stderr().lock()));
        }
        let Some(format) = self.sheets.format else { return Ok(()) };
        let (table, page) = (table(), self.sheets.page.as_ref());
        let gather = || page.map(|page| page.add(unit, table.measured, table.judgement));
        rayon::join(|| self.write(format, &table, units.map(|own| own.unwrap_or(unit))), gather).0
    }

    fn write(&mut self, format: Format, table: &Table, units: [&Unit; 2]) -> Result<()> {
        if let Format::Atb(report) = format {
            let (form, rows) = report.of(table, units);
            let mut shared = self.sheets.shared.lock().expect("no holder panics");
            shared.entry(form).or_default().entry(self.rank).or_default().extend(rows);
            return Ok(());
        }
        let (path, sink) = match &mut self.open {
            Some(open) => open,
            closed => closed.insert(self.sheets.open(self.rank, format, table.mode())?),
        };
        let written = match sink {
            Sink::Csv(csv) => csv.add(table),
            Sink::Xlsx(xlsx, mode, _) => xlsx.add(table, *mode).map_err(io::Error::other),
        };
        written.map_err(Error::at(path))
    }

    pub fn finish(self) -> Result<Option<String>> {
        let Some((path, sink)) = self.open else { return Ok(None) };
        if let Sink::Xlsx(xlsx, _, file) = sink {
            xlsx.save(file).map_err(io::Error::other).map_err(Error::at(&path))?;
        }
        Ok(Some(path.display().to_string()))
    }
}
