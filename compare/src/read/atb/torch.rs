//! msit's dump of a PyTorch model: `model_tree.json` beside `<token>/<module>/output.pth`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use tensortap_format::entry::{Outcome, Role};

use super::names::is_embedding;
use super::tree::SharedNumbers;
use crate::model::{Call, CallIx, Trace, Value};
use crate::read::failures::Failures;
use crate::read::folders::{entries, subfolders};
use crate::read::{Detail, files, text};
use crate::{Error, Result};

const TREE_FILE: &str = "model_tree.json";
const ROOT: &str = "root";

#[derive(Deserialize)]
struct Module {
    name: String,
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    children: Vec<Module>,
}

fn module_folders(token: &Path) -> Result<Vec<(String, PathBuf)>> {
    subfolders(token, |name| (name.split('.').next() == Some(ROOT)).then(|| name.to_string()))
}

pub fn is_token_folder(path: &Path) -> bool {
    let holds_tensors = |(_, folder): &(String, PathBuf)| tensor_files(folder).is_ok_and(|files| !files.is_empty());
    module_folders(path).is_ok_and(|folders| folders.iter().any(holds_tensors))
}

pub fn read(token: &Path, detail: Detail) -> Result<Trace> {
    let process = token.join("..");
    if !process.join(TREE_FILE).exists() {
        return Err(Error::malformed(token, format!("{TREE_FILE} must lie beside this folder")));
    }
    let root: Module = text::json(&process, &process.join(TREE_FILE), "msit's tree of modules")?;
    let (folders, (trace, shared, failures)) = (module_folders(token)?, Default::default());
    let mut reader = Reader { token, trace, folders, shared, failures, detail };
    reader.visit(&root, None)?;
    let Reader { mut trace, folders, failures, .. } = reader;
    failures.report(&mut trace);
    if let Some((name, _)) = folders.first() {
        trace.unseen.push(format!("{} folders that {TREE_FILE} does not list, such as {name}", folders.len()));
    }
    (trace.header.level, trace.header.task) = ("L0".into(), "tensor".into());
    trace.header.writer_version = "msit".into();
    Ok(trace)
}

/// From `output.pth`, `input_0.pth` and `output_1_0.pth`, each with its role and the positions that nest it.
fn tensor_files(folder: &Path) -> Result<Vec<(Role, Vec<u32>, PathBuf)>> {
    let parse = |path: PathBuf| {
        let mut parts = path.file_name()?.to_str()?.strip_suffix(".pth")?.split('_');
        let direction = parts.next()?;
        let (_, role) =
            [("input", Role::Input), ("output", Role::Output)].into_iter().find(|own| own.0 == direction)?;
        let positions = parts.map(|position| position.parse().ok()).collect::<Option<_>>()?;
        path.is_file().then_some((role, positions, path))
    };
    let mut files: Vec<_> = entries(folder)?.iter().filter_map(|entry| parse(entry.path())).collect();
    files.sort();
    Ok(files)
}

struct Reader<'a> {
    token: &'a Path,
    trace: Trace,
    /// Sorted by name, and not yet read.
    folders: Vec<(String, PathBuf)>,
    shared: SharedNumbers,
    failures: Failures,
    detail: Detail,
}

impl Reader<'_> {
    fn visit(&mut self, module: &Module, parent: Option<CallIx>) -> Result<()> {
        let own = self.folders.binary_search_by(|(name, _)| name.cmp(&module.name)).ok();
        let folder = own.map(|position| self.folders.remove(position).1);
        let prefix = format!("{}.", module.name);
        let next = self.folders.get(self.folders.partition_point(|(name, _)| *name < prefix));
        if folder.is_none() && !next.is_some_and(|(name, _)| name.starts_with(&prefix)) {
            return Ok(());
        }
        // A list of layers is never called, so a dump of ours does not have it either.
        let is_container = folder.is_none() && matches!(&*module.class, "ModuleList" | "ModuleDict");
        let call = parent.filter(|_| is_container).unwrap_or_else(|| {
            self.trace.add_call(Call {
                name: module.name.strip_prefix(ROOT).unwrap_or(&module.name).trim_start_matches('.').into(),
                class: module.class.as_str().into(),
                parent,
                selected: folder.is_some(),
                outcome: Some(Outcome::Returned),
                ..Call::default()
            })
        });
        let is_wanted = self.detail == Detail::Everything || is_embedding(&module.class);
        let files = folder.filter(|_| is_wanted).map(|folder| tensor_files(&folder)).transpose()?.unwrap_or_default();
        let (inputs, outputs) = files.split_at(files.partition_point(|(role, ..)| *role == Role::Input));
        self.add_tensors(call, inputs);
        let mut children: Vec<_> = module.children.iter().collect();
        // msit lists modules in the order in which they ran, except that a list of layers comes first of all.
        children.sort_by_key(|child| !is_embedding(&child.class));
        children.into_iter().try_for_each(|child| self.visit(child, Some(call)))?;
        self.add_tensors(call, outputs);
        Ok(())
    }

    fn add_tensors(&mut self, call: CallIx, found: &[(Role, Vec<u32>, PathBuf)]) {
        for (role, positions, path) in found {
            let slot = positions.iter().map(u32::to_string).reduce(|outer, inner| format!("{outer}.{inner}"));
            match files::only_value(self.token, path) {
                Ok(datum) => {
                    let (slot, datum) = (slot.unwrap_or("0".into()).into(), self.shared.share(datum));
                    self.trace.add_value(Value { call, role: *role, slot, datum });
                }
                Err(error) => self.failures.add(error),
            }
        }
    }
}
