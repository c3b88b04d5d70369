//! msprobe's three mapping files. In each, the target's name is on the left and the golden run's on the right.

use std::path::Path;

use foldhash::HashMap;
use indexmap::IndexMap;
use serde::de::DeserializeOwned;

use super::atb::TypeMapping;
use super::layout::Overrides;
use crate::read::text;
use crate::{Error, Result};

type Names = IndexMap<String, String>;

pub struct Entry {
    pub target: String,
    pub golden: String,
    /// Its place in [`Mappings::labels`].
    pub id: usize,
}

#[derive(Default)]
pub struct Mappings {
    /// From row name to row name.
    pub(super) rows: Vec<Entry>,
    /// From `<path>.<Class>`, or any part of it, to the same. In file order.
    pub(super) cells: Vec<Entry>,
    /// For each class, the names of its children, longest first.
    pub(super) children: HashMap<String, Vec<Entry>>,
    /// From ATB's types to PyTorch's.
    pub types: TypeMapping,
    pub layouts: Overrides,
    /// How a message names each entry.
    pub labels: Vec<String>,
}

impl Mappings {
    pub fn read(data: Option<&Path>, cell: Option<&Path>, layer: Option<&Path>) -> Result<Self> {
        let mut mappings = Self::default();
        mappings.rows = mappings.entries("data mapping", read(data, "`target row: golden row`")?);
        mappings.cells = mappings.entries("cell mapping", read(cell, "`path.Class: path.Class`")?);
        let classes = read::<Option<Names>>(layer, "`Class:`, with `target child: golden child` indented below it")?;
        for (class, names) in classes {
            let mut entries = mappings.entries(&format!("layer mapping of {class}"), names.unwrap_or_default());
            entries.sort_by_key(|entry| std::cmp::Reverse(entry.target.len()));
            mappings.children.insert(class, entries);
        }
        Ok(mappings)
    }

    pub fn read_layouts(&mut self, path: &Path) -> Result<()> {
        let layouts = parse(path, "`target:`, `golden:`, `fused:` or `head_size:`")?;
        self.layouts = layouts.ok_or_else(|| Error::malformed(path, "the mapping has no entries"))?;
        self.layouts.is_given = true;
        Ok(())
    }

    fn entries(&mut self, file: &str, names: Names) -> Vec<Entry> {
        let entry = |(target, golden)| {
            self.labels.push(format!("`{target}: {golden}` in the {file}"));
            Entry { target, golden, id: self.labels.len() - 1 }
        };
        names.into_iter().map(entry).collect()
    }
}

fn read<T: DeserializeOwned>(path: Option<&Path>, form: &str) -> Result<IndexMap<String, T>> {
    let Some(path) = path else { return Ok(IndexMap::new()) };
    let entries: Option<IndexMap<_, _>> = parse(path, form)?;
    entries.filter(|entries| !entries.is_empty()).ok_or_else(|| Error::malformed(path, "the mapping has no entries"))
}

fn parse<T: DeserializeOwned>(path: &Path, form: &str) -> Result<Option<T>> {
    text::yaml(path, &format!("expected YAML with lines of {form}"))
}
