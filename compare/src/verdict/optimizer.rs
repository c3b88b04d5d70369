//! Judging an optimizer's update. A sketch is linear, so the update's sketch is the weight's after minus before.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use foldhash::HashMap;
use tensortap_format::entry::{Content, Kind, Role};
use tensortap_format::summary::BUCKETS;

use super::noise::{storage_roundoff, tolerance};
use super::weights::{Distances, key};
use crate::metrics::{Difference, Measured, Relation};
use crate::model::{Trace, Value, ValueIx};

/// The weight is rounded before and after, on both sides.
const ROUNDINGS: f64 = 3.0;
/// With a gradient that is not mostly noise, one side's update is never this many times the other's.
const SIZE_RATIO: f64 = 1.7;
const TRUSTED_GRADIENT_ERROR: f64 = 0.1;
const MOSTLY_NOISE: f64 = 0.3;
const ADAMS_EPSILON: f64 = 1e-8;
/// For a matrix whose gradient backward did not show: how many times the worst of the others it may be off, and the least.
const UNSEEN_GAIN: f64 = 4.0;
const LEAST_UNSEEN_ERROR: f64 = 0.02;

pub struct Updates {
    /// Each weight as it was last seen, and the gradient that the optimizer was given for it.
    given: HashMap<(Role, String), ValueIx>,
    /// For each weight, the worst relative error of any gradient so far. The optimizer's state remembers them all.
    pub gradient_errors: Distances,
    backward_errors: Distances,
    /// Among those that backward showed.
    worst_matrix_error: Option<f64>,
    settings: OnceCell<[Settings; 2]>,
}

/// By a setting's name, its values in all parameter groups.
type Settings = HashMap<String, BTreeSet<String>>;

impl Updates {
    pub fn new(gradient_errors: Distances) -> Self {
        Self {
            given: HashMap::default(),
            gradient_errors,
            backward_errors: Distances::default(),
            worst_matrix_error: None,
            settings: OnceCell::new(),
        }
    }

    pub fn note(&mut self, measured: &Measured, value: ValueIx) {
        let item = &measured.target()[value];
        if item.role == Role::Parameter
            || (item.role == Role::Input && measured.target()[item.call].kind == Kind::Optimizer)
        {
            self.given.insert((item.role, key(measured, value)), value);
        }
    }

    pub fn note_gradient(&mut self, measured: &Measured, value: ValueIx) {
        let (item, error) = (&measured.target()[value], measured.difference(value).map_or(0.0, Difference::severity));
        self.backward_errors.insert(key(measured, value), error);
        if item.role == Role::ParameterGrad && is_a_matrix(item) {
            self.worst_matrix_error = Some(self.worst_matrix_error.unwrap_or(0.0).max(error));
        }
    }

    /// Between backward and the update a gradient is only summed over ranks, clipped or unscaled. So it may
    /// be a little worse than backward left it, or than `level`.
    pub fn allowed_gradient_error(&self, measured: &Measured, value: ValueIx, level: f64) -> f64 {
        // As for attention's `out_proj`, whose module is never called. A vector's gradient may be zero in theory.
        let like_the_others = || {
            let worst = self.worst_matrix_error.filter(|_| is_a_matrix(&measured.target()[value]))?;
            Some((UNSEEN_GAIN * worst).max(LEAST_UNSEEN_ERROR))
        };
        let known = self.backward_errors.get(&key(measured, value)).copied().or_else(like_the_others);
        let known = known.filter(|&error| error < MOSTLY_NOISE);
        known.map_or(f64::INFINITY, |error| 1.5 * tolerance(error.max(level)))
    }

    /// Whether no parameter group of the other run has this setting. Groups may be listed in any order.
    pub fn is_foreign_setting(&self, measured: &Measured, value: ValueIx) -> bool {
        let [ours, theirs] = self.settings.get_or_init(|| measured.traces.each_ref().map(settings));
        let name = setting_name(&measured.target()[value]);
        ours.get(name) != theirs.get(name)
    }

