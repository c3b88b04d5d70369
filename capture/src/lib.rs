//! The runtime that lives inside the host program.
//!
//! A hook tells a [`Session`] about calls and their values. The session filters them, summarises or
//! copies each tensor before it returns, and queues the result for a thread that writes the files.
//! A failure to capture is logged and marked in the dump; it never reaches the host.

mod claim;
pub mod config;
mod content;
mod course;
pub mod device;
mod fork;
mod memo;
mod payloads;
mod queue;
mod risk;
mod select;
mod session;
mod step;
mod symbols;
pub mod wire;
mod workers;
mod writer;

pub use course::Tokens;
pub use select::{CallHandle, matches as name_matches};
pub use session::Session;
pub use step::CallSpec;
pub use symbols::Symbols;
pub use writer::private::write_file;
