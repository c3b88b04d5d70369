//! Why a finding is one.

use serde::Serialize;
use tensortap_format::entry::{Kind, Phase, Role};

use super::Traces;
use super::numbers::{faults, label, number};
use crate::Result;
use crate::advisor::origins::Arrival;
use crate::advisor::place::{Places, is_weight};
use crate::advisor::sizes::{Basis, size_of};
use crate::advisor::spread::Badness;
use crate::advisor::suspects::Suspect;
use crate::advisor::twins::Dissent;
use crate::model::{Datum, Flow, Trace, ValueIx, magnitude};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// An operator, or a module's own code.
    Computation,
    Data,
    Weight,
    /// An optimizer update that the dump does not show.
    Update,
    Hardware,
    Communication,
    MissingRank,
}

pub fn of(suspect: &Suspect, trace: &Trace, value: ValueIx, traces: &mut Traces) -> Result<(Cause, String)> {
    let (name, what) = (&trace[trace[value].call].name, amount(suspect, trace, value));
    let (mut cause, mut reason) = match suspect.arrival {
        _ if suspect.source.is_none() => (Cause::Hardware, String::new()),
        Arrival::Local if trace[value].role.is_result() && trace[trace[value].call].kind != Kind::Saved => {
            (Cause::Computation, computed(suspect, trace, value, &what))
        }
        Arrival::Local if is_weight(trace, value) || trace[value].role == Role::Buffer => {
            weight(suspect, trace, value, &what, traces)?
        }
        Arrival::Local => appeared(trace, value, &what),
        Arrival::SumOverflowed => {
            (Cause::Computation, format!("every rank gives {name} finite values, and their sum overflows: {what}."))
        }
        Arrival::InTransit => {
            (Cause::Communication, format!("nothing bad was sent into {name}, yet it delivers {what}."))
        }
        Arrival::FromAbsent(rank) => {
            let receiver = traces.unit(suspect.at.unit).folder.rank;
            (
                Cause::MissingRank,
                format!(
                    "{name} delivers {what} to rank {receiver}, and no rank in the dump sent that. Capture rank {rank} too."
                ),
            )
        }
    };
    if let Some(writer) = overwritten(trace, value).filter(|_| {
        suspect.dissent.is_none_or(|dissent| dissent.other.unit != dissent.odd.unit) && suspect.source.is_some()
    }) {
        let writer = trace.record_name_of(writer);
        reason += &format!(
            " {writer} left sound values in this memory, and no recorded operator wrote to it since: suspect a custom kernel, a write through .data, or the hardware."
        );
    }
    if let Some(dissent) = suspect.dissent {
        cause = if trace[value].role == Role::Parameter { Cause::Weight } else { Cause::Hardware };
        reason += &dissenting(dissent, trace, traces)?;
    }
    if suspect.skipped_steps > 0 {
        reason += &format!(
            " The loss scaler skipped each of the last {} steps, so the model is not learning.",
            suspect.skipped_steps
        );
    }
    Ok((cause, reason.trim_start().into()))
}

fn amount(suspect: &Suspect, trace: &Trace, value: ValueIx) -> String {
    let excess =
        suspect.source.as_ref().filter(|source| source.badness == Badness::Large).and_then(|source| source.excess);
    let against = excess.map(|excess| {
        let (factor, usual) = (number(excess.factor.into()), number(excess.usual.largest.into()));
        let basis = match excess.usual.basis {
            Basis::Place | Basis::Strangers => "the most that it holds on other ranks or in earlier steps",
            Basis::Arguments => "its largest argument",
            Basis::Product => "the most that its input and weights can give",
            Basis::WeightBefore => "its size before",
        };
        format!(", {factor} times {basis} ({usual})")
    });
    faults(trace, value) + &against.unwrap_or_default()
}

fn computed(suspect: &Suspect, trace: &Trace, value: ValueIx, what: &str) -> String {
    let call = &trace[trace[value].call];
    let who = match (call.kind, trace.phase_of(value)) {
        (Kind::Optimizer, _) => format!("{} gives {}", call.name, trace[value].slot),
        (Kind::Module, Phase::Backward) => {
            format!("the backward of this {} gives the {}", call.class, label(trace, value))
        }
        (Kind::Module, _) => format!("this {} gives", call.class),
        (_, Phase::Backward) => match call.origin.map(|origin| &trace[origin].name) {
            Some(forward) if *forward == call.name => format!("the backward of {forward} gives"),
            Some(forward) => format!("{}, in the backward of {forward}, gives", call.name),
            None => format!("{} gives", call.name),
        },
        _ => format!("{} gives", call.name),
    };
    let before = suspect.source.as_ref().and_then(|source| source.preceded_by);
    let from = match before {
        Some(forward) if trace.phase_of(forward) != trace.phase_of(value) && trace[forward].role.is_result() => {
            let operator = &trace[trace[forward].call].name;
            format!(
                ". {operator} made {} in forward, where they were masked out, but zero times them is NaN.",
                faults(trace, forward)
            )
        }
        Some(_) => ". Nothing was non-finite before it but the -Inf of a mask: a row may be masked entirely.".into(),
        None if call.kind == Kind::Optimizer => " from sound gradients. Level mix records its state too.".into(),
        None if suspect.is_non_finite() => " from finite values.".into(),
        None => ", from values of their usual size.".into(),
    };
    let hint =
        hint(trace, value).filter(|_| before.is_none() && suspect.is_non_finite()).map(|hint| format!(" {hint}."));
    format!("{who} {what}{from}{}", hint.unwrap_or_default())
}

