//! What follows from summaries alone.

use std::sync::Arc;

use tensortap_format::summary::Summary;

use super::Numbers;

/// The largest of any finite element.
pub fn magnitude(summary: &Summary) -> f64 {
    summary.max.max(-summary.min)
}

/// Max, min, mean and norm over all elements, finite or not, as torch and msprobe give them.
pub fn plain_statistics(summary: &Summary) -> [Option<f64>; 4] {
    let (above, below) = (summary.pos_inf > 0, summary.neg_inf > 0);
    if summary.nan > 0 {
        return [Some(f64::NAN); 4];
    }
    if !above && !below {
        return [summary.max, summary.min, summary.mean, summary.norm]
            .map(|number| Some(number).filter(|n| !n.is_nan()));
    }
    let infinity = f64::INFINITY;
    let max = if above { infinity } else { summary.max.max(-infinity) };
    let min = if below { -infinity } else { summary.min.min(infinity) };
    let mean = if above { infinity } else { 0.0 } - if below { infinity } else { 0.0 };
    [max, min, mean, infinity].map(Some)
}

pub(super) fn joined_statistics(parts: &[Arc<Numbers>]) -> Summary {
    let summaries = || parts.iter().map(|part| &part.content.summary);
    let total = |count: fn(&Summary) -> u64| summaries().map(count).fold(0, u64::saturating_add);
    let count = |part: &Arc<Numbers>| part.content.elements() as f64;
    Summary {
        min: summaries().map(|summary| summary.min).fold(f64::NAN, f64::min),
        max: summaries().map(|summary| summary.max).fold(f64::NAN, f64::max),
        mean: parts.iter().map(|part| part.content.summary.mean * count(part)).sum::<f64>()
            / parts.iter().map(count).sum::<f64>(),
        norm: summaries().map(|summary| summary.norm).fold(0.0, f64::hypot),
        nan: total(|summary| summary.nan),
        pos_inf: total(|summary| summary.pos_inf),
        neg_inf: total(|summary| summary.neg_inf),
        hash: None,
        sketch: None,
    }
}
