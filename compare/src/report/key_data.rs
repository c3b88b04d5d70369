//! The workbooks of msprobe's `SingleComparator`: one for each tag, with its columns.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use rust_xlsxwriter::{Workbook, XlsxError};

use super::cells::{ABSENT, Cell};
use super::columns::Grade;
use super::xlsx::{Look, MAX_SHEET_ROWS, write as write_cell};
use crate::collector::rows::Row;
use crate::{Error, Result};

const HEADERS: [&str; 12] = [
    "step",
    "rank",
    "micro_step",
    "id",
    "shape1",
    "shape2",
    "相同元素百分比(%)",
    "首个不匹配元素索引",
    "最大绝对误差",
    "最大相对误差",
    "误差在千分之一内元素占比(%)",
    "误差在百分之一内元素占比(%)",
];
const MAX_NAME_BYTES: usize = 200;

pub fn write(folder: &Path, rows: &[Row]) -> Result<Vec<String>> {
    let mut tags = BTreeMap::<&str, Vec<&Row>>::new();
    rows.iter().for_each(|row| tags.entry(&row.key.tag).or_default().push(row));
    let mut taken = HashSet::new();
    let files: Vec<_> = tags.into_iter().map(|(tag, rows)| (folder.join(file_name(tag, &mut taken)), rows)).collect();
    let save = |(path, mut rows): (PathBuf, Vec<&Row>)| {
        rows.sort_by_key(|row| (row.step, row.folder, row.key.micro_step, row.key.id.parse::<u64>().ok()));
        let file = super::file::create(&path)?;
        let saved = workbook(&rows).and_then(|mut book| book.save_to_writer(file)).map_err(io::Error::other);
        saved.map_err(Error::at(&path))?;
        Ok(path.display().to_string())
    };
    files.into_par_iter().map(save).collect()
}

/// A tag is the user's text, and must not lead out of the folder.
fn file_name(tag: &str, taken: &mut HashSet<String>) -> String {
    let stem = tag[..tag.floor_char_boundary(MAX_NAME_BYTES)].replace(|c: char| c == '/' || c.is_control(), "_");
    let mut names =
        (1..).map(|attempt| if attempt == 1 { format!("{stem}.xlsx") } else { format!("{stem}-{attempt}.xlsx") });
    names.find(|name| taken.insert(name.clone())).expect("the attempts do not end")
}

fn workbook(rows: &[&Row]) -> std::result::Result<Workbook, XlsxError> {
    let mut workbook = Workbook::new();
    let [equal, unequal] = [Grade::Pass, Grade::Warning].map(Look::of);
    for rows in rows.chunks(MAX_SHEET_ROWS as usize) {
        let sheet = workbook.add_worksheet();
        sheet.set_freeze_panes(1, 0)?.set_column_range_width(4, 11, 26)?.write_row(0, 0, HEADERS)?;
        for (row, at) in rows.iter().zip(1..) {
            let look = if row.differs() || row.agreement.is_none() { &unequal } else { &equal };
            for (cell, column) in cells(row).iter().zip(0..) {
                cell.as_ref().map_or(Ok(()), |cell| write_cell(sheet, at, column, cell, look))?;
            }
        }
    }
    Ok(workbook)
}

fn cells(row: &Row) -> Vec<Option<Cell<'_>>> {
    let count = |number: u64| Cell::Number(number as f64);
    let id = row.key.id.parse().map_or(Cell::Text((*row.key.id).into()), |index: u32| count(index.into()));
    let shapes = row
        .shapes
        .iter()
        .map(|shape| shape.as_ref().map_or(ABSENT, |shape| Cell::Text(format!("{:?}", &shape[..]).into())));
    let place = [count(row.step.0), count(row.folder.rank.0.into()), count(row.key.micro_step), id];
    let measures = row.agreement.as_ref().map_or([const { Some(ABSENT) }; 6], |agreement| {
        let share = |part: u64| {
            Some(Cell::Number(if part == agreement.count {
                100.0
            } else {
                100.0 * part as f64 / agreement.count as f64
            }))
        };
        [
            share(agreement.equal),
            agreement.first_mismatch.as_ref().map(|mismatch| count(mismatch.flat_index)),
            Some(Cell::Number(agreement.max_absolute)),
            Some(Cell::Number(agreement.max_relative)),
            share(agreement.within_thousandth),
            share(agreement.within_hundredth),
        ]
    });
    place.into_iter().chain(shapes).map(Some).chain(measures).collect()
}
