//! Deciding where two runs really part: the first place whose error is explained neither by the error
//! that came in nor by rounding. `docs/compare.md` gives the rules and their reasons.

mod allowance;
mod answer;
mod blame;
mod coverage;
mod graphs;
mod judge;
mod judgement;
mod levels;
mod noise;
mod notes;
mod operators;
mod optimizer;
mod quantised;
mod randomness;
mod ranking;
mod reason;
mod refine;
mod remarks;
mod suspects;
mod tokens;
mod weights;

pub use answer::{Answer, Culprit, Part, Verdict};
pub use blame::maker;
pub use graphs::Graphs;
pub use judge::{History, judge};
pub use judgement::{Cause, Judgement, Sensitivity, Standing};
pub use noise::{measured_tolerance, tolerance};
pub use randomness::draws_random_numbers;
pub use ranking::Ranked;
