//! One walk over the target's values in time order, which rules on each and collects the findings.

use tensortap_format::entry::{Kind, Phase, Role};

use super::allowance::{Place, kinks, underflows};
use super::blame::{Maker, maker};
use super::judgement::{Cause, Finding, Judgement, Ruling, Standing};
use super::levels::Levels;
use super::noise::{call_roundoffs, measured_tolerance, storage_roundoff, tolerance};
use super::optimizer::Updates;
use super::weights::{Distances, Weights};
use super::{operators, randomness};
use crate::align::TARGET;
use crate::metrics::{Difference, Measured, Relation};
use crate::model::{CallIx, Datum, Flow, Trace, ValueIx};

/// Integers with this relative error have nothing to do with each other.
const UNRELATED_INTEGERS: f64 = 0.6;
/// Among fewer, one flip can make that error.
const FEW_INTEGERS: u64 = 16;
/// Round-offs that may have built up in a part of the program that was not recorded.
const UNRECORDED_ROUNDINGS: f64 = 16.0;

/// Gradients are summed over ranks in buckets, and one of them may have this many times its bucket's error.
const SHARE_OF_BUCKET: f64 = 4.0;

/// A buffer that differs by less shows in the outputs if it matters.
const LEAST_BUFFER_ERROR: f64 = 0.05;

/// What one rank's step leaves for its next.
#[derive(Default)]
pub struct History {
    after_update: Distances,
    gradient_errors: Distances,
    has_parted: bool,
}

pub fn judge(measured: &Measured, history: &mut History) -> Judgement {
    let History { after_update, gradient_errors, has_parted } = std::mem::take(history);
    let target = measured.target();
    let shows = |role| target.values.iter().any(|value| value.role == role && target[value.call].is_boundary());
    let mut judge = Judge {
        measured,
        target,
        call_roundoffs: call_roundoffs(measured),
        judged_places: vec![None; measured.place_count()],
        levels: Levels::default(),
        updates: Updates::new(gradient_errors),
        has_parted,
        has_boundaries: target.values.iter().any(|value| target[value.call].is_boundary()),
        is_partly_blind: !shows(Role::Output)
            && (shows(Role::Input) || shows(Role::GradOutput) || shows(Role::GradInput)),
        gradients_underflow: false,
        received: 0.0,
        last_flip: None,
        judgement: Judgement {
            rulings: Vec::with_capacity(target.values.len()),
            findings: Vec::new(),
            flips: Vec::new(),
            weights: Weights::survey(measured, after_update),
        },
    };
    for value in target.value_indices() {
        let ruling = measured.difference(value).map(|difference| judge.rule(value, difference));
        judge.judgement.rulings.push(ruling.unwrap_or_default());
    }
    let Judge { mut judgement, updates, has_parted, .. } = judge;
    let after_update = std::mem::take(&mut judgement.weights.known_distances);
    *history = History { after_update, gradient_errors: updates.gradient_errors, has_parted };
    judgement
}

struct Judge<'a> {
    measured: &'a Measured,
    target: &'a Trace,
    call_roundoffs: Vec<f64>,
    /// The same numbers are met at several boundaries, and are judged at the first.
    judged_places: Vec<Option<Ruling>>,
    levels: Levels,
    updates: Updates,
    has_parted: bool,
    has_boundaries: bool,
    /// Whether `data_mode` left out what modules made in forward.
    is_partly_blind: bool,
    gradients_underflow: bool,
    /// The worst relative error that has arrived from other ranks.
    received: f64,
    /// The latest integers that differed, and the call inside which floats may follow them.
    last_flip: Option<(Finding, Option<CallIx>)>,
    judgement: Judgement,
}

