//! The reports of msit and msprobe on ATB models, as views of the one metrics pass. Each is one file for all ranks.

mod msit;
mod msprobe;

use super::cells::Cell;
use super::columns::{Grade, Table};
use crate::read::Unit;
pub use msit::{Level, metrics as msit_metrics};

/// Whose report is wanted.
#[derive(Clone, Copy)]
pub enum Report {
    Msit { level: Level, of_statistics: bool },
    Msprobe,
}

/// What a file is called and what it begins with.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Form {
    pub stem: &'static str,
    pub is_workbook: bool,
    pub headers: Vec<String>,
}

pub type Rows = Vec<(Vec<Cell<'static>>, Grade)>;

impl Report {
    /// The form that there is even if no row is.
    pub fn fixed_form(self) -> Option<Form> {
        match self {
            Self::Msit { of_statistics, .. } => Some(msit::form(of_statistics)),
            Self::Msprobe => None,
        }
    }

    pub fn of(self, table: &Table, units: [&Unit; 2]) -> (Form, Rows) {
        match self {
            Self::Msit { level, of_statistics } => {
                (msit::form(of_statistics), msit::rows(table, units, level, of_statistics))
            }
            Self::Msprobe => (msprobe::form(table.mode()), msprobe::rows(table, units)),
        }
    }
}

fn text(text: impl ToString) -> Cell<'static> {
    Cell::Text(text.to_string().into())
}
