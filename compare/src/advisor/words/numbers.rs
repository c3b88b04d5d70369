//! Single values in words.

use tensortap_format::entry::Role;

use crate::model::{Trace, ValueIx, magnitude};

/// To four digits.
pub fn number(number: f64) -> String {
    if number == 0.0 || (1e-3..1e5).contains(&number.abs()) {
        let decimals = if number == 0.0 { 0.0 } else { (3.0 - number.abs().log10().floor()).max(0.0) };
        let scale = 10f64.powf(decimals);
        ((number * scale).round() / scale).to_string()
    } else {
        format!("{number:.2e}")
    }
}

pub fn label(trace: &Trace, value: ValueIx) -> String {
    let slot = &trace[value].slot;
    match trace[value].role {
        Role::GradOutput => format!("gradient of output {slot}"),
        Role::GradInput => format!("gradient of input {slot}"),
        Role::ParameterGrad => format!("gradient of {slot}"),
        Role::Parameter => format!("parameter {slot}"),
        Role::Buffer => format!("buffer {slot}"),
        role => format!("{} {slot}", if role.is_result() { "output" } else { "input" }),
    }
}

/// Its non-finite numbers, or else its largest.
pub fn faults(trace: &Trace, value: ValueIx) -> String {
    let Some(summary) = trace[value].content().map(|content| &content.summary) else {
        return trace[value].datum.to_string();
    };
    let counts = [(summary.nan, "NaN"), (summary.pos_inf, "+Inf"), (summary.neg_inf, "-Inf")];
    // Without a sketch the summary is another tool's, which does not count.
    let spelled =
        |(count, name): (u64, &str)| if summary.sketch.is_some() { format!("{count} {name}") } else { name.into() };
    let parts: Vec<_> = counts.into_iter().filter(|&(count, _)| count > 0).map(spelled).collect();
    if parts.is_empty() { format!("values up to {}", number(magnitude(summary))) } else { parts.join(" and ") }
}

pub fn described(trace: &Trace, value: ValueIx) -> String {
    let mut parts = vec![trace[value].datum.to_string()];
    if let Some(summary) = trace[value].content().map(|content| &content.summary) {
        let ends = [("min", summary.min), ("max", summary.max)];
        parts.extend(
            ends.iter().filter(|(_, end)| end.is_finite()).map(|(name, end)| format!("{name} {}", number(*end))),
        );
        parts.extend((summary.non_finite() > 0).then(|| faults(trace, value)));
    }
    parts.join(", ")
}