impl<'a> Judge<'a> {
    fn rule(&mut self, value: ValueIx, difference: &Difference) -> Ruling {
        let (item, maker) = (&self.target[value], maker(self.target, value, |call| self.original(call)));
        let kind = self.target[item.call].kind;
        if !difference.was_compared() {
            self.note_other_shape(value, difference, maker);
            return Ruling::default();
        }
        let arithmetic =
            [Some(item.call), maker.call].into_iter().flatten().map(|call| self.call_roundoffs[call.0 as usize]);
        let roundoff = arithmetic.fold(storage_roundoff(self.measured, value), f64::max);
        let place = self.measured.place(value).expect("it was measured");
        let is_float = item.content().is_some_and(|content| content.dtype.is_float());
        self.updates.note(self.measured, value);

        let ruling = match self.judged_places[place] {
            _ if kind == Kind::Operator => return self.rule_on_operator(value, difference, maker, roundoff),
            _ if kind == Kind::Optimizer && item.role == Role::Output => {
                return self.rule_on_update(value, difference, maker, roundoff);
            }
            Some(Ruling { standing: Standing::Introduced, .. }) => {
                Ruling { standing: Standing::Inherited, ..self.judged_places[place].unwrap_or_default() }
            }
            Some(earlier) => earlier,
            None => {
                let incoming = self.levels.incoming(self.target, value, maker);
                let mut ruling = Ruling { standing: Standing::NotCompared, roundoff, incoming, allowed: 0.0 };
                let cause = match item.role {
                    Role::Parameter => self.judge_weight(value, difference, &mut ruling),
                    Role::Buffer => self.judge_buffer(value, difference, &mut ruling),
                    _ if is_float || (matches!(item.datum, Datum::Float(_)) && item.role.is_result()) => {
                        self.judge_floats(value, difference, maker, &mut ruling)
                    }
                    _ if item.tensor().is_some() => self.judge_integers(value, difference, maker, &ruling),
                    _ => self.judge_setting(value, difference),
                };
                self.conclude(value, difference, maker, cause, &mut ruling);
                // Zeros and the like are the same numbers by chance, and say nothing of their maker.
                self.judged_places[place] = Some(ruling).filter(|_| item.role != Role::Buffer);
                ruling
            }
        };
        if is_float {
            self.pass_on(value, difference);
        }
        ruling
    }

    fn original(&self, call: CallIx) -> CallIx {
        self.measured.alignment.original(TARGET, call)
    }

    fn conclude(
        &mut self,
        value: ValueIx,
        difference: &Difference,
        maker: Maker,
        cause: Option<Cause>,
        ruling: &mut Ruling,
    ) {
        ruling.standing = match cause {
            Some(cause) => {
                self.report(Finding { value, maker, cause });
                Standing::Introduced
            }
            None if difference.relation == Relation::Identical => Standing::Identical,
            None if self.has_parted
                && (difference.relation == Relation::NonFinite
                    || difference.relative() > tolerance(ruling.roundoff)) =>
            {
                Standing::Inherited
            }
            None => Standing::Rounding,
        };
    }

    fn report(&mut self, mut finding: Finding) {
        if finding.cause == Cause::Computation && finding.maker.phase == Phase::Forward {
            let is_inside = |scope: Option<CallIx>| {
                finding.maker.call.is_some_and(|call| self.target.lineage(call).any(|outer| Some(outer) == scope))
            };
            let ranks_inside = finding
                .maker
                .call
                .and_then(|call| kinks(self.target, call))
                .is_some_and(|names| names.contains("Topk") || names.contains("Sort"));
            match self.last_flip {
                Some((flip, scope)) if scope.is_none() || is_inside(scope) => finding = flip,
                _ if ranks_inside && self.levels.usual() > 0.0 => finding.cause = Cause::DiscreteFlip,
                _ => {}
            }
        }
        if matches!(finding.cause, Cause::Computation | Cause::DiscreteFlip)
            && randomness::explains(self.measured, &finding)
        {
            finding.cause = Cause::Randomness;
        }
        self.has_parted = true;
        self.judgement.findings.push(finding);
    }