    /// The relative error that the updated weight may have, and whether the update is explained.
    pub fn judge(&mut self, measured: &Measured, after: ValueIx) -> (f64, bool) {
        let given = |role| {
            self.given.get(&(role, key(measured, after))).and_then(|&value| Some((value, measured.difference(value)?)))
        };
        let (Some((before, old)), Some((_, gradient)), Some(new)) =
            (given(Role::Parameter), given(Role::Input), measured.difference(after))
        else {
            return (f64::INFINITY, true);
        };
        if [old.relation, gradient.relation, new.relation].contains(&Relation::NonFinite) {
            return (f64::INFINITY, old.relation == Relation::NonFinite || gradient.relation == Relation::NonFinite);
        }
        let worst =
            self.gradient_errors.entry(key(measured, after)).or_insert(old.relative().min(TRUSTED_GRADIENT_ERROR));
        *worst = worst.max(gradient.relative());
        let sides =
            |value: ValueIx| Some([measured.target()[value].content()?, measured.golden_value(value)?.content()?]);
        let Some(update) = sides(before).zip(sides(after)).and_then(|(before, after)| Update::between(before, after))
        else {
            return (f64::INFINITY, true);
        };
        let rounding = ROUNDINGS * storage_roundoff(measured, after).max(2e-7) * new.norm();
        let (smaller, larger) = (update.sizes[0].min(update.sizes[1]), update.sizes[0].max(update.sizes[1]));
        let by_keys = larger * share_of_key_noise(&measured.target()[after], gradient);
        let allowed = rounding + by_keys + larger * allowed_share(*worst) + old.distance / 10.0;
        let is_in_proportion =
            *worst > TRUSTED_GRADIENT_ERROR || larger <= SIZE_RATIO * smaller + rounding + by_keys / 4.0;
        ((allowed + old.distance) / new.norm(), update.distance <= allowed && is_in_proportion)
    }
}

/// In a bias of queries, keys and values together, the keys' third has a gradient that is zero in theory. Adam makes
/// steps of its noise, up to full ones where that exceeds epsilon.
fn share_of_key_noise(weight: &Value, gradient: &Difference) -> f64 {
    let elements = weight.content().map(Content::elements).filter(|elements| elements.is_multiple_of(3));
    let Some(elements) = elements.filter(|_| weight.slot.ends_with("bias")) else { return 0.0 };
    let noise = gradient.distance / (elements as f64 / 3.0).sqrt();
    2.0 / 3f64.sqrt() * (noise / ADAMS_EPSILON).min(1.0)
}

fn is_a_matrix(item: &Value) -> bool {
    item.content().is_some_and(|content| content.shape.iter().filter(|&&length| length > 1).count() > 1)
}

fn settings(trace: &Trace) -> Settings {
    let mut settings = Settings::default();
    for item in
        trace.values.iter().filter(|item| item.role == Role::Attribute && trace[item.call].kind == Kind::Optimizer)
    {
        settings.entry(setting_name(item).into()).or_default().insert(item.datum.to_string());
    }
    settings
}

/// Without its group's number.
fn setting_name(item: &Value) -> &str {
    item.slot.split_once('.').map_or("", |(_, name)| name)
}

struct Update {
    /// `‖after - before‖` of each side.
    sizes: [f64; 2],
    /// The norm of the difference between the two sides' updates.
    distance: f64,
}

impl Update {
    fn between(before: [&Content; 2], after: [&Content; 2]) -> Option<Self> {
        if before.iter().zip(after).any(|(before, after)| (before.dtype, &before.shape) != (after.dtype, &after.shape))
        {
            return None;
        }
        let change = |side: usize| {
            let (before, after) =
                (before[side].summary.sketch.as_ref()?.buckets(), after[side].summary.sketch.as_ref()?.buckets());
            Some(std::array::from_fn::<_, BUCKETS, _>(|bucket| after[bucket] - before[bucket]))
        };
        let changes = [change(0)?, change(1)?];
        let norm = |bucket: &dyn Fn(usize) -> f64| (0..BUCKETS).map(|index| bucket(index).powi(2)).sum::<f64>().sqrt();
        Some(Self {
            sizes: changes.map(|change| norm(&|bucket| change[bucket])),
            distance: norm(&|bucket| changes[0][bucket] - changes[1][bucket]),
        })
    }
}

/// The share of an update that may differ when its gradient has this relative error.
///
/// Adam divides each element by its own size, so an element smaller than the noise can move the other
/// way. That makes the share grow as a low power, up to a whole reversal for a gradient that is all noise.
fn allowed_share(gradient_error: f64) -> f64 {
    (1e-4 + 12.0 * gradient_error.powf(0.25)).min(3.0)
}
