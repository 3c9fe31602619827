//! `batcher-mcp`: queues small LLM prompts, sends many as one request, and hands back each answer.

mod child;
mod commands;
mod documents;
mod failure;
mod http;
mod input;
mod monitor;
mod results;
mod rows;
mod schedule;
mod service;
mod tools;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use llm_batcher_base::places;
use llm_batcher_base::snapshot::Launch;
use llm_batcher_core::internal::{Setup, WORKER_COMMAND, run_worker};
use llm_batcher_mcp_kit::Locations;

/// Sends many small LLM prompts as few requests. Without a command, serves MCP over stdio.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    locations: Locations,
    /// A folder that tools and templates may use; may be repeated
    #[arg(long = "root", value_name = "DIR", global = true)]
    roots: Vec<String>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Answers a file of prompts or rows, or a folder of documents
    Run(Box<commands::run::Args>),
    /// Lists recent and running jobs; shows, cancels, retries or resumes one
    Jobs(commands::jobs::Args),
    /// Copies the data directory to a new folder, also while it is in use
    Backup { dir: PathBuf },
    /// Copies the data directory into the PostgreSQL database, and checks the copy
    CopyToDatabase,
    /// Validates the configuration, tries the store and each provider, and lists the schedules
    Check,
    /// Prints a host's configuration for both servers, with absolute paths and no key
    HostConfig {
        host: commands::host_config::Host,
        /// Print only Claude Code's hooks, which belong in another file
        #[arg(long)]
        hooks: bool,
    },
    /// Stays up without a host, runs the schedules, and can serve a team over HTTP
    Serve {
        /// Also serve MCP at /mcp, the vendors' APIs at /v1 and POST /llm/batch, at an address such as 127.0.0.1:8080
        #[arg(long, value_name = "ADDR")]
        listen: Option<String>,
    },
}

/// The configuration or the input is bad, and nothing was sent.
const BAD_INPUT: u8 = 2;

fn main() -> ExitCode {
    // Not a command for people, and it needs neither a configuration nor a runtime.
    if std::env::args_os().nth(1).is_some_and(|command| command == WORKER_COMMAND) {
        return run_worker(documents::read);
    }
    let cli = Cli::parse();
    llm_batcher_mcp_kit::run(async {
        start(cli).await.unwrap_or_else(|error| {
            commands::tell(format_args!("batcher-mcp: {error}"));
            ExitCode::from(BAD_INPUT)
        })
    })
}

/// On Linux, a path that still leads to this very program after an upgrade has replaced its file.
fn own_program() -> Option<PathBuf> {
    let running = PathBuf::from("/proc/self/exe");
    if cfg!(target_os = "linux") && running.exists() {
        return Some(running);
    }
    std::env::current_exe().ok()
}

async fn start(cli: Cli) -> Result<ExitCode, failure::Failure> {
    let (mut config, data_dir) = cli.locations.load()?;
    let roots: Vec<_> =
        cli.roots.iter().filter(|root| places::is_set(root)).map(PathBuf::from).collect();
    config.roots.extend(roots.clone());
    let setup = Setup {
        launch: Launch::new(config.file.as_deref(), &roots),
        has_monitor: monitor::locate().is_some(),
        render_worker: own_program(),
        ..Setup::new(config, &data_dir)?
    };
    match cli.command {
        None => commands::stdio::serve(setup).await,
        Some(Command::Run(args)) => commands::run::run(setup, *args).await,
        Some(Command::Jobs(args)) => commands::jobs::jobs(setup, args).await,
        Some(Command::Backup { dir }) => commands::backup::backup(setup.location, &dir).await,
        Some(Command::CopyToDatabase) => commands::copy::copy_to_database(setup).await,
        Some(Command::Check) => commands::check::check(setup).await,
        Some(Command::HostConfig { host, hooks }) => {
            commands::host_config::host_config(&setup, &cli.roots, host, hooks)
        }
        Some(Command::Serve { listen }) => commands::serve::serve(setup, listen).await,
    }
}
