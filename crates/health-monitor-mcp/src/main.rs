//! The monitor: keeps what batchers report, and tells hosts and people what batching saved.

mod alerts;
mod dashboard;
mod health;
mod histogram;
mod history;
mod job_pages;
mod metrics;
mod monitor;
mod paths;
mod present;
mod prometheus;
mod record;
mod report;
mod store;
mod tally;
mod timeline;
mod tools;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use llm_batcher_base::config::{Config, Limits, Timeline};
use llm_batcher_base::places;
use llm_batcher_base::terminal::{inert, printable};
use llm_batcher_mcp_kit::http::Listener;
use llm_batcher_mcp_kit::{Locations, Reloader, run, serve_stdio};
use llm_batcher_store::Location;

use crate::metrics::{Scope, Summary};
use crate::monitor::Monitor;
use crate::paths::Paths;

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
        /// Only this group; "" for the tasks without one
        #[arg(long)]
        group: Option<String>,
        /// Only this job, with its failures by cause. `batcher-mcp jobs` lists the IDs
        #[arg(long, value_name = "ID", conflicts_with_all = ["timeframe", "group"])]
        job: Option<String>,
    },
    /// Adds Claude Code's hook payloads or an ACP stream from stdin to the timeline. Always exits 0
    Record(record::Options),
    /// Serves the dashboard, its JSON API and Prometheus metrics
    Serve {
        /// HOST:PORT, or a port on loopback; port 0 picks a free one
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9930")]
        listen: String,
    },
}

fn main() -> ExitCode {
    let Cli { locations, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        // To Claude Code, a hook that exits 2 forbids the tool call.
        Err(mistake) if std::env::args_os().any(|argument| argument == "record") => {
            let _ = mistake.print();
            return ExitCode::SUCCESS;
        }
        Err(mistake) => mistake.exit(),
    };
    if let Some(Command::Record(options)) = command {
        // It needs only the `database`, so that no mistake elsewhere in the file can cost it a call.
        return match locations
            .data_dir()
            .and_then(|dir| Location::configured(&locations.database(), &dir))
        {
            Ok(location) => run(async {
                record::record(
                    &Monitor::new(location, &Timeline::default(), Paths::default()),
                    options,
                )
                .await;
                ExitCode::SUCCESS
            }),
            Err(mistake) => fail(mistake, 0),
        };
    }
    let (config, data_dir) = match locations.load() {
        Ok(found) => found,
        Err(mistake) => return fail(mistake, 2),
    };
    let monitor = match Location::configured(&config.database, &data_dir) {
        Ok(location) => Monitor::new(
            location,
            &config.timeline,
            Paths { data_dir: Some(data_dir), config_file: config.file.clone() },
        ),
        Err(mistake) => return fail(mistake, 2),
    };
    run(async {
        match command {
            Some(Command::Report { json, scope, group, job }) => {
                match report(&monitor, scope, group, job).await {
                    Ok(summary) => print_report(&summary, json),
                    Err(error) => fail(error, 1),
                }
            }
            Some(Command::Serve { listen }) => serve_dashboard(monitor, &listen, &config).await,
            Some(Command::Record(_)) | None => serve_tools(monitor, config.limits).await,
        }
    })
}

async fn serve_tools(monitor: Monitor, limits: Limits) -> ExitCode {
    // A limit meant for hosts must not block a batcher's outbox for good.
    let least = match places::variable(places::STARTED_BY_BATCHER) {
        Some(_) => Limits::default().max_message_bytes,
        None => limits.max_message_bytes,
    };
    serve_stdio(Arc::new(monitor), limits.max_message_bytes.max(least).get()).await;
    ExitCode::SUCCESS
}

async fn serve_dashboard(monitor: Monitor, address: &str, config: &Config) -> ExitCode {
    let reloader = Reloader::listen();
    let listener = match Listener::bind(address, config).await {
        Ok(listener) => listener,
        Err(mistake) => return fail(mistake, 2),
    };
    let reloads = reloader.run(config.file.as_deref(), Some(listener.admissions()), drop);
    tokio::select! {
        () = dashboard::serve(listener, monitor) => ExitCode::SUCCESS,
        never = reloads => match never {},
    }
}

async fn report(
    monitor: &Monitor,
    scope: Scope,
    group: Option<String>,
    job: Option<String>,
) -> Result<Summary, String> {
    let Some(id) = job else {
        return monitor.summarise(scope, group).await.map_err(|error| error.to_string());
    };
    let unknown = format!(
        "no job `{}` is recorded; `batcher-mcp jobs` lists the IDs, with the same --data-dir",
        printable(&id, 60)
    );
    let job = monitor.job(scope, id).await.map_err(|error| error.to_string())?;
    job.map(Summary::of_job).ok_or(unknown)
}

fn print_report(summary: &Summary, json: bool) -> ExitCode {
    let text =
        if json { format!("{:#}\n", serde_json::json!(summary)) } else { report::render(summary) };
    match io::stdout().write_all(inert(&text).as_bytes()) {
        // A reader such as `head` may leave once it has enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            fail(format_args!("cannot write the report: {error}; send it elsewhere"), 1)
        }
        _ => ExitCode::SUCCESS,
    }
}

fn fail(message: impl Display, code: u8) -> ExitCode {
    let _ = writeln!(io::stderr(), "error: {}", inert(&message.to_string()));
    code.into()
}
