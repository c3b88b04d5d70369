//! The modules that add the most error. This is the answer to read when every layer differs, as after quantisation.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use tensortap_format::entry::{Kind, Role};

use super::Judgement;
use crate::metrics::Measured;

const LENGTH: usize = 20;
/// A healthy module may pass an error on this much larger, and a sketch scatters by as much.
pub const USUAL_GAIN: f64 = 1.6;

#[derive(Clone, Serialize, Deserialize)]
pub struct Ranked {
    pub module: String,
    /// The relative error of its output, less that of what it was given, taken as independent.
    pub introduced: f64,
    /// Of an ATB model: which layer it is, from 0, and the operation in it that introduced the most.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operation: Option<String>,
    /// Of an ATB model: whether quantisation does not explain it. These come first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unexplained: bool,
}

pub fn of(measured: &Measured, judgement: &Judgement) -> Vec<Ranked> {
    // Weights that training has moved apart add error in every layer, and that is no layer's doing.
    if judgement.follows_an_update {
        return Vec::new();
    }
    let target = measured.target();
    let worst = |call, role| {
        let floats = target.values_of(call, role).filter(|&value| target[value].is_float());
        floats
            .filter_map(|value| Some((measured.difference(value)?.relative(), value)))
            .max_by(|a, b| a.0.total_cmp(&b.0))
    };
    let modules = target.call_indices().filter(|&call| target[call].kind == Kind::Module && !target[call].recomputed);
    let ranked = modules.filter_map(|call| {
        let (output, value) = worst(call, Role::Output)?;
        let from_children = target[call]
            .children
            .iter()
            .filter(|&&child| target[child].is_boundary())
            .map(|&child| worst(child, Role::Output));
        let given =
            from_children.chain([worst(call, Role::Input)]).flatten().map(|(error, _)| error).fold(0.0, f64::max);
        let introduced = (output.powi(2) - (USUAL_GAIN * given).powi(2)).max(0.0).sqrt();
        (introduced > judgement.ruling(value).roundoff).then(|| Ranked {
            module: target[call].name.to_string(),
            introduced,
            layer: None,
            operation: None,
            unexplained: false,
        })
    });
    merged(ranked)
}

/// Keeps the worst of each module, or of each layer in prefill and decode, in falling order.
pub fn merged(entries: impl IntoIterator<Item = Ranked>) -> Vec<Ranked> {
    let mut ranking = Vec::from_iter(entries);
    ranking.sort_by(|a, b| {
        b.unexplained
            .cmp(&a.unexplained)
            .then(b.introduced.total_cmp(&a.introduced))
            .then_with(|| (&a.module, &a.operation).cmp(&(&b.module, &b.operation)))
    });
    let mut seen = HashSet::default();
    ranking.retain(|entry| seen.insert(entry.layer.ok_or_else(|| entry.module.clone())));
    ranking.truncate(LENGTH);
    ranking
}
