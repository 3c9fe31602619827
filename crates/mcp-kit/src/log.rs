//! The log, on stderr: as text, or as a line of JSON for each entry.

use std::fmt::Display;
use std::io::{self, Write};

use llm_batcher_base::places;
use llm_batcher_base::terminal::inert;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const FORMAT: &str = "BATCHER_LOG_FORMAT";
/// Its entries show at every level.
const ANNOUNCEMENT: &str = "announcement";

/// At the level in `BATCHER_LOG`.
pub(crate) fn start() {
    let wanted = places::variable("BATCHER_LOG").map(|level| level.parse::<LevelFilter>().ok());
    let level = wanted.flatten().unwrap_or(LevelFilter::WARN);
    // Libraries log whole messages and headers when verbose, and those hold prompts and keys.
    let targets = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("rmcp", level.min(LevelFilter::ERROR))
        .with_target(ANNOUNCEMENT, LevelFilter::INFO)
        .with_targets(
            ["llm_batcher", "batcher_mcp", "health_monitor_mcp"].map(|ours| (ours, level)),
        );
    let stderr = tracing_subscriber::fmt::layer()
        .with_writer(|| InertStderr)
        .with_target(false)
        // It would report a closed stderr with `eprintln!`, which panics.
        .log_internal_errors(false);
    let stderr = if is_json() { stderr.json().flatten_event(true).boxed() } else { stderr.boxed() };
    let _ = tracing_subscriber::registry().with(stderr).with(targets).try_init();
    if wanted == Some(None) {
        tracing::warn!("BATCHER_LOG is ignored; set it to off, error, warn, info, debug or trace");
    }
    if places::variable(FORMAT).is_some_and(|it| !is_json() && !it.eq_ignore_ascii_case("text")) {
        tracing::warn!("{FORMAT} is ignored; set it to text or json");
    }
}

/// Entries quote providers and callers. Each is written whole, so no character is split.
struct InertStderr;

impl Write for InertStderr {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(inert(&String::from_utf8_lossy(entry)).as_bytes())?;
        Ok(entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

fn is_json() -> bool {
    places::variable(FORMAT).is_some_and(|format| format.eq_ignore_ascii_case("json"))
}

/// Says what a server's operator is always told: as a plain line, unless the log is JSON.
pub fn announce(line: impl Display) {
    if is_json() {
        tracing::info!(target: ANNOUNCEMENT, "{line}");
    } else {
        let _ = writeln!(io::stderr(), "{}", inert(&line.to_string()));
    }
}
