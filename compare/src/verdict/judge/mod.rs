//! One walk over the target's values in time order, which rules on each and collects the findings.

mod calls;
mod discrete;
mod floats;
mod moduleless;

use tensortap_format::entry::{Kind, Phase, Role};

use super::allowance::{kinks, underflows};
use super::blame::{Maker, maker};
use super::judgement::{Cause, Finding, Judgement, Ruling, Standing};
use super::levels::Levels;
use super::noise::{call_roundoffs, storage_roundoff, tolerance};
use super::optimizer::Updates;
use super::weights::{Distances, Weights};
use super::{quantised, randomness};
use crate::align::TARGET;
use crate::metrics::{Difference, Measured, Relation};
use crate::model::{CallIx, Datum, Trace, ValueIx};
use moduleless::Moduleless;

/// Round-offs that may have built up in a part of the program that was not recorded.
const UNRECORDED_ROUNDINGS: f64 = 16.0;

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
    let call_roundoffs = call_roundoffs(measured);
    let gains = quantised::gains(measured, &call_roundoffs);
    let follows_an_update = !gradient_errors.is_empty();
    let mut judge = Judge {
        measured,
        target,
        call_roundoffs,
        judged_places: vec![None; measured.place_count()],
        levels: Levels::default(),
        updates: Updates::new(gradient_errors),
        has_parted,
        moduleless: Moduleless::of(target),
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
            gains,
            follows_an_update,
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
    /// If no module has a value in the dump.
    moduleless: Option<Moduleless>,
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
        let is_float = item.is_float();
        self.updates.note(self.measured, value);

        let ruling = match self.judged_places[place] {
            _ if kind == Kind::Operator => return self.rule_on_operator(value, difference, roundoff),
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
        let origin = self.measured.alignment.inferred.origins.get(&finding.value);
        if let Some(partial) =
            origin.and_then(|origin| origin.unreduced).filter(|_| finding.cause == Cause::Computation)
        {
            finding = Finding { maker: maker(self.target, partial, |call| call), cause: Cause::Reduction, ..finding };
        }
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
        if finding.cause == Cause::Computation && self.judgement.weights.account_for(self.measured, finding.value) {
            finding.cause = Cause::WeightsThroughout;
        }
        if matches!(finding.cause, Cause::Computation | Cause::DiscreteFlip)
            && randomness::explains(self.measured, &finding)
        {
            finding.cause = Cause::Randomness;
        }
        if self.judgement.is_a_fault(&finding) {
            let is_float = self.target[finding.value].is_float();
            // Other integers, shapes or settings may change all of a result.
            let measured = self.measured.difference(finding.value).filter(|found| is_float && found.severity() > 0.0);
            self.levels.add_fault(measured.map_or(1.0, Difference::severity));
        }
        self.has_parted = true;
        self.judgement.findings.push(finding);
    }

    /// Makes a float's error part of what the code that receives it was given.
    fn pass_on(&mut self, value: ValueIx, difference: &Difference) {
        let (item, phase) = (&self.target[value], self.target.phase_of(value));
        let own = self.original(item.call);
        let error = difference.severity();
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
}
