//! Telling dropout that was seeded differently from a fault.

use tensortap_format::entry::Kind;

use super::judgement::Finding;
use crate::align::TARGET;
use crate::metrics::Measured;
use crate::model::{CallIx, Trace};

const RANDOM_OPERATORS: [&str; 9] =
    ["bernoulli", "dropout", "exponential", "multinomial", "normal", "poisson", "rand", "rrelu", "uniform"];

pub fn draws_random_numbers(operator: &str) -> bool {
    let operator = operator.to_ascii_lowercase();
    RANDOM_OPERATORS.iter().any(|name| operator.contains(name)) && !operator.contains("normaliz")
}

/// Whether the code that made the wrong value draws random numbers, and the two runs did not draw alike.
pub fn explains(measured: &Measured, finding: &Finding) -> bool {
    let Some(call) = finding.maker.call else { return false };
    let calls = [Some(call), measured.alignment.calls.of(TARGET, call)];
    let is_random =
        measured.traces.iter().zip(calls).any(|(trace, call)| call.is_some_and(|call| is_random(trace, call)));
    let [target, golden] = measured.traces.each_ref().map(|trace| trace.facts.get("generator"));
    // Under another layout, the same numbers fall on other elements.
    is_random && (target.is_none() || target != golden || measured.alignment.inferred.was_joined())
}

fn is_random(trace: &Trace, call: CallIx) -> bool {
    let is_random_operator =
        |&child: &CallIx| trace[child].kind == Kind::Operator && draws_random_numbers(&trace[child].name);
    // Other tools' dumps say nothing of the generator, and leave only the class to go by.
    let has_dropout = match trace.facts.get("dropout") {
        Some(paths) => paths.lines().any(|path| path == &*trace[call].name),
        None => !trace.facts.contains_key("generator") && trace[call].class.contains("Dropout"),
    };
    has_dropout || trace[call].children.iter().any(is_random_operator)
}
