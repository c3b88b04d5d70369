//! Rows as a workbook. Each row goes to a temporary file at once, so memory does not grow with their number.

use std::fs::File;
use std::path::Path;

use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};

use super::cells::{Cell, non_finite};
use super::columns::{Grade, Mode, Table};

/// Excel's limit, less the header.
pub const MAX_SHEET_ROWS: u32 = 1_048_575;
/// Excel's limit for one cell.
const MAX_CHARACTERS: usize = 32_767;
/// Above this a worksheet may pass 4 GiB, which needs a kind of zip that not every program opens.
const LARGE_SHEET_ROWS: u32 = 500_000;

type Result<T> = std::result::Result<T, XlsxError>;

pub struct Xlsx {
    workbook: Workbook,
    headers: Vec<String>,
    /// By grade.
    looks: [Look; 3],
    rows_per_sheet: u32,
    /// In the last worksheet, below its header.
    rows: u32,
}

/// How the cells of a row of one grade look.
pub(super) struct Look {
    plain: Format,
    percent: Format,
}

impl Look {
    pub(super) fn of(grade: Grade) -> Self {
        let plain = match grade {
            Grade::Pass => Format::new(),
            Grade::Warning => Format::new().set_background_color(0xFFEB9C),
            Grade::Error => Format::new().set_background_color(0xFFC7CE),
        };
        Self { percent: plain.clone().set_num_format("0.00####%"), plain }
    }
}

impl Xlsx {
    /// `folder` takes the temporary files, since the system's own may be small or in memory.
    pub fn new(folder: &Path, headers: Vec<String>, rows_per_sheet: u32) -> Result<Self> {
        let looks = [Grade::Pass, Grade::Warning, Grade::Error].map(Look::of);
        let mut xlsx = Self { workbook: Workbook::new(), headers, looks, rows_per_sheet, rows: 0 };
        xlsx.workbook.set_tempdir(folder)?;
        xlsx.workbook.set_zip_compression_level(2);
        xlsx.begin_sheet()?;
        Ok(xlsx)
    }

    pub fn add(&mut self, table: &Table, mode: Mode) -> Result<()> {
        let mut cells = Vec::new();
        table.rows().into_iter().try_for_each(|row| {
            let grade = table.fill(mode, row, &mut cells);
            self.add_row(&cells, grade)
        })
    }

    pub fn add_row(&mut self, cells: &[Cell], grade: Grade) -> Result<()> {
        if self.rows == self.rows_per_sheet {
            self.end_sheet()?;
            self.begin_sheet()?;
        }
        self.rows += 1;
        let (sheet, look) = (last_sheet(&mut self.workbook), &self.looks[grade as usize]);
        cells.iter().zip(0..).try_for_each(|(cell, column)| write(sheet, self.rows, column, cell, look))
    }

    pub fn save(mut self, file: File) -> Result<()> {
        self.end_sheet()?;
        self.workbook.save_to_writer(file)
    }

    fn begin_sheet(&mut self) -> Result<()> {
        let look = Format::new().set_bold().set_background_color(0xD9E1F2);
        let sheet = self.workbook.add_worksheet_with_constant_memory()?;
        sheet.set_freeze_panes(1, 0)?;
        for (header, column) in self.headers.iter().zip(0..) {
            // The margin is for the filter's button.
            let width = if header.ends_with(" Name") { 60 } else { header.len().max(10) as u32 + 4 };
            sheet.set_column_width(column, width)?.write_string_with_format(0, column, header, &look)?;
        }
        self.rows = 0;
        Ok(())
    }

    fn end_sheet(&mut self) -> Result<()> {
        let (last_row, last_column) = (self.rows, self.headers.len() as u16 - 1);
        if last_row > LARGE_SHEET_ROWS {
            self.workbook.use_zip_large_file(true);
        }
        last_sheet(&mut self.workbook).autofilter(0, 0, last_row, last_column).map(drop)
    }
}

fn last_sheet(workbook: &mut Workbook) -> &mut Worksheet {
    workbook.worksheets_mut().last_mut().expect("a workbook begins with a sheet")
}

pub(super) fn write(sheet: &mut Worksheet, row: u32, column: u16, cell: &Cell, look: &Look) -> Result<()> {
    let text = match cell {
        Cell::Text(text) => &text[..text.floor_char_boundary(MAX_CHARACTERS)],
        Cell::Word(word) => word,
        Cell::Number(number) | Cell::Percent(number) => match non_finite(*number) {
            Some(word) => word,
            None if matches!(cell, Cell::Percent(_)) => {
                return sheet.write_number_with_format(row, column, number / 100.0, &look.percent).map(drop);
            }
            None => return sheet.write_number_with_format(row, column, *number, &look.plain).map(drop),
        },
    };
    sheet.write_string_with_format(row, column, text, &look.plain).map(drop)
}
