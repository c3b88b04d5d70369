//! Two configs, key by key, and how much each key matters.

use std::collections::BTreeSet;

use serde::Serialize;

use super::config::Config;
use super::leaves::leaves;
use crate::logs::Literal;

/// As in msprobe, a path that holds one of these anywhere.
const LEFT_OUT: [&str; 2] = ["profiler/", "ray_"];

// Words of a key's last part.
const PLACES: &[&str] = &["path", "paths", "dir", "file", "files", "url", "host", "hostname", "address", "port"];
const NAMES: &[&str] = &["project_name", "experiment_name", "run_name", "served_model_name", "tags"];
const HOUSEKEEPING: &[&str] = &[
    "offload",
    "timeout",
    "freq",
    "ckpt",
    "logger",
    "workers",
    "stats",
    "prefetch",
    "generations",
    "shm",
    "save",
    "cpus",
    "verbose",
    "megabytes",
];
const USUAL_SUSPECTS: &[&str] = &[
    "lr",
    "seed",
    "dtype",
    "shuffle",
    "temperature",
    "top",
    "batch",
    "bsz",
    "coef",
    "coeff",
    "clip",
    "loss",
    "estimator",
    "decay",
    "betas",
    "strategy",
    "parallel",
    "padding",
    "fused",
    "n",
    "length",
    "sample",
];
const HOUSEKEEPING_SECTIONS: &[&str] = &["checkpoint", "trace", "prometheus", "profile", "npu_profile"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bearing {
    Numerics,
    Housekeeping,
    PathOrName,
}

/// A side that lacks the key is left out of the JSON, where `null` is Python's `None`.
#[derive(Serialize)]
pub struct Pair<'a> {
    pub key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub npu: Option<&'a Literal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bench: Option<&'a Literal>,
    pub bearing: Bearing,
}

pub struct Comparison<'a> {
    /// By key.
    pub pairs: Vec<Pair<'a>>,
}

pub fn compare<'a>(npu: &'a Config, bench: &'a Config) -> Comparison<'a> {
    let (npu, bench) = (leaves(&npu.tree), leaves(&bench.tree));
    let keys: BTreeSet<_> = npu.keys().chain(bench.keys()).collect();
    let pair = |key: &String| {
        let (npu, bench) = (npu.get(key).copied(), bench.get(key).copied());
        Pair { key: key.clone(), npu, bench, bearing: bearing(key, [npu, bench]) }
    };
    Comparison {
        pairs: keys.into_iter().filter(|key| !LEFT_OUT.iter().any(|part| key.contains(part))).map(pair).collect(),
    }
}

impl<'a> Comparison<'a> {
    /// The weightiest first. Keys that one side lacks mostly tell of another verl version, so they follow the others.
    pub fn differences(&self) -> Vec<&Pair<'a>> {
        let mut differences: Vec<_> = self.pairs.iter().filter(|pair| pair.npu != pair.bench).collect();
        differences.sort_by_key(|pair| (pair.bearing, pair.is_one_sided(), !has_word(&pair.key, USUAL_SUSPECTS)));
        differences
    }
}

impl Pair<'_> {
    pub fn is_one_sided(&self) -> bool {
        self.npu.is_none() || self.bench.is_none()
    }
}

/// A key that is not known to be harmless counts as bearing on numerics.
fn bearing(key: &str, values: [Option<&Literal>; 2]) -> Bearing {
    let is_path = |text: &str| ["/", "~/", "./"].iter().any(|start| text.starts_with(start)) || text.contains("://");
    let is_switch = values.iter().flatten().any(|value| matches!(value, Literal::Bool(_)));
    if (has_word(key, PLACES) && !is_switch)
        || NAMES.iter().any(|name| key.ends_with(name))
        || values.iter().flatten().any(|value| value.text().is_some_and(is_path))
    {
        Bearing::PathOrName
    } else if has_word(key, HOUSEKEEPING) || key.split('/').any(|section| HOUSEKEEPING_SECTIONS.contains(&section)) {
        Bearing::Housekeeping
    } else {
        Bearing::Numerics
    }
}

fn has_word(key: &str, words: &[&str]) -> bool {
    key.rsplit('/').take(1).flat_map(|last| last.split('_')).any(|word| words.contains(&word))
}