/// What the arguments suggest.
fn hint(trace: &Trace, value: ValueIx) -> Option<String> {
    let (call, content) = (trace[value].call, trace[value].content()?);
    let (limits, dtype) = (content.dtype.float_limits()?, content.dtype);
    let least = |slot: &str| {
        let argument = trace.value_at(call, Role::Input, slot)?;
        match trace[argument].datum {
            Datum::Float(number) => Some(number),
            Datum::Int(number) => Some(number as f64),
            _ => trace[argument].content().map(|content| content.summary.min),
        }
    };
    let update = trace.lineage(call).find(|&outer| trace[outer].kind == Kind::Optimizer);
    let mut settings = update.into_iter().flat_map(|update| trace.values_of(update, Role::Attribute));
    let lost_eps = settings.find_map(|setting| match trace[setting].datum {
        Datum::Float(eps)
            if trace[setting].slot.ends_with("eps") && eps < limits.smallest_normal * limits.unit_roundoff =>
        {
            Some(eps)
        }
        _ => None,
    });
    if let Some(eps) = lost_eps {
        return Some(format!("The optimizer's eps of {eps:e} is zero in {dtype}"));
    }
    let name =
        if trace[call].kind == Kind::Operator { trace[call].name.rsplit('.').next()?.trim_matches('_') } else { "" };
    let arguments = || trace.values_of(call, Role::Input);
    let is_near_the_end = |value: ValueIx| {
        trace[value].content().is_some_and(|content| magnitude(&content.summary) > limits.largest / 64.0)
    };
    let is_forward_math = !trace.is_msprobes() || trace[call].origin.is_none();
    Some(match name {
        "div" | "truediv" | "itruediv" if is_forward_math && least("1") == Some(0.0) => "It divides by zero".into(),
        "log" | "log2" | "log10" | "sqrt" | "rsqrt" | "reciprocal" if is_forward_math && least("0") == Some(0.0) => {
            "Its argument holds zeros".into()
        }
        "log" | "log2" | "log10" | "sqrt" | "rsqrt" if is_forward_math && least("0")? < 0.0 => {
            "Its argument holds negative numbers".into()
        }
        _ if content.summary.nan == 0 && (is_near_the_end(value) || arguments().any(is_near_the_end)) => {
            format!("It overflows {dtype}, which ends at {}", number(limits.largest))
        }
        _ => return None,
    })
}

fn weight(
    suspect: &Suspect,
    trace: &Trace,
    value: ValueIx,
    what: &str,
    traces: &mut Traces,
) -> Result<(Cause, String)> {
    let kind = if trace[value].role == Role::Buffer { "buffer" } else { "weight" };
    let name = if trace[value].role == Role::Input { trace.value_name(value) } else { trace.weight_name(value) };
    let Some(before) = traces.before(suspect.at.unit).next() else {
        return Ok((
            Cause::Weight,
            format!(
                "the {kind} {name} already holds {what} when it is first read: it comes from the checkpoint, or from a step before the dump."
            ),
        ));
    };
    let (step, earlier) = (traces.unit(before).step, traces.read(before)?);
    let then = Places::of(&earlier).find(Places::of(trace).at(value)).map(|then| Badness::of(&earlier[then]).is_none());
    let has_update = earlier.calls.iter().any(|call| call.phase == Phase::Optimizer);
    Ok(match (suspect.bad_weights, then) {
        (Some(count), Some(true)) if !has_update && step.0 + 1 == traces.unit(suspect.at.unit).step.0 => {
            let reason = format!(
                "{count} weights that were sound in step {step} are bad in the next, {name} with {what}, and no gradient was bad. The update is not in the dump."
            );
            (Cause::Update, reason)
        }
        (_, Some(true)) => (
            Cause::Weight,
            format!(
                "the {kind} {name} holds {what} when it is read. It was sound in step {step}, and no recorded update made it so."
            ),
        ),
        _ => (Cause::Weight, format!("the {kind} {name} holds {what} when it is read.")),
    })
}

