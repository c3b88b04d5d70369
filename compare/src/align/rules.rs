//! Turning a path of the target into the golden run's, by the cell and layer mappings.

use std::borrow::Cow;
use std::collections::BTreeSet;

use foldhash::HashMap;
use tensortap_format::entry::Kind;

use super::mapping::{Entry, Mappings};
use super::path::unwrapped;
use crate::model::Trace;

/// A layer mapping's name for the root's class.
const ROOT_CLASS: &str = "TopLayer";

/// The maps are keyed by unwrapped path, which a wrapper shares with what it wraps.
pub struct Rules<'a> {
    mappings: &'a Mappings,
    classes: HashMap<Cow<'a, str>, BTreeSet<&'a str>>,
    /// What the cell mapping makes of each module, and by which entry.
    cells: HashMap<Cow<'a, str>, (String, usize)>,
    /// Names that follow from the data mapping.
    pub implied: HashMap<String, String>,
}

impl<'a> Rules<'a> {
    pub fn new(target: &'a Trace, mappings: &'a Mappings) -> Self {
        let mut rules =
            Self { mappings, classes: HashMap::default(), cells: HashMap::default(), implied: HashMap::default() };
        let exact = mappings.cells.iter().map(|entry| (&*entry.target, entry)).collect();
        for call in target.calls.iter().filter(|call| call.kind == Kind::Module) {
            let path = unwrapped(&call.name);
            if rules.classes.entry(path.clone()).or_default().insert(&call.class) && !call.name.is_empty() {
                let spellings = [&*call.name, &*path].map(|path| format!("{path}.{}", call.class));
                rules.cells.extend(cell_path(&spellings, &exact, &mappings.cells).map(|found| (path, found)));
            }
        }
        rules
    }

    /// Goes from the outside in, so that a module's new name passes to all that it holds. Also gives the entries used.
    pub fn apply(&self, path: &str) -> (String, Vec<usize>) {
        let (mut golden, mut used, mut done) = (String::new(), Vec::new(), 0);
        while done < path.len() {
            let rest = path[done..].trim_start_matches('.');
            let entry = self.child_entry(&unwrapped(&path[..done]), rest);
            let child = entry.map_or_else(|| rest.split('.').next().unwrap_or(rest), |entry| &entry.target);
            golden.extend([".", entry.map_or(child, |entry| &entry.golden)]);
            done = path.len() - rest.len() + child.len();

            let reached = unwrapped(&path[..done]);
            let cell = self.cells.get(&*reached);
            // An entry that changes only the class must not undo the new name of a parent.
            let renamed = cell.map(|(renamed, _)| renamed).filter(|renamed| unwrapped(renamed) != reached);
            if let Some(renamed) = renamed.or_else(|| self.implied.get(&*reached)) {
                golden.clone_from(renamed);
            }
            used.extend(entry.map(|entry| entry.id).into_iter().chain(cell.map(|&(_, id)| id)));
        }
        (unwrapped(golden.trim_matches('.')).into(), used)
    }

    fn child_entry(&self, parent: &str, rest: &str) -> Option<&Entry> {
        let classes =
            self.classes.get(parent).into_iter().flatten().copied().chain(parent.is_empty().then_some(ROOT_CLASS));
        let begins_rest = |entry: &&Entry| {
            rest.strip_prefix(&entry.target).is_some_and(|after| after.is_empty() || after.starts_with('.'))
        };
        classes.filter_map(|class| self.mappings.children.get(class)).flatten().find(begins_rest)
    }
}

/// As in msprobe: an exact match, or else the first key in the file that is a part of the name.
fn cell_path(spellings: &[String], exact: &HashMap<&str, &Entry>, entries: &[Entry]) -> Option<(String, usize)> {
    let holding = |entry: &Entry| spellings.iter().find(|cell| cell.contains(&entry.target));
    let whole = spellings.iter().find_map(|cell| Some((cell, *exact.get(&**cell)?)));
    let (cell, entry) = whole.or_else(|| entries.iter().find_map(|entry| Some((holding(entry)?, entry))))?;
    let renamed = cell.replacen(&entry.target, &entry.golden, 1);
    Some((renamed.rsplit_once('.').map_or(&*renamed, |(path, _class)| path).into(), entry.id))
}
