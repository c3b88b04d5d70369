//! What the judge says of one step of one rank.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tensortap_format::entry::{Phase, Role};

use super::blame::Maker;
use super::quantised::Gain;
use super::weights::{Weights, quantile};
use crate::metrics::Measured;
use crate::model::ValueIx;

/// A fault must be this much above what is allowed to be sure of showing through a sketch's scatter.
const SCATTER: f64 = 1.3;
/// The stated sensitivity holds for this share of all places.
const SENSITIVE_SHARE: f64 = 0.95;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    NotCompared,
    Identical,
    /// Explained by rounding, here or earlier.
    Rounding,
    /// Explained by an error that was introduced earlier.
    Inherited,
    Introduced,
}

#[derive(Clone, Copy, Default)]
pub struct Ruling {
    pub standing: Standing,
    pub roundoff: f64,
    /// The harmless level when the value was made.
    pub incoming: f64,
    /// The relative error above which it would be called introduced.
    pub allowed: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Computation,
    NonFinite,
    /// A quantised linear operation's result has the wrong size.
    Scale,
    Weight,
    WeightsThroughout,
    Input,
    Randomness,
    /// The error was there when the recorded part began.
    Upstream,
    /// Integers differed first, and the floats followed.
    DiscreteFlip,
    Setting,
    Update,
    Communication,
    /// The ranks hold partial sums that nothing adds up.
    Reduction,
}

#[derive(Clone, Copy)]
pub struct Finding {
    pub value: ValueIx,
    pub maker: Maker,
    pub cause: Cause,
}

/// The relative error that a fault would have had to exceed in forward, and in backward.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sensitivity {
    pub forward: f64,
    pub backward: Option<f64>,
    /// The same for a wrong scale in a quantised linear operation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
}

impl Sensitivity {
    pub fn worse(self, other: Self) -> Self {
        Self {
            forward: self.forward.max(other.forward),
            backward: self.backward.into_iter().chain(other.backward).reduce(f64::max),
            scale: self.scale.into_iter().chain(other.scale).reduce(f64::max),
        }
    }
}

pub struct Judgement {
    /// For each of the target's values.
    pub rulings: Vec<Ruling>,
    /// In time order.
    pub findings: Vec<Finding>,
    /// Integer tensors that differ.
    pub flips: Vec<ValueIx>,
    pub weights: Weights,
    /// By the outputs of quantised linear operations.
    pub gains: HashMap<ValueIx, Gain>,
    /// Whether an earlier step of the dump updated the weights.
    pub follows_an_update: bool,
}

impl Judgement {
    pub fn ruling(&self, value: ValueIx) -> &Ruling {
        &self.rulings[value.0 as usize]
    }

    /// The first finding that did not arrive from another rank, except that a fault on top of a quantised model's small changes comes before those.
    pub fn culprit(&self) -> Option<Finding> {
        let mut made_here = self.findings.iter().filter(|finding| finding.cause != Cause::Communication);
        made_here.clone().find(|finding| self.is_a_fault(finding)).or(made_here.next()).copied()
    }

    /// Not an arrival from another rank, nor one of a quantised model's small changes.
    pub(super) fn is_a_fault(&self, finding: &Finding) -> bool {
        finding.cause != Cause::Communication
            && !(finding.cause == Cause::WeightsThroughout && self.weights.are_related())
    }

    pub fn follows_an_arrival(&self, made_here: &Finding) -> bool {
        self.findings.iter().any(|finding| finding.cause == Cause::Communication && finding.value < made_here.value)
    }

    pub fn sensitivity(&self, measured: &Measured) -> Option<Sensitivity> {
        let target = measured.target();
        let of = |role: Role, phase: Phase| {
            let results = target.value_indices().filter(|&value| {
                let item = &target[value];
                item.role == role
                    && target[item.call].is_boundary()
                    && target.phase_of(value) == phase
                    && item.is_float()
            });
            let mut allowed: Vec<_> =
                results.map(|value| self.ruling(value).allowed).filter(|allowed| allowed.is_normal()).collect();
            (!allowed.is_empty()).then(|| SCATTER * quantile(&mut allowed, SENSITIVE_SHARE))
        };
        let mut gains: Vec<_> = self.gains.values().map(|gain| gain.allowed).collect();
        let scale = (!gains.is_empty()).then(|| SCATTER * quantile(&mut gains, SENSITIVE_SHARE));
        Some(Sensitivity {
            forward: of(Role::Output, Phase::Forward)?,
            backward: of(Role::GradInput, Phase::Backward),
            scale,
        })
    }
}
