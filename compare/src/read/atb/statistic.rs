//! msprobe's table of a token's tensors. It stands in for each tensor that has no file.

use std::collections::BTreeMap;
use std::path::Path;

use super::bin::{Description, Record, parse_dims};
use super::files::Operations;
use super::folders::MAX_NESTING;
use super::names::{Ids, Slot};
use crate::model::{Datum, Trace};
use crate::read::limits::MAX_NAME_BYTES;
use crate::read::text;
use crate::{Error, Result};

pub const FILE: &str = "statistic.csv";
pub const HEADER: &str = "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,Max,Min,Mean,Norm,Tensor Path";
const COLUMNS: usize = 15;

struct Row<'a> {
    ids: Ids,
    classes: Vec<&'a str>,
    slot: Slot,
    record: Record,
    has_file: bool,
}

/// Returns whether there is a table.
pub fn add(token: &Path, operations: &mut Operations, trace: &mut Trace) -> Result<bool> {
    let path = token.join(FILE);
    if !path.is_file() {
        return Ok(false);
    }
    let text = text::contents(token, &path)?;
    let mut lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    if lines.next().is_none_or(|(header, _)| header.trim() != HEADER) {
        return Err(Error::malformed(&path, format!("its first line is not msprobe's, in UTF-8: {HEADER}")));
    }
    let (mut runs, mut corrupt, mut lost) = (BTreeMap::new(), None, None);
    for (line, number) in lines {
        let Some(row) = Row::parse(line) else {
            corrupt.get_or_insert(number);
            continue;
        };
        let mut place = String::new();
        for (depth, (id, class)) in row.ids.iter().zip(&row.classes).enumerate() {
            place += &format!("{}{id}_{class}", if depth > 0 { "/" } else { "" });
            operations.entry(row.ids[..=depth].into()).or_default().path.clone_from(&place);
        }
        let run = *runs.entry((row.ids.clone(), row.slot)).and_modify(|run| *run += 1).or_insert(0);
        let records = operations.entry(row.ids).or_default().tensors.entry(row.slot).or_default();
        match records.get_mut(run) {
            Some(known) if matches!((&known.datum, &row.record.datum), (Datum::Unreadable(_), Datum::Tensor(_))) => {
                known.datum = row.record.datum;
            }
            Some(_) => {}
            None => {
                lost = lost.or(row.has_file.then(|| format!("{place}/{}/{}.bin", row.slot.folder(), row.slot.stem())));
                records.push(row.record);
            }
        }
    }
    if let Some(number) = corrupt {
        trace.add_damage(Error::malformed(&path, format!("line {number} is cut short or corrupt")));
    }
    if let Some(file) = lost.filter(|_| !trace.damaged) {
        trace.add_damage(Error::malformed(&path, format!("it lists files that are missing, such as {file}")));
    }
    Ok(true)
}

impl<'a> Row<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let cells: [&str; COLUMNS] = line.splitn(COLUMNS, ',').collect::<Vec<_>>().try_into().ok()?;
        let [_, _, names, _, ids, direction, index, dtype, format, shape, max, min, mean, norm, file] = cells;
        let ids: Ids = ids.split('_').map(|id| id.parse().ok()).collect::<Option<_>>()?;
        let classes: Vec<_> = names.split('/').collect();
        let is_output = ["input", "output"].iter().position(|known| *known == direction)? == 1;
        let description = Description::named(dtype, format, parse_dims(shape, 'x')?);
        let record = Record { datum: description.with_statistics([max, min, mean, norm]), description, alias: None };
        let slot = Slot::usual(is_output, index.split('_').next()?.parse().ok()?);
        let is_sound = classes.len() == ids.len() && ids.len() <= MAX_NESTING && names.len() <= MAX_NAME_BYTES;
        is_sound.then_some(Self { ids, classes, slot, record, has_file: file.trim() != "N/A" })
    }
}
