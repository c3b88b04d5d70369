//! The topology files of a process: one for each outermost operation, and one for each model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::folders::root_of;
use super::names::is_quantised;
use crate::Result;
use crate::read::folders::{entries, keep_within, subfolders};
use crate::read::text;

/// How many stand-alone operations may have taken ids before a model's. Each weight may have had one.
const MAX_DRIFT: u64 = 1 << 16;
/// ATB's `ElewiseType`s that quantise.
const QUANTISING_TYPES: [u64; 3] = [6, 17, 19];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Node {
    op_name: String,
    param: serde_json::Value,
    pub in_tensors: Vec<String>,
    pub out_tensors: Vec<String>,
    pub nodes: Vec<Node>,
}

impl Node {
    pub fn is_quantised(&self) -> bool {
        let quantises = self.param["elewiseType"].as_u64().is_some_and(|kind| QUANTISING_TYPES.contains(&kind));
        let dequantises = self.param["outDataType"].as_i64().is_some_and(|dtype| dtype >= 0);
        quantises
            || (dequantises && self.op_name.starts_with("LinearOperation"))
            || is_quantised(&self.op_name)
            || self.nodes.iter().any(Self::is_quantised)
    }
}

#[derive(Default)]
pub struct Files {
    /// The type and the file of each outermost operation, by id.
    layers: BTreeMap<u64, (String, PathBuf)>,
    pub models: Vec<Node>,
}

/// A model's node, and how many of its type come before it there.
pub type Placed<'a> = (&'a Node, i64);

impl Files {
    pub fn beside(token: &Path, pid: u32) -> Result<Self> {
        let mut files = Self::default();
        for path in topology_files(token, pid, "layer")? {
            let name = path.file_stem().and_then(|stem| split_name(stem.to_str()?));
            files.layers.extend(name.map(|(class, id)| (id, (class.into(), path.clone()))));
        }
        files.models = topology_files(token, pid, "model")?.iter().map(|path| read(path)).collect::<Result<_>>()?;
        files.models.sort_by_key(|model| model.nodes.first().and_then(|node| Some(split_name(&node.op_name)?.1)));
        Ok(files)
    }

    pub fn layer(&self, id: u64) -> Result<Option<Node>> {
        self.layers.get(&id).map(|(_, path)| read(path)).transpose()
    }

    /// The models' nodes by the ids that ATB gave them. A model file counts only the nodes of models, so its numbers
    /// are too low by however many stand-alone operations ran first. `recorded` has the types of some ids.
    pub fn place<'a>(&'a self, mut recorded: BTreeMap<u64, &'a str>) -> BTreeMap<u64, Placed<'a>> {
        recorded.extend(self.layers.iter().map(|(&id, (class, _))| (id, class.as_str())));
        let (mut placed, mut next) = (BTreeMap::new(), 0);
        for model in &self.models {
            let class_of = |node: &'a Node| split_name(&node.op_name).map_or(&*node.op_name, |(class, _)| class);
            let classes: Vec<_> = model.nodes.iter().map(class_of).collect();
            let fits = |&first: &u64| {
                let mut known = recorded.range(first..first + classes.len() as u64).peekable();
                known.peek().is_some() && known.all(|(id, class)| classes[(id - first) as usize] == *class)
            };
            let first = (next..next + MAX_DRIFT).find(fits).unwrap_or(next);
            let mut counts = BTreeMap::new();
            for ((id, node), class) in (first..).zip(&model.nodes).zip(&classes) {
                let position = *counts.entry(class).and_modify(|count| *count += 1).or_insert(0);
                placed.extend((recorded.get(&id) == Some(class)).then_some((id, (node, position))));
            }
            next = first + classes.len() as u64;
        }
        placed
    }
}

/// From `Decoder_layer_40`.
fn split_name(name: &str) -> Option<(&str, u64)> {
    let (class, id) = name.rsplit_once('_')?;
    Some((class, id.parse().ok()?))
}

fn read(path: &Path) -> Result<Node> {
    text::json(path, path, "ATB's topology")
}

/// msit keeps them in `<kind>/<pid>`, and msprobe in `info/<kind>/<device>_<pid>`.
pub fn topology_files(token: &Path, pid: u32, kind: &str) -> Result<Vec<PathBuf>> {
    let Some(root) = root_of(token) else { return Ok(Vec::new()) };
    let mut files = Vec::new();
    for parent in [root.join(kind), root.join("info").join(kind)].iter().filter(|parent| parent.is_dir()) {
        let is_own = |name: &str| (name.rsplit('_').next()?.parse() == Ok(pid)).then_some(());
        for (_, folder) in subfolders(parent, is_own)? {
            files.extend(entries(&folder)?.iter().map(|entry| entry.path()));
        }
    }
    files.retain(|path| path.extension().is_some_and(|extension| extension == "json") && path.is_file());
    files.iter().try_for_each(|path| keep_within(&root, path))?;
    files.sort();
    Ok(files)
}
