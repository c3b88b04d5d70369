//! Whether a difference in key data is more than rounding. Nothing says what precision a stage computed in,
//! so that is bfloat16, verl's default, unless the runs have shown that they compute the same bits.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tensortap_format::entry::{Phase, Step};

use super::rows::Row;
use crate::read::stage::Stage;
use crate::report::percent;
use crate::verdict::{Cause, Culprit, measured_tolerance, tolerance};

/// Round-offs that may have built up on the way to a saved value.
const ROUNDINGS: f64 = 8.0;
const BFLOAT16_ROUNDOFF: f64 = 1.0 / 256.0;
/// A policy loss is a mean of terms of about 1 that cancel, so its own size says little of its noise.
const LEAST_LOSS: f64 = 0.1;

pub struct Judge<'a> {
    /// The step and stage of the first difference, if the runs computed the same bits until there.
    exact_until: Option<(Step, Option<Stage>)>,
    /// For each tag, its worst error up to each step in a run that is known to be good.
    noise: HashMap<&'a str, BTreeMap<Step, f64>>,
}

pub fn bfloat16_allowance() -> f64 {
    tolerance(ROUNDINGS * BFLOAT16_ROUNDOFF)
}

fn error_of(row: &Row) -> f64 {
    let is_loss = row.stage.is_some() && row.key.tag.ends_with("loss");
    let distance = row.agreement.as_ref().map_or(0.0, |agreement| agreement.error_squares.sqrt());
    distance / row.norm.max(if is_loss { LEAST_LOSS } else { f64::MIN_POSITIVE })
}

impl<'a> Judge<'a> {
    /// `good` compares the noise run with the golden run, in the order of steps.
    pub fn new(exact_until: Option<(Step, Option<Stage>)>, good: &'a [Row]) -> Self {
        let mut noise = HashMap::<_, BTreeMap<_, f64>>::default();
        // What the noise run lacks, or has as NaN, says nothing of the noise.
        for row in good.iter().filter(|row| row.agreement.is_some() && error_of(row).is_finite()) {
            let worst = noise.entry(&*row.key.tag).or_default();
            let earlier = worst.last_key_value().map_or(0.0, |(_, error)| *error);
            worst.insert(row.step, earlier.max(error_of(row)));
        }
        Self { exact_until, noise }
    }

    pub fn culprit(&self, row: &Row) -> Option<Culprit> {
        let (agreement, difference) = (row.agreement.as_ref()?, row.difference()?);
        let is_exact = self.exact_until == Some((row.step, row.stage));
        let until_now = |worst: &BTreeMap<Step, f64>| Some(*worst.range(..=row.step).next_back()?.1);
        let known = self.noise.get(&*row.key.tag).and_then(until_now);
        // A stage's dtypes say little: log-probabilities are widened, and losses arrive as float64.
        let least = tolerance(ROUNDINGS * if row.stage.is_some() { f32::EPSILON.into() } else { row.roundoff });
        let (allowed, basis) = match known {
            Some(known) => (measured_tolerance(known).max(least), "the noise run allows"),
            None if row.stage.is_none() => (least, "rounding in its dtype explains"),
            None if is_exact => (least, "as the runs had the same bits until here, rounding explains"),
            None => (bfloat16_allowance(), "rounding in bfloat16 explains"),
        };
        let error = error_of(row);
        let of_data = if &*row.key.tag == "prompts" { Cause::Input } else { Cause::Computation };
        let (cause, why) = match () {
            () if !agreement.has_fractions && &*row.key.tag == "responses" => (
                Cause::Randomness,
                "The runs sampled other tokens, and train on other data. Replay one's rollouts with \
                 enable_mock_inference"
                    .into(),
            ),
            () if agreement.unpaired > 0 => (of_data, "Their shapes differ".into()),
            () if !agreement.max_absolute.is_finite() => (Cause::NonFinite, "Only one side is finite somewhere".into()),
            () if !agreement.has_fractions => (of_data, "Whole numbers differ".into()),
            () if error > allowed => {
                let advice =
                    if is_exact && known.is_none() { ". If a kernel is not deterministic, give --noise" } else { "" };
                (of_data, format!("The error is {}, and {basis} {}{advice}", percent(error), percent(allowed)))
            }
            () => return None,
        };
        Some(Culprit {
            token: None,
            step: row.step,
            rank: row.folder.rank,
            module: String::new(),
            phase: if row.key.tag.ends_with("grad_norm") { Phase::Backward } else { Phase::Forward },
            name: row.key.tag.to_string(),
            source: String::new(),
            reason: format!("Key data differs at {}. {why}.", difference.description),
            cause,
            value: row.key.tag.to_string(),
            operator: None,
            code: String::new(),
            defined_at: None,
            relative_error: if error.is_finite() { error } else { f64::MAX },
            allowed_error: if agreement.has_fractions { allowed } else { 0.0 },
        })
    }
}
