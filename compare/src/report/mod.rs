//! Answers and rows as people and other programs read them.

mod cells;
mod columns;
mod csv;
mod errors;
pub mod key_data;
pub mod listing;
mod sheets;
pub mod terminal;
mod xlsx;

pub use columns::Table;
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
