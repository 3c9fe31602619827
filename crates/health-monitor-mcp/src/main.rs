//! The monitor: keeps what batchers report, and tells hosts and people what batching saved.

mod histogram;
mod metrics;
mod monitor;
mod report;
mod store;
mod tally;
mod tools;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use llm_batcher_base::config::Limits;
use llm_batcher_base::places;
use llm_batcher_mcp_kit::{Locations, run, serve_stdio};

use crate::metrics::Scope;
use crate::monitor::Monitor;

/// Shows what batching saved. Without a command, serves MCP over stdio.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    locations: Locations,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Prints each company's tasks, requests, tokens and savings
    Report {
        /// Print JSON in place of a table
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        scope: Scope,
    },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let (config, data_dir) = match cli.locations.load() {
        Ok(found) => found,
        Err(mistake) => return fail(mistake, 2),
    };
    let monitor = Monitor::new(&data_dir);
    run(async {
        match cli.command {
            Some(Command::Report { json, scope }) => print_report(&monitor, scope, json).await,
            None => {
                // A limit meant for hosts must not block a batcher's outbox for good.
                let least = match places::variable(places::STARTED_BY_BATCHER) {
                    Some(_) => Limits::default().max_message_bytes,
                    None => config.limits.max_message_bytes,
                };
                serve_stdio(Arc::new(monitor), config.limits.max_message_bytes.max(least).get())
                    .await;
                ExitCode::SUCCESS
            }
        }
    })
}

async fn print_report(monitor: &Monitor, scope: Scope, json: bool) -> ExitCode {
    let text = match monitor.summarise(scope.clone()).await {
        Ok(summary) if json => format!("{:#}\n", serde_json::json!(summary)),
        Ok(summary) => report::render(&summary, &scope),
        Err(error) => return fail(error, 1),
    };
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` may leave once it has enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            fail(format_args!("cannot write the report: {error}; send it elsewhere"), 1)
        }
        _ => ExitCode::SUCCESS,
    }
}

fn fail(message: impl Display, code: u8) -> ExitCode {
    let _ = writeln!(io::stderr(), "error: {message}");
    code.into()
}
