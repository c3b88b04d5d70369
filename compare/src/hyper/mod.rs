//! verl's hyperparameters, read back from its log: `locate` finds the last printed config and `reassemble` puts it
//! together. `differences` compares two, and `verify` holds one against `rules`.

mod config;
mod differences;
mod leaves;
mod locate;
mod reassemble;
pub mod report;
mod rules;
mod start;
mod verify;

pub use config::Config;
pub use differences::compare;
pub use rules::Rule;
pub use verify::{Outcome, verify};
