//! The other end of Python's `SingleComparator`.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Status, write_json};
use crate::collector::rows::Rows;
use crate::read::Contents;
use crate::report::key_data;
use crate::share::Selection;
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct Flags {
    target: PathBuf,
    golden: PathBuf,
    #[arg(long)]
    output: PathBuf,
    #[arg(long)]
    json: bool,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    let rows = Rows::of([&open(&flags.target)?, &open(&flags.golden)?], &Selection::default())?;
    let reports = key_data::write(&flags.output, &rows.rows)?;
    let first = rows.first_difference();
    let (status, summary) = match &first {
        Some(first) => (Status::Found, format!("the first difference is at {}", first.description)),
        None if rows.missing.is_empty() => (Status::NothingFound, format!("all {} tensors are equal", rows.rows.len())),
        None => (Status::Undetermined, "no difference was found, but data is missing".into()),
    };
    let Rows { missing, notes, .. } = rows;
    let answer = json!({ "summary": summary, "first_difference": first, "missing": missing, "notes": notes, "reports": reports });
    write_json(out, &answer)?;
    Ok(status)
}

fn open(root: &Path) -> Result<Contents> {
    let data = root.join("data");
    let contents = Contents::of_key_data(if data.is_dir() { &data } else { root })?;
    if contents.pieces.is_empty() {
        return Err(Error::malformed(root, "it holds no key data. Give the dump_path of a SingleSave or a collector"));
    }
    Ok(contents)
}
