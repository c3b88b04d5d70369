//! The advisor's page.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::Result;
use crate::advisor::{Advice, Profile};

pub fn save(folder: &Path, input: &Path, advice: &Advice) -> Result<PathBuf> {
    let data = json!({
        "command": "advisor",
        "dump": input.to_string_lossy(),
        "advice": advice,
        "stage": advice.shown.as_ref().and_then(|(stage, _)| *stage),
        "profile": advice.shown.as_ref().and_then(|(_, dump)| Profile::of(dump, advice)),
    });
    super::save(folder, &data)
}
