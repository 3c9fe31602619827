//! One module for each thing that the program can be asked to do.

pub mod backup;
pub mod check;
pub mod copy;
pub mod host_config;
pub mod jobs;
pub mod run;
pub mod serve;
pub mod stdio;

use std::fmt::Display;
use std::io::Write;

use llm_batcher_base::terminal::inert;

/// Writes a line to stderr, which may quote anyone. Unlike `eprintln!`, it does not panic when nobody is reading.
pub fn tell(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", inert(&line.to_string()));
}

/// Writes a line to stdout, likewise.
fn print(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{}", inert(&line.to_string()));
}
