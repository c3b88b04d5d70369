//! `compare` on two roots of the verl collector.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::Flags;
use crate::cli::{Status, write_json};
use crate::collector::{RootAnswer, RootComparison};
use crate::pipeline::Comparison;
use crate::read::Dump;
use crate::read::collector::Root;
use crate::read::stage::Stage;
use crate::report::html::compare::{Page, Stages};
use crate::report::{Sheets, html, key_data, terminal};
use crate::share::Selection;
use crate::{Error, Result};

/// `None` unless the two dumps are roots.
pub fn open(flags: &Flags) -> Result<Option<[Root; 2]>> {
    let Ok([target, golden]) = super::paths(flags) else { return Ok(None) };
    match (Root::open(target)?, Root::open(golden)?) {
        (Some(target), Some(golden)) => Ok(Some([target, golden])),
        (None, None) => Ok(None),
        (Some(_), None) => Err(not_a_root(golden)),
        (None, Some(_)) => Err(not_a_root(target)),
    }
}

fn not_a_root(path: &Path) -> Error {
    let problem =
        "the other dump is a collector's root, and this is not. Give two roots, or one stage's folder of each";
    path.metadata().map_or_else(Error::at(path), |_| Error::malformed(path, problem))
}

pub fn run(flags: &Flags, [target, golden]: &[Root; 2], selection: &Selection, out: &mut dyn Write) -> Result<Status> {
    if flags.save_share.is_some() {
        return Err(Error::Usage("--save-share does not take a collector's root. Give one stage's folder".into()));
    }
    if flags.inert.mode == "atb" {
        return Err(super::not_atb(super::paths(flags)?[0]));
    }
    let noise = flags.noise.as_deref().map(|path| Root::open(path)?.ok_or_else(|| not_a_root(path))).transpose()?;
    let (mappings, format) = (super::mappings(flags)?, super::usual_format(flags));
    let pages = RefCell::new(BTreeMap::new());
    let compare_layers = &|dumps: [&Dump; 2], noise: Option<&Dump>, selection: &Selection, stage: Option<Stage>| {
        let folder = flags.output.join(stage.map_or("", Stage::name));
        let format = stage.filter(|_| !flags.no_rows).map(|_| format);
        let mut sheets = Sheets::new(&folder, format, flags.logs_tensors && stage.is_some())?;
        sheets.add_page(dumps);
        let comparison =
            Comparison { dumps, noise, mappings: &mappings, selection, replays_earlier_steps: false, sheets: &sheets };
        let answer = comparison.run()?.answer();
        pages.borrow_mut().extend(stage.zip(sheets.page));
        Ok(answer)
    };
    let mut found =
        RootComparison { roots: [target, golden], noise: noise.as_ref(), selection, compare_layers }.run()?;
    if !flags.no_rows {
        found.answer.reports.extend(key_data::write(&flags.output.join("data"), &found.key_data.rows)?);
    }
    let page = (!flags.no_rows).then(|| save_page(flags, &found, pages.take())).transpose()?;
    let status = super::status_of(&found.answer);
    if flags.json {
        write_json(out, &html::with_page(&to_json(&found)?, page.as_deref()))?;
    } else {
        write_text(out, found)?;
        html::write_path(out, page.as_deref())?;
    }
    Ok(status)
}

/// One page, with the rows of the culprit's stage, or else of the first.
fn save_page(flags: &Flags, found: &RootAnswer, mut pages: BTreeMap<Stage, Page>) -> Result<PathBuf> {
    let of_culprit = found.place.stage;
    let (shown, rows) = of_culprit.and_then(|stage| pages.remove_entry(&stage)).or_else(|| pages.pop_first()).unzip();
    let [shown, of_culprit] = [shown, of_culprit].map(|stage| stage.map(Stage::name));
    let stages = Stages { shown, of_culprit, is_in_key_data: found.place.is_key_data };
    Page::new(&flags.output, super::paths(flags)?.map(PathBuf::as_path)).with_stage(stages, rows).save(&found.answer)
}

fn to_json(found: &RootAnswer) -> Result<serde_json::Value> {
    let mut json = serde_json::to_value(&found.answer).map_err(io::Error::from)?;
    if let Some(culprit) = json["culprit"].as_object_mut() {
        culprit.insert("stage".into(), serde_json::json!(found.place.stage));
    }
    json["stages"] = serde_json::json!(found.verdicts);
    json["first_difference"] = serde_json::json!(found.key_data.first_difference());
    Ok(json)
}

fn write_text(out: &mut dyn Write, mut found: RootAnswer) -> Result<()> {
    if let Some(culprit) = &mut found.answer.culprit {
        let place = if found.place.is_key_data { &culprit.name } else { &culprit.module };
        let parts = found.place.stage.map(Stage::name).into_iter().chain([&**place]).filter(|part| !part.is_empty());
        culprit.module = parts.collect::<Vec<_>>().join(", ");
    }
    terminal::write_answer(out, &found.answer)?;
    let first = found.key_data.first_difference().map(|first| first.description);
    Ok(terminal::write_list(out, "The first key data with other bits", first.as_slice())?)
}
