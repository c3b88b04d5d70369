//! One line on stderr for each message, filtered by `TENSORTAP_LOG`.

use std::sync::Once;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let filter = std::env::var("TENSORTAP_LOG").ok().and_then(|filter| filter.parse::<Targets>().ok());
        let lines = tracing_subscriber::fmt::layer().event_format(Line).with_writer(std::io::stderr);
        let filter = filter.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
        _ = tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(filter).try_init();
    });
}

struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Line {
    fn format_event(&self, context: &FmtContext<S, N>, mut out: Writer, event: &Event) -> std::fmt::Result {
        let level = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        write!(out, "tensortap: {level}")?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}
