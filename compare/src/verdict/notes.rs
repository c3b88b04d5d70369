//! What a reader should know even if nothing was found.

use tensortap_format::entry::Role;

use super::judgement::Judgement;
use super::remarks::Remarks;
use crate::metrics::{Evidence, Measured};
use crate::model::Value;
use crate::report::percent;

pub fn add(measured: &Measured, judgement: &Judgement, notes: &mut Remarks) {
    let target = measured.target();
    for &flip in &judgement.flips {
        notes.add("discrete flips (integer tensors that differ, as near ties in top-k or argmax do)", || {
            target.value_name(flip)
        });
    }
    let is_weak =
        |value| measured.difference(value).is_some_and(|difference| difference.evidence == Evidence::Statistics);
    if target.value_indices().any(is_weak) {
        let weakness = "the evidence is weaker, as a dump has only max, min, mean and norm: a swap or a rotation shows only further on, or not at all";
        notes.add(weakness, String::new);
    }
    let has_nan = |value: Option<&Value>| value.and_then(Value::content).is_some_and(|own| own.summary.nan > 0);
    let results = target.roots.iter().filter(|&&root| target[root].is_boundary());
    let mut results = results.filter_map(|&root| target.values_of(root, Role::Output).next());
    if let Some(value) = results.find(|&value| has_nan(Some(&target[value])) && has_nan(measured.golden_value(value))) {
        notes.add("both runs give NaN, which hides any other difference; run tensortap advisor", || {
            target.value_name(value)
        });
    }
    if measured.lacks_given_noise() {
        notes.add("the noise run has nothing to go by, so rounding was modelled", String::new);
    }
    if measured.loss_scale != 1.0 {
        notes
            .add("gradients were compared without the loss scale", || format!("(a factor of {})", measured.loss_scale));
    }
    if judgement.weights.may_be_drift && judgement.weights.differ_throughout {
        let example = || format!("(by {})", percent(judgement.weights.median_error));
        notes.add("the weights had drifted apart in steps that were not recorded", example);
    }
}
