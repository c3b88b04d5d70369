//! Putting a finding into words.

use tensortap_format::Section;
use tensortap_format::entry::{Kind, Phase, Role};

use super::answer::Culprit;
use super::judgement::{Cause, Finding, Judgement};
use super::quantised::Gain;
use super::refine;
use super::tokens::FirstToken;
use crate::align::{GOLDEN, TARGET};
use crate::metrics::{Difference, Evidence, Measured, Relation};
use crate::model::{CallIx, Frame, Trace, ValueIx};
use crate::read::Unit;
use crate::read::atb::is_atb;
use crate::report::percent;

pub fn culprit(unit: &Unit, measured: &Measured, judgement: &Judgement, finding: &Finding) -> Culprit {
    let target = measured.target();
    let Finding { value, maker, cause } = *finding;
    let can_refine =
        matches!(cause, Cause::Computation | Cause::NonFinite | Cause::DiscreteFlip | Cause::Update | Cause::Setting);
    let operator = can_refine.then(|| refine::operator(measured, judgement, finding)).flatten();
    let seen_at = target[value].call;
    let section = match target[value].role.section() {
        Section::ParameterGrads if maker.call != Some(measured.alignment.original(TARGET, seen_at)) => {
            Section::Backward
        }
        section => section,
    };
    let name = match (operator, maker.call) {
        (Some(operator), _) => target.record_name(operator, Section::Call),
        (None, Some(call)) if target[call].is_boundary() => target.record_name(call, section),
        (None, call) => target.record_name(call.unwrap_or(seen_at), section),
    };
    // Without an operator, the nearest line is where the call that showed the error was made.
    let source = target[operator.unwrap_or(seen_at)].stack.source();
    let defined_at =
        maker.call.and_then(|call| target[call].definition.frames().next()).filter(|frame| !frame.internal);
    Culprit {
        step: unit.step,
        rank: measured.alignment.inferred.origins.get(&value).map_or(unit.folder.rank, |origin| origin.rank),
        module: maker
            .call
            .filter(|_| maker.phase != Phase::Optimizer)
            .map_or("", |call| target.module_path(call))
            .into(),
        phase: maker.phase,
        name,
        source: source.map(Frame::place).unwrap_or_default(),
        reason: reason(measured, judgement, finding, operator),
        cause,
        value: target.value_name(value),
        operator: operator.map(|operator| target[operator].name.to_string()),
        code: source.map(|frame| frame.code.to_string()).unwrap_or_default(),
        defined_at: defined_at.map(Frame::place),
        relative_error: measured.difference(value).map_or(0.0, |difference| difference.relative()),
        allowed_error: judgement.ruling(value).allowed,
        token: FirstToken::of(measured, judgement, finding),
    }
}

fn reason(measured: &Measured, judgement: &Judgement, finding: &Finding, operator: Option<CallIx>) -> String {
    let (target, value, weights) = (measured.target(), finding.value, &judgement.weights);
    let (what, how) = (describe(target, value), how_it_differs(measured, value));
    let ruling = judgement.ruling(value);
    let allowed = percent(ruling.allowed);
    let origin = measured.alignment.inferred.origins.get(&value);
    let main = match finding.cause {
        Cause::Computation if ruling.incoming == 0.0 => {
            format!("{what} {how}, though all before it agrees exactly; rounding explains at most {allowed}")
        }
        Cause::Computation => format!(
            "{what} {how}; the error up to here was {}, and with rounding that explains at most {allowed}",
            percent(ruling.incoming)
        ),
        Cause::Scale => {
            let Gain { factor, allowed } = judgement.gains[&value];
            format!(
                "{what} is {factor:.3} times as large as its input accounts for, and quantisation explains at most {}. \
                 Check the scales with which its input is quantised and its result dequantised",
                percent(allowed)
            )
        }
        Cause::NonFinite | Cause::Setting => format!("{what} {how}"),
        Cause::Weight => format!("{what} {how} before it is used, while the other weights agree"),
        Cause::WeightsThroughout => format!(
            "the weights differ throughout: {} of {} matrices, typically by {}, and {what} first. Load the same checkpoint, or \
             call seed_all before building the model. If the target is quantised, see the ranking",
            weights.differing_matrices,
            weights.matrices,
            percent(weights.median_error)
        ),
        Cause::Input if may_be_shuffled(measured, value) => format!(
            "the inputs differ: {what} seems to hold the same numbers in another order. Give both runs the same order, \
             or record both with task=\"tensor\" so that their samples can be matched"
        ),
        Cause::Input => format!(
            "the inputs differ: {what} {how}. Give both runs the same data in the same order, and the same seed (`dump --seed`)"
        ),
        Cause::Randomness => format!(
            "{what} {how} because of randomness: the two runs drew different random numbers, as dropout does. Call \
             seed_all() in both, and across kinds of device seed_all(rm_dropout=True)"
        ),
        Cause::Upstream => {
            let filters = if is_atb(target) { "-ids or -opname" } else { "list, scope or data_mode" };
            format!("{what} {how} on arrival, so the fault is in a part that was not recorded. Widen {filters}")
        }
        Cause::DiscreteFlip => format!(
            "a discrete flip: {what} holds other integers, and the floats that follow part. Rounding can do this to \
             near ties in top-k or argmax; otherwise the indices are computed wrongly"
        ),
        Cause::Update => format!("the update of {} is not explained by its gradient", target[value].slot),
        Cause::Reduction => format!(
            "the ranks hold partial sums of {}, and no all-reduce adds them up. So {what} {how}",
            describe(target, origin.and_then(|origin| origin.unreduced).unwrap_or(value))
        ),
        Cause::Communication => format!("{what} {how}, more than what any recorded rank sent"),
    };
    let at = operator.map(|operator| format!("It first shows in {}", target[operator].name));
    let suspect =
        operator.or(finding.maker.call).filter(|_| matches!(finding.cause, Cause::Computation | Cause::NonFinite));
    let hints = suspect.into_iter().flat_map(|call| hints(measured, judgement, call));
    let stale = (target[value].role == Role::ParameterGrad && target.header.step.0 > 0)
        .then(|| "It accumulates, so check too that both runs call zero_grad".into());
    let recomputed =
        target[target[value].call].recomputed.then(|| "This is the recomputation, and the first forward agreed".into());
    let replicas = origin.filter(|origin| origin.replicas_differ).map(|_| "Its replicas differ between ranks".into());
    [main]
        .into_iter()
        .chain(replicas)
        .chain(at)
        .chain(hints)
        .chain(stale)
        .chain(recomputed)
        .collect::<Vec<_>>()
        .join(". ")
}

