//! The per-step metrics of two logs. `read` finds them, with `lines` for verl and Megatron and `trainer` for Hugging
//! Face; `pair` lines up their steps, and `analysis` says where they part.

mod analysis;
mod caveats;
mod lines;
mod names;
mod pair;
mod read;
pub mod report;
mod series;
mod trainer;

pub use analysis::{Analysis, Metric, Options, Verdict, analyse};
pub use pair::{Pair, Tolerance};
pub use read::read_both;
pub use series::Point;
