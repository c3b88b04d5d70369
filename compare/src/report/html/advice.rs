//! The advisor's page.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::Result;
use crate::advisor::{Advice, Profile};
use crate::read::Dump;

pub fn save(folder: &Path, dump: &Dump, advice: &Advice) -> Result<PathBuf> {
    let (profile, dump) = (Profile::of(dump, advice), dump.path.to_string_lossy());
    super::save(folder, &json!({ "command": "advisor", "dump": dump, "advice": advice, "profile": profile }))
}