/// Whether it has the same statistics in both runs, and a side was not stored.
fn may_be_shuffled(measured: &Measured, value: ValueIx) -> bool {
    let sides =
        measured.target()[value].content().zip(measured.golden_value(value).and_then(|golden| golden.content()));
    let is_estimate = |difference: &Difference| difference.evidence == Evidence::Sketches;
    measured.difference(value).is_some_and(|own| is_estimate(own) && own.relative_norm_change() < 1e-5)
        && sides.is_some_and(|(a, b)| (a.summary.min, a.summary.max) == (b.summary.min, b.summary.max))
}

fn describe(target: &Trace, value: ValueIx) -> String {
    let (item, call) = (&target[value], &target[target[value].call]);
    let (slot, owner) = (&item.slot, if call.name.is_empty() { "the model" } else { &call.name });
    match item.role {
        Role::Input if call.kind == Kind::Optimizer => format!("the gradient of {slot} that the optimizer gets"),
        Role::Input => format!("input {slot} of {owner}"),
        Role::Output if call.kind == Kind::Saved => owner.into(),
        Role::Output => format!("output {slot} of {owner}"),
        Role::Parameter => format!("the weight {}", target.weight_name(value)),
        Role::Buffer => format!("the buffer {}", target.weight_name(value)),
        Role::GradOutput => format!("the gradient of output {slot} of {owner}"),
        Role::GradInput => format!("the gradient of input {slot} of {owner}"),
        Role::ParameterGrad => format!("the gradient of {}", target.weight_name(value)),
        Role::Attribute => format!("{slot} of {owner}"),
    }
}

fn how_it_differs(measured: &Measured, value: ValueIx) -> String {
    let (Some(difference), Some(golden)) = (measured.difference(value), measured.golden_value(value)) else {
        return String::new();
    };
    let item = &measured.target()[value];
    match (difference.relation, item.content().zip(golden.content())) {
        (Relation::NonFinite, Some((ours, theirs))) => {
            let [ours, theirs] = [ours, theirs]
                .map(|c| format!("{} NaN, {} +Inf and {} -Inf", c.summary.nan, c.summary.pos_inf, c.summary.neg_inf));
            if ours == theirs {
                format!("has its {ours} in other places")
            } else {
                format!("has {ours}, and the golden run {theirs}")
            }
        }
        (Relation::Measured, Some((ours, _))) if ours.dtype.is_float() => {
            format!("is off by {}", percent(difference.relative()))
        }
        (Relation::Unequal, Some(_)) => "has another checksum, which is all that the dumps tell".into(),
        (Relation::Measured, Some(_)) => "holds other integers".into(),
        _ => format!("is {}, and in the golden run {}", item.datum, golden.datum),
    }
}

/// What else differs about the suspect call, and may be why.
fn hints(measured: &Measured, judgement: &Judgement, call: CallIx) -> Vec<String> {
    let target = measured.target();
    let stands_out = |value: &ValueIx| match (measured.difference(*value), target[*value].role) {
        (Some(difference), Role::Buffer) => difference.relative() > judgement.ruling(*value).roundoff,
        (Some(difference), Role::Input | Role::Attribute) => {
            difference.relation != Relation::Identical && target[*value].tensor().is_none()
        }
        _ => false,
    };
    let differing = target[call].values.iter().copied().filter(stands_out).take(3);
    let mut hints: Vec<_> = differing
        .map(|value| format!("Also, {} {}", describe(target, value), how_it_differs(measured, value)))
        .collect();
    match measured.alignment.calls.of(TARGET, call).map(|golden| &measured.traces[GOLDEN][golden]) {
        Some(golden) if golden.class != target[call].class => {
            hints.push(format!("It is a {}, and in the golden run a {}", target[call].class, golden.class))
        }
        None if target[call].kind == Kind::Operator => hints.push("The golden run has no such operator there".into()),
        _ => {}
    }
    hints
}
