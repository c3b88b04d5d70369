//! msprobe's error columns, with its special cases and its rounding.

use tensortap_format::entry::Content;

use super::cells::{ABSENT, Cell};
use crate::metrics::{Difference, Elementwise, Relation};

const SAME: [Cell; 2] = [Cell::Number(0.0), Cell::Number(0.0)];

/// The difference and the relative error of one statistic of a paired value.
pub fn statistic_errors<'a>(target: &Cell, golden: &Cell) -> [Cell<'a>; 2] {
    let both = |word| [Cell::Word(word), Cell::Word(word)];
    match (target.number(), golden.number()) {
        _ if *target == ABSENT || *golden == ABSENT => [ABSENT; 2],
        _ if target == golden => SAME,
        (Some(a), Some(b)) if a.is_nan() && b.is_nan() => SAME,
        (Some(a), Some(b)) if a.is_nan() || b.is_nan() => both("Nan"),
        (Some(a), Some(b)) if a.is_infinite() || b.is_infinite() => both(if a > b { "inf" } else { "-inf" }),
        (Some(a), Some(0.0)) => [Cell::Number(a), Cell::Word("inf")],
        (Some(a), Some(b)) => [Cell::Number(a - b), Cell::Percent(((a - b) / b).abs() * 100.0)],
        _ => both("Diff"),
    }
}

pub fn tensor_errors<'a>(content: Option<&Content>, difference: Option<&Difference>) -> [Cell<'a>; 6] {
    let rounded = |number: f64, decimals: i32| {
        let scaled = number * 10f64.powi(decimals);
        Cell::Number(if scaled.abs() < 2f64.powi(52) { scaled.round() / 10f64.powi(decimals) } else { number })
    };
    let word = match difference {
        None | Some(Difference { relation: Relation::NonFinite, .. }) => "N/A",
        Some(Difference { relation: Relation::ShapesDiffer, .. }) => "shape unmatched",
        _ => "unsupported",
    };
    let measured = difference
        .and_then(|difference| difference.elementwise)
        .filter(|all| all.count > 0 && all.non_finite_mismatches == 0);
    let Some(all @ Elementwise { count, .. }) = measured else { return std::array::from_fn(|_| Cell::Word(word)) };
    let (max_absolute, max_relative) = (rounded(all.max_absolute, 12), rounded(all.max_relative, 12));
    if content.is_some_and(|content| content.elements() == 1) {
        let unsupported = || Cell::Word("unsupported");
        return [unsupported(), unsupported(), max_absolute, max_relative, unsupported(), unsupported()];
    }
    let norms = [all.target_squares, all.golden_squares].map(f64::sqrt);
    let cosine = match (norms.map(|norm| norm <= f64::EPSILON), all.dot / norms[0] / norms[1]) {
        ([true, true], _) => Cell::Number(1.0),
        ([false, false], cosine) => rounded(cosine, if cosine > 0.9999 { 6 } else { 12 }),
        _ => Cell::Word("Nan"),
    };
    let share = |within: u64| rounded(within as f64 / count as f64, 12);
    let distance = Cell::Number(all.error_squares.sqrt());
    [cosine, distance, max_absolute, max_relative, share(all.within_thousandth), share(all.within_five_thousandths)]
}
