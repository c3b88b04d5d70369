//! Level L2: the inputs and outputs of CANN's operators.
//!
//! `libnnopbase.so` asks `libascend_dump.so` whether dumping is on, and then hands it each operator's tensors. A
//! preloaded library stands between the two: that is the [`seam`]. Where it cannot, CANN's official dump is switched
//! on and its files are taken through a callback. [`route`] chooses, and [`window`] follows the session's steps.

mod callback;
mod dump_file;
mod operators;
mod plans;
pub mod route;
pub mod seam;
mod view;
pub mod window;

pub const DUMP_LIBRARY: &[&str] = &["libascend_dump.so"];
pub const OPERATOR_LIBRARY: &[&str] = &["libnnopbase.so"];
