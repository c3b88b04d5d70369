//! The `.bin` files below a token's folder, with their links and aliases followed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rayon::prelude::*;

use super::bin::{self, Record};
use super::folders::{MAX_NESTING, operation_folders, root_of};
use super::names::{Ids, Slot, split_operation};
use crate::model::{Datum, Numbers, Text, Trace};
use crate::read::failures::Failures;
use crate::read::folders::entries;
use crate::read::{Detail, text};
use crate::{Error, Result};

#[derive(Default)]
pub struct Operation {
    /// Below the token's folder.
    pub path: String,
    /// One record for each time that the operation ran.
    pub tensors: BTreeMap<Slot, Vec<Record>>,
    pub param: Option<Text>,
}

/// Each comes after those around it, and in the order in which they ran.
pub type Operations = BTreeMap<Ids, Operation>;

/// A file that cannot be read costs only its own tensor.
pub fn read(token: &Path, detail: Detail, trace: &mut Trace) -> Result<Operations> {
    let mut walk = Walk { token, operations: Operations::new(), files: Vec::new() };
    walk.visit(&Ids::new(), "")?;
    let Walk { mut operations, mut files, .. } = walk;
    files.sort();

    let within = match root_of(token) {
        Some(root) => root,
        None => token.canonicalize().map_err(Error::at(token))?,
    };
    let sources: Vec<_> = files.iter().map(|(.., path)| source(path, &within)).collect();
    let distinct: BTreeSet<_> = sources.iter().flatten().collect();
    let loaded: HashMap<_, _> = distinct.into_par_iter().map(|path| (path, bin::read(path, detail))).collect();
    let mut failures = Failures::default();
    for ((ids, slot, _), source) in files.iter().zip(&sources) {
        match source.as_ref().and_then(|path| loaded[path].as_ref()) {
            Ok(records) => _ = operations.entry(ids.clone()).or_default().tensors.insert(*slot, records.clone()),
            Err(error) => failures.add(error),
        }
    }
    failures.report(trace);
    follow_aliases(&mut operations);
    Ok(operations)
}

struct Walk<'a> {
    token: &'a Path,
    operations: Operations,
    files: Vec<(Ids, Slot, PathBuf)>,
}

impl Walk<'_> {
    fn visit(&mut self, around: &Ids, prefix: &str) -> Result<()> {
        for name in operation_folders(&self.token.join(prefix))? {
            let ids: Ids = around.iter().copied().chain(split_operation(&name).map(|(id, _)| id)).collect();
            let (path, folder) = (format!("{prefix}{name}"), self.token.join(prefix).join(&name));
            if ids.len() > MAX_NESTING {
                return Err(Error::malformed(&folder, format!("operations nest more than {MAX_NESTING} deep")));
            }
            if let Some(other) = self.operations.get(&ids) {
                let problem = format!("{} has the same id, so two runs were mixed in one folder", other.path);
                return Err(Error::malformed(&folder, problem));
            }
            for (moment, is_after) in [("before", false), ("after", true)] {
                let moment = folder.join(moment);
                for entry in moment.is_dir().then(|| entries(&moment)).transpose()?.into_iter().flatten() {
                    let slot = entry.file_name().to_str().and_then(Slot::of_file);
                    self.files.extend(slot.map(|slot| (ids.clone(), Slot { is_after, ..slot }, entry.path())));
                }
            }
            let param = Some(folder.join("op_param.json")).filter(|file| file.is_file());
            let param = param.map(|file| text::contents(self.token, &file)).transpose()?.map(|text| text.trim().into());
            self.operations.insert(ids.clone(), Operation { path: path.clone(), param, ..Operation::default() });
            self.visit(&ids, &format!("{path}/"))?;
        }
        Ok(())
    }
}

/// The file that `path` is or links to, which must lie `within` the dump.
fn source(path: &Path, within: &Path) -> Result<PathBuf> {
    // An absolute link still names the place where the dump was made.
    let moved = fs::read_link(path).ok().filter(|link| link.is_absolute()).and_then(|link| {
        let tensors = link.ancestors().find(|folder| folder.ends_with("tensors"))?;
        Some(within.join("tensors").join(link.strip_prefix(tensors).ok()?)).filter(|moved| moved.exists())
    });
    let lacking = |_| Error::malformed(path, "it links to a file that is missing. Copy the whole dump, or use cp -rL");
    match moved.as_deref().unwrap_or(path).canonicalize().map_err(lacking)? {
        file if !file.starts_with(within) => Err(Error::malformed(path, "it links out of the dump, and is not read")),
        file if !file.is_file() => Err(Error::malformed(path, "it is not a plain file")),
        file => Ok(file),
    }
}

fn follow_aliases(operations: &mut Operations) {
    let mut found = Vec::new();
    for (ids, operation) in &*operations {
        for (slot, records) in &operation.tensors {
            for (run, record) in records.iter().enumerate().filter(|(_, record)| record.alias.is_some()) {
                found.extend(original(operations, record, run).map(|datum| (ids.clone(), *slot, run, datum)));
            }
        }
    }
    for (ids, slot, run, datum) in found {
        operations.entry(ids).or_default().tensors.entry(slot).or_default()[run].datum = datum;
    }
}

/// From a name such as `0_3_outtensor0.bin`. The alias may give the same bytes another shape.
fn original(operations: &Operations, alias: &Record, run: usize) -> Option<Datum> {
    let follow = |record: &&Record| {
        let name = record.alias.as_ref()?;
        let (ids, file) = name.split_at(name.find(char::is_alphabetic)?);
        let ids: Ids = ids.split_terminator('_').map(|id| id.parse().ok()).collect::<Option<_>>()?;
        operations.get(&ids)?.tensors.get(&Slot::of_file(file)?)?.get(run)
    };
    let end = std::iter::successors(Some(alias), follow).take(2 * MAX_NESTING).last()?;
    let Datum::Tensor(tensor) = &end.datum else { return None };
    let (mut content, description) = (tensor.numbers.content.clone(), &alias.description);
    let elements = content.elements();
    content.shape.clone_from(&description.dims);
    (content.elements() == elements && description.dtype == end.description.dtype)
        .then(|| description.tensor(Numbers { content, stored: tensor.numbers.stored.clone() }))
}
