//! Attention masks are filled with -inf or with their dtype's lowest number. Which of those it is means nothing.

use tensortap_format::DType;
use tensortap_format::entry::Content;
use tensortap_format::summary::Summary;

/// Programs that avoid -inf use fills from here down.
const HIGHEST_FILL: f64 = -1e4;

/// A float at or below this is its dtype's lowest number, or half of that.
pub fn end_of_range(dtype: DType) -> Option<f64> {
    dtype.float_limits().map(|limits| -0.49 * limits.largest)
}

/// As the other elements of a mask are by its fill.
pub fn is_dwarfed_by_its_least(summary: &Summary) -> bool {
    summary.max < -summary.min / 16.0
}

/// For two tensors that both hold a fill, the number on each side at or below which an element is one.
pub fn limits(contents: [&Content; 2]) -> Option<[f64; 2]> {
    let is_at_the_end = |content: &Content| {
        content.summary.neg_inf > 0 || end_of_range(content.dtype).is_some_and(|end| content.summary.min <= end)
    };
    let limit = |content: &Content| match &content.summary {
        summary if summary.nan > 0 || summary.pos_inf > 0 => None,
        summary if summary.min <= HIGHEST_FILL && is_dwarfed_by_its_least(summary) => Some(summary.min / 2.0),
        summary => (summary.neg_inf > 0).then_some(f64::MIN),
    };
    contents.into_iter().any(is_at_the_end).then_some([limit(contents[0])?, limit(contents[1])?])
}

/// The fill, if it is finite.
pub fn finite_fill(limit: f64) -> Option<f64> {
    (limit != f64::MIN).then_some(2.0 * limit)
}

/// How many elements are filled, as far as a summary tells.
pub fn filled(content: &Content, limit: f64) -> f64 {
    content.summary.neg_inf as f64 + finite_fill(limit).map_or(0.0, |fill| (content.summary.norm / fill).powi(2))
}
