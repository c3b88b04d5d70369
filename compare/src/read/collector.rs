//! The root of a verl collector: an ordinary dump for each stage, and key data. verl's own profiler and
//! `SingleSave` each write a part of that.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tensortap_format::entry::Step;
use tensortap_format::layout::parse_step_folder;

use super::stage::Stage;
use super::{Contents, Dump, Extent, Unit, keep_within, subfolders, text};
use crate::Result;

const MANIFEST: &str = "collector.json";
pub(super) const KEY_DATA: &str = "data";

pub struct Root {
    /// The layer dumps, in the order in which their stages run within a step.
    pub stages: BTreeMap<Stage, Dump>,
    pub key_data: Contents,
    pub manifest: Manifest,
}

#[derive(Default, Deserialize)]
pub struct Manifest {
    #[serde(rename = "enable_mock_inference")]
    pub was_replayed: bool,
    /// What was asked for and could not be recorded.
    pub gaps: Vec<String>,
}

impl Root {
    /// `None` for anything else, such as an ordinary dump.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let manifest = Some(path.join(MANIFEST)).filter(|file| file.is_file());
        let manifest = manifest.map(|file| text::json(path, &file, "a collector's manifest")).transpose()?;
        if !path.is_dir() || (manifest.is_none() && !subfolders(path, parse_step_folder)?.is_empty()) {
            return Ok(None);
        }
        let mut stages = BTreeMap::new();
        for (stage, folder) in subfolders(path, Stage::of_folder)? {
            keep_within(path, &folder)?;
            stages.insert(stage, Dump::open(&folder)?);
        }
        for (step, folder) in subfolders(path, |name| name.strip_prefix("step_")?.parse().ok().map(Step))? {
            for (stage, folder) in subfolders(&folder, Stage::of_folder)? {
                keep_within(path, &folder)?;
                add_profiled_step(stages.entry(stage).or_insert_with(|| empty_dump(folder.clone())), step, &folder)?;
            }
        }
        let data = path.join(KEY_DATA);
        let key_data = if data.is_dir() { Contents::of_key_data(&data)? } else { Contents::default() };
        if !key_data.pieces.is_empty() {
            keep_within(path, &data)?;
        }
        let is_root = manifest.is_some() || !stages.is_empty() || !key_data.pieces.is_empty();
        Ok(is_root.then(|| Self { stages, key_data, manifest: manifest.unwrap_or_default() }))
    }
}

fn empty_dump(path: PathBuf) -> Dump {
    Dump { path, extent: Extent::Run, units: Vec::new(), notes: Vec::new() }
}

/// The profiler gives each step a dump of its own, whose one step is 0.
fn add_profiled_step(whole: &mut Dump, step: Step, path: &Path) -> Result<()> {
    let dump = Dump::open(path)?;
    let (first, later): (Vec<_>, Vec<_>) = dump.units.into_iter().partition(|unit| unit.step == Step(0));
    whole.units.extend(first.into_iter().map(|unit| Unit { step, ..unit }));
    whole.notes.extend(dump.notes);
    if !later.is_empty() {
        whole
            .notes
            .push(format!("only the stage's first call is read in {}; give that folder for all", path.display()));
    }
    Ok(())
}