    /// Makes a float's error part of what the code that receives it was given.
    fn pass_on(&mut self, value: ValueIx, difference: &Difference) {
        let (item, phase) = (&self.target[value], self.target.phase_of(value));
        let own = self.original(item.call);
        let error = if difference.relation == Relation::NonFinite { f64::INFINITY } else { difference.relative() };
        let is_matrix = item.content().is_some_and(|content| content.shape.len() > 1);
        match item.role {
            Role::Input | Role::GradOutput => self.levels.give(Some(own), phase, error),
            Role::Parameter if is_matrix => self.levels.give(Some(own), phase, error),
            Role::Output | Role::GradInput => self.levels.give(self.target[own].parent, phase, error),
            _ => {}
        }
        self.gradients_underflow |= phase == Phase::Backward
            && item.role != Role::ParameterGrad
            && [Some(item), self.measured.golden_value(value)]
                .into_iter()
                .flatten()
                .filter_map(|side| side.content())
                .any(underflows);
    }

    fn judge_floats(
        &mut self,
        value: ValueIx,
        difference: &Difference,
        maker: Maker,
        ruling: &mut Ruling,
    ) -> Option<Cause> {
        let (item, error) = (&self.target[value], difference.relative());
        let call = &self.target[item.call];
        let from_unrecorded = match maker.call {
            _ if self.is_partly_blind => true,
            Some(made_by) => !self.target[made_by].selected,
            None => {
                item.role != Role::Input
                    || self.measured.traces.iter().any(|trace| trace.header.filtered)
                    || self.levels.usual() > 0.0
            }
        };
        let received = call.kind == Kind::Collective && item.role == Role::Output;
        let roundoff = if matches!(item.datum, Datum::Float(_)) {
            ruling.roundoff.max(f32::EPSILON.into())
        } else {
            ruling.roundoff
        };
        let level =
            ruling.incoming.max(roundoff * if from_unrecorded || received { UNRECORDED_ROUNDINGS } else { 1.0 });
        let (measured, levels, gradients_underflow) = (self.measured, &self.levels, self.gradients_underflow);
        let place = Place { measured, levels, value, difference, maker, level, roundoff, gradients_underflow };
        ruling.allowed = place.allowed();
        if call.kind == Kind::Optimizer {
            let level = self.levels.usual().max(roundoff).max(SHARE_OF_BUCKET * self.received);
            ruling.allowed = self.updates.allowed_gradient_error(self.measured, value, level);
        }

        if received {
            self.received =
                self.received.max(if difference.relation == Relation::NonFinite { f64::INFINITY } else { error });
        }
        let is_sink = item.role == Role::ParameterGrad || call.kind == Kind::Optimizer;
        if is_sink {
            self.updates.note_gradient(self.measured, value);
        } else if difference.relation == Relation::Measured {
            self.levels.observe(self.target, value, error);
        }
        let unexplained = match difference.relation {
            Relation::NonFinite => ruling.allowed.is_finite(),
            Relation::Unequal => !self.has_parted,
            _ => error > ruling.allowed,
        };
        unexplained.then(|| match maker.call {
            _ if received => Cause::Communication,
            _ if self.is_partly_blind && call.is_boundary() => Cause::Upstream,
            None if item.role == Role::Input && self.target.header.filtered => Cause::Upstream,
            None if item.role == Role::Input && call.is_boundary() => Cause::Input,
            Some(made_by) if !self.target[made_by].selected && maker.phase == Phase::Forward => Cause::Upstream,
            _ if difference.relation == Relation::NonFinite => Cause::NonFinite,
            _ => Cause::Computation,
        })
    }

