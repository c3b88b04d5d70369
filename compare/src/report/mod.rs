//! Answers and rows as people and other programs read them.

pub mod advice;
pub mod atb;
pub mod cells;
mod columns;
pub mod csv;
mod errors;
pub mod file;
pub mod html;
mod json_listing;
pub mod key_data;
pub mod listing;
mod sheets;
pub mod terminal;
mod xlsx;

pub use columns::Table;
pub use json_listing::{JsonListing, Listed};
pub use sheets::{Format, Sheets};
pub use xlsx::MAX_SHEET_ROWS;

/// A relative error, to two or three digits.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0".into(),
        percent if !(0.01..1e5).contains(&percent) => format!("{share:.1e}"),
        percent if percent < 1.0 => format!("{percent:.2} %"),
        percent if percent < 10.0 => format!("{percent:.1} %"),
        percent => format!("{percent:.0} %"),
    }
}

/// `rank 2`, or `ranks 0-3, 7`.
pub fn ranges(noun: &str, numbers: impl IntoIterator<Item = u64>) -> String {
    const MAX_RANGES: usize = 8;
    let numbers: Vec<_> = numbers.into_iter().collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] if run.len() > 2 => format!("{first}-{last}"),
        _ => run.iter().map(u64::to_string).collect::<Vec<_>>().join(", "),
    });
    let mut runs: Vec<_> = runs.collect();
    if runs.len() > MAX_RANGES {
        runs.splice(MAX_RANGES.., [format!("and more, {} in all", numbers.len())]);
    }
    format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, runs.join(", "))
}
