//! What the user says of the layouts, in `--layout_mapping` and msprobe's flags. It replaces what would be inferred.

use indexmap::IndexMap;
use serde::Deserialize;

use crate::align::TARGET;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Backend {
    Fsdp,
    Megatron,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Overrides {
    target: OfSide,
    golden: OfSide,
    /// From a fused module's own name to those of its parts, in the order of its rows.
    pub(super) fused: IndexMap<String, Vec<String>>,
    pub(super) head_size: Option<std::num::NonZeroU64>,
    /// Whether the runs count as laid out differently, whatever they look like.
    #[serde(skip)]
    pub is_forced: bool,
    #[serde(skip)]
    pub is_given: bool,
    /// Of the target.
    #[serde(skip)]
    pub backend: Option<Backend>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OfSide {
    /// From the model's input to its output.
    pub stages: Vec<Stage>,
    /// By any part of a value's name.
    pub joins: IndexMap<String, Join>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub ranks: Vec<u32>,
    /// What to add to its layers' numbers.
    pub first_layer: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Join {
    Replica,
    Sum,
    Mean,
    /// Concatenated along this axis. Negative ones count from the last.
    Axis(i32),
    Skip,
}

impl Overrides {
    pub(super) fn side(&self, side: usize) -> &OfSide {
        if side == TARGET { &self.target } else { &self.golden }
    }
}