    /// Running statistics are judged. Larger buffers are often caches, which hold garbage where they are unused.
    fn judge_buffer(&self, value: ValueIx, difference: &Difference, ruling: &mut Ruling) -> Option<Cause> {
        let item = &self.target[value];
        item.content().filter(|content| {
            content.dtype.is_float() && content.shape.len() == 1 && !self.target[item.call].recomputed
        })?;
        // A mean may be zero in theory, and is then measured against the variance beside it.
        let siblings = self
            .target
            .values_of(item.call, Role::Buffer)
            .filter(|&other| self.target[other].content().is_some_and(|c| c.dtype.is_float()));
        let largest =
            siblings.filter_map(|other| self.measured.difference(other)).map(Difference::norm).fold(0.0, f64::max);
        let level = ruling.incoming.max(ruling.roundoff * UNRECORDED_ROUNDINGS);
        ruling.allowed = tolerance(level).max(LEAST_BUFFER_ERROR) * (largest / difference.norm()).max(1.0);
        let is_wrong = difference.relation == Relation::NonFinite || difference.relative() > ruling.allowed;
        (is_wrong && !self.has_parted).then_some(Cause::Weight)
    }

    fn judge_weight(&mut self, value: ValueIx, difference: &Difference, ruling: &mut Ruling) -> Option<Cause> {
        let weights = &mut self.judgement.weights;
        ruling.allowed = weights.allowance(self.measured, value);
        let opens_the_case = weights.differ_throughout && !weights.may_be_drift && !self.has_parted;
        weights.note_distance(self.measured, value);
        if opens_the_case && Weights::is_beyond_rounding(self.measured, value) {
            return Some(Cause::WeightsThroughout);
        }
        (matches!(difference.relation, Relation::NonFinite | Relation::Unequal)
            || difference.relative() > ruling.allowed)
            .then_some(Cause::Weight)
    }

    fn judge_integers(
        &mut self,
        value: ValueIx,
        difference: &Difference,
        maker: Maker,
        ruling: &Ruling,
    ) -> Option<Cause> {
        if difference.distance == 0.0 && difference.relation != Relation::Unequal {
            return None;
        }
        if maker.call.is_none()
            && self.target[value].role == Role::Input
            && self.target[self.target[value].call].is_boundary()
        {
            // Generation feeds each token back, and a token is an argmax of the call before.
            let follows_a_call = self.levels.given(None, Phase::Forward) > 0.0
                && self.target[value].content().is_some_and(|c| c.shape.last() == Some(&1));
            return Some(if follows_a_call { Cause::DiscreteFlip } else { Cause::Input });
        }
        let is_few = self.target[value].content().is_some_and(|content| content.elements() < FEW_INTEGERS);
        let rounding_could_flip =
            ruling.incoming > 0.0 && (difference.relative() < UNRELATED_INTEGERS || (is_few && ruling.incoming > 1e-4));
        if !rounding_could_flip && self.target[self.target[value].call].kind != Kind::Collective {
            return Some(Cause::Computation);
        }
        self.note_flip(value, maker);
        None
    }

    /// Which tokens an expert gets decides the shape of its input.
    fn note_other_shape(&mut self, value: ValueIx, difference: &Difference, maker: Maker) {
        let (item, call) = (&self.target[value], &self.target[self.target[value].call]);
        if difference.relation != Relation::ShapesDiffer
            || item.role != Role::Input
            || !call.is_boundary()
            || call.recomputed
        {
            return;
        }
        let trailing =
            |side: Option<&crate::model::Value>| side.and_then(|side| Some(side.content()?.shape.get(1..)?.to_vec()));
        if maker.call.is_some()
            && self.levels.usual() > 0.0
            && trailing(Some(item)) == trailing(self.measured.golden_value(value))
        {
            self.note_flip(value, maker);
        } else if maker.call.is_none() && self.target.values_of(item.call, Role::Input).next() == Some(value) {
            self.report(Finding { value, maker, cause: Cause::Input });
        }
    }

    fn note_flip(&mut self, value: ValueIx, maker: Maker) {
        let returned = self.target[value].role == Role::Output;
        let scope = if returned { maker.call.and_then(|call| self.target[call].parent) } else { maker.call };
        let is_same_event = self.last_flip.is_some_and(|(_, known)| known.is_some() && known == scope);
        if !is_same_event {
            self.last_flip = Some((Finding { value, maker, cause: Cause::DiscreteFlip }, scope));
        }
        self.judgement.flips.push(value);
    }

