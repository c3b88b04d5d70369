//! The advisor's page.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::Result;
use crate::advisor::{Advice, Profile};
use crate::read::Dump;
use crate::read::collector::Root;

pub fn save(folder: &Path, input: &Path, advice: &Advice) -> Result<PathBuf> {
    let (stage, dump) = match Root::open(input)? {
        None => (None, Some(Dump::open(input)?)),
        Some(root) => {
            let found_in = advice.findings.first().and_then(|finding| finding.spot.stage);
            root.stages.into_iter().find(|(stage, _)| found_in.is_none_or(|name| name == stage.name())).unzip()
        }
    };
    let data = json!({
        "command": "advisor",
        "dump": input.to_string_lossy(),
        "advice": advice,
        "stage": stage.map(|stage| stage.name()),
        "profile": dump.and_then(|dump| Profile::of(&dump, advice)),
    });
    super::save(folder, &data)
}
