//! One line on stderr for each message, filtered by `TENSORTAP_LOG`.

use std::fmt::{Debug, Write as _};
use std::fs::File;
use std::io::Write as _;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::Once;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let filter = std::env::var("TENSORTAP_LOG").ok().and_then(|filter| filter.parse::<Targets>().ok());
        let filter = filter.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
        _ = tracing_subscriber::registry().with(Lines).with(filter).try_init();
    });
}

/// tracing's own formatter has a thread-local buffer, and panics in an exit handler, where that is gone.
struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        let mut line = format!("tensortap: {level}");
        event.record(&mut |_: &Field, message: &dyn Debug| _ = write!(line, "{message:?}"));
        // A name from the program must not reach the terminal as an escape sequence.
        let line = line.replace(|c: char| c.is_control() && !c.is_whitespace(), "\u{fffd}") + "\n";
        // Not `io::stderr`, whose lock a forked child may find held.
        // SAFETY: the descriptor is only written to, and is never closed.
        _ = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) }).write_all(line.as_bytes());
    }
}