    fn judge_setting(&self, value: ValueIx, difference: &Difference) -> Option<Cause> {
        let (item, kind) = (&self.target[value], self.target[self.target[value].call].kind);
        let differs = difference.relation == Relation::Unequal || difference.relative() > 1e-6;
        let counts = match (kind, item.role) {
            _ if !differs => false,
            (Kind::Optimizer, Role::Attribute) => Updates::is_foreign_setting(self.measured, value),
            // A count of right answers may follow a flip, but not by half.
            (Kind::Module | Kind::Function, Role::Output) => {
                matches!(item.datum, Datum::Int(_)) && (self.levels.usual() == 0.0 || difference.relative() > 1.0)
            }
            _ => kind == Kind::Saved,
        };
        counts.then_some(Cause::Setting)
    }

    fn rule_on_update(&mut self, value: ValueIx, difference: &Difference, maker: Maker, roundoff: f64) -> Ruling {
        let (allowed, is_explained) = self.updates.judge(self.measured, value);
        let known = self.measured.known_noise(value).map_or(0.0, measured_tolerance);
        let is_explained = is_explained || (difference.relation == Relation::Measured && difference.relative() < known);
        self.judgement.weights.note_distance(self.measured, value);
        let mut ruling = Ruling { standing: Standing::NotCompared, roundoff, incoming: self.levels.usual(), allowed };
        let cause = if difference.relation == Relation::NonFinite { Cause::NonFinite } else { Cause::Update };
        self.conclude(value, difference, maker, (!is_explained && !self.has_parted).then_some(cause), &mut ruling);
        ruling
    }

    /// An operator inside a module that is recorded only narrows that module's finding: alone, many are ill-conditioned.
    fn rule_on_operator(&mut self, value: ValueIx, difference: &Difference, maker: Maker, roundoff: f64) -> Ruling {
        let (item, call) = (&self.target[value], &self.target[self.target[value].call]);
        let incoming = self.levels.usual().max(self.levels.given(call.parent, call.phase));
        let mut ruling =
            Ruling { standing: Standing::NotCompared, roundoff, incoming, allowed: tolerance(incoming.max(roundoff)) };
        let stands_alone = !call.recomputed && call.parent.is_none_or(|parent| !self.target[parent].selected);
        let mut cause = None;
        if difference.relation != Relation::Identical && item.tensor().is_some() {
            if item.role == Role::Output {
                let evidence = operators::Evidence::of(self.measured, value, incoming.max(roundoff));
                ruling.allowed = evidence.allowed;
                let is_unexplained = difference.relative() > ruling.allowed
                    || (difference.relation == Relation::Unequal && !self.has_parted)
                    || (difference.relation == Relation::NonFinite && evidence.inputs_are_finite);
                cause = match () {
                    () if !is_unexplained || !evidence.is_reliable => None,
                    () if evidence.has_other_setting => Some(Cause::Computation),
                    () if difference.relation == Relation::NonFinite => stands_alone.then_some(Cause::NonFinite),
                    () => stands_alone.then_some(Cause::Computation),
                };
            } else if !self.has_boundaries
                && !self.has_parted
                && self.judged_places[self.measured.place(value).unwrap_or_default()].is_none()
            {
                let beyond = difference.relative() > tolerance(incoming.max(roundoff * UNRECORDED_ROUNDINGS));
                cause = beyond.then(|| match () {
                    () if self.target.header.filtered => Cause::Upstream,
                    () if Flow::of(self.target).writer(value).is_some() => Cause::Computation,
                    () => Cause::Input,
                });
            }
        }
        let maker = Maker { call: call.parent.map(|parent| self.original(parent)), phase: maker.phase };
        self.conclude(value, difference, maker, cause, &mut ruling);
        if !self.has_boundaries {
            self.judged_places[self.measured.place(value).unwrap_or_default()] = Some(ruling);
            if item.content().is_some_and(|content| content.dtype.is_float())
                && difference.relation == Relation::Measured
            {
                self.levels.observe(self.target, value, difference.relative());
            }
        }
        ruling
    }
}
