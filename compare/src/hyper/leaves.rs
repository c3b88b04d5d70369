//! A tree's values by their paths, joined with `/`. Lists and empty dicts are leaves.

use std::collections::BTreeMap;

use crate::logs::{Dict, Literal};
use crate::read::limits::MAX_NAME_BYTES;

pub type Leaves<'a> = BTreeMap<String, &'a Literal>;

pub fn leaves(tree: &Dict) -> Leaves<'_> {
    flatten(tree).into_iter().collect()
}

/// A path may stand twice, once nested and once whole.
pub fn flatten(tree: &Dict) -> Vec<(String, &Literal)> {
    let mut all = Vec::new();
    for (key, value) in tree {
        match value {
            Literal::Dict(inner) if !inner.is_empty() => {
                all.extend(flatten(inner).into_iter().map(|(path, leaf)| (format!("{key}/{path}"), leaf)));
            }
            leaf => all.push((key.clone(), leaf)),
        }
    }
    all
}

pub fn check_paths(tree: &Dict) -> Result<(), String> {
    match longest_path(tree) {
        ..=MAX_NAME_BYTES => Ok(()),
        length => Err(format!("a path of keys has {length} bytes, and the limit is {MAX_NAME_BYTES}")),
    }
}

fn longest_path(tree: &Dict) -> usize {
    let below = |value: &Literal| if let Literal::Dict(inner) = value { 1 + longest_path(inner) } else { 0 };
    tree.iter().map(|(key, value)| key.len() + below(value)).max().unwrap_or(0)
}