fn appeared(trace: &Trace, value: ValueIx, what: &str) -> (Cause, String) {
    let (call, own) =
        (&trace[trace[value].call], format!("{} of {}", label(trace, value), trace.record_name_of(value)));
    let is_first = trace.calls.iter().all(|other| !other.is_boundary() || other.began >= call.began);
    match (call.parent, trace.phase_of(value)) {
        (_, Phase::Optimizer) => (
            Cause::Data,
            format!(
                "{own} already holds {what}: it is the optimizer's state from an earlier step, or a gradient that was changed after backward."
            ),
        ),
        (None, Phase::Forward) if is_first => {
            (Cause::Data, format!("{own} already holds {what}: it came in with the batch."))
        }
        (None, Phase::Forward) => (
            Cause::Data,
            format!(
                "{own} already holds {what}: it came in with the batch, or from code outside the recorded modules."
            ),
        ),
        (None, _) => (
            Cause::Computation,
            format!("{own} holds {what}: it comes from code outside the recorded modules, such as the loss."),
        ),
        (Some(_), _) if call.kind == Kind::Operator && !trace.is_msprobes() => (
            Cause::Computation,
            format!(
                "{own} holds {what} that no operator wrote: it is memory that was never written, state from an earlier step, or a custom kernel's result."
            ),
        ),
        (Some(_), _) => (
            Cause::Computation,
            format!(
                "{own} holds {what}, and nothing before it does: this module's own code, between the recorded calls, made it."
            ),
        ),
    }
}

/// The operator's result that last showed the same memory, if it was sound there.
fn overwritten(trace: &Trace, value: ValueIx) -> Option<ValueIx> {
    let is_handed_on = !trace[value].role.is_result() || trace[trace[value].call].is_boundary();
    let writer = Flow::of(trace).writer(value).filter(|_| is_handed_on)?;
    let (then, now) = (trace[writer].content()?, trace[value].content()?);
    (then.elements() == now.elements() && size_of(then).is_some() && size_of(then) != size_of(now)).then_some(writer)
}

fn dissenting(dissent: Dissent, trace: &Trace, traces: &mut Traces) -> Result<String> {
    let (other, rank) = (traces.holding(dissent.other)?, traces.unit(dissent.other.unit).folder.rank);
    let (odd, call) = (dissent.odd.value, &trace[trace[dissent.odd.value].call]);
    let others = if dissent.agreeing > 1 {
        format!("rank {rank} and {} more", dissent.agreeing - 1)
    } else {
        format!("rank {rank}")
    };
    let sizes = format!("{} here, {} there", faults(trace, odd), faults(&other, dissent.other.value));
    let name = trace.record_name_of(odd);
    Ok(match call.kind {
        Kind::Collective
            if trace[odd].role.is_result()
                && ["all_to_all", "reduce_scatter"].iter().any(|own| call.name.contains(own)) =>
        {
            let what = if dissent.agreeing > 0 {
                format!("this rank holds {}, more than all that was sent can give", faults(trace, odd))
            } else {
                "what the ranks hold does not add up to what they sent".into()
            };
            format!(" After {name} {what}: suspect a card or a link.")
        }
        _ if dissent.other.unit == dissent.odd.unit => {
            let writer = trace.record_name(trace[dissent.other.value].call, tensortap_format::Section::Call);
            format!(
                " One element changed in memory after {writer} wrote it and before {name} showed it ({sizes}), and no recorded operator wrote to it since: suspect this card, or a custom kernel."
            )
        }
        _ if trace[odd].role == Role::Input && call.kind != Kind::Collective
            || call.kind == Kind::Collective && !trace[odd].role.is_result() =>
        {
            format!(
                " The {} of {name} differs from its replicas on {others} ({sizes}): it changed after it was shared, so suspect this card's memory.",
                label(trace, odd)
            )
        }
        Kind::Collective if call.name.contains("recv") || call.name.contains("broadcast") => {
            format!(
                " {name} received other data than rank {rank} sent ({sizes}): suspect the link, or the memory of either card."
            )
        }
        Kind::Collective => {
            format!(" After {name} this rank holds other data than {others} ({sizes}): suspect this card or its link.")
        }
        _ if trace[odd].role == Role::Parameter => {
            format!(
                " The weight {} differs from its replicas on {others} ({sizes}): it missed an update, or this card's memory failed.",
                trace.weight_name(odd)
            )
        }
        _ => format!(" For the same inputs, {name} gives another result on {others} ({sizes}): suspect this card."),
    })
}
