//! `host-config`: prints what a host needs to start both servers as this shell would.

mod hooks;
mod host;
mod server;

use std::process::ExitCode;

pub use host::Host;
use llm_batcher_core::internal::Setup;
use server::Server;

use super::{print, tell};
use crate::failure::Failure;

/// Only the configuration goes to stdout, so that it can be piped into a file.
pub fn host_config(
    setup: &Setup,
    roots: &[String],
    host: Host,
    only_hooks: bool,
) -> Result<ExitCode, Failure> {
    let servers = Server::both(setup, roots)?;
    let hooks = (host == Host::ClaudeCode)
        .then(|| hooks::settings(&servers[1], setup.location.spans_machines()));
    if only_hooks {
        print(hooks.ok_or("only claude-code has hooks; leave --hooks out")?);
        tell(format_args!("\nAdd this to {}.", hooks::FILE));
        return Ok(ExitCode::SUCCESS);
    }
    print(host.configuration(&servers));

    tell(format_args!("\nAdd this to {}, then restart the host.", host.file()));
    for key in &servers[0].keys {
        tell(host.how_to_pass(key));
    }
    if let Some(file) = setup.config.file.as_ref().filter(|_| !setup.config.providers.is_empty()) {
        tell(format_args!("The servers read their providers from {}.", file.display()));
    } else if let Err(problem) = setup.endpoints.get(None) {
        tell(format_args!("Settle this first, and run this command again: {problem}"));
    } else {
        tell("A host passes on few variables, so the provider is copied from this shell's.");
    }
    if let Some(hooks) = hooks {
        tell(format_args!(
            "\nTo see Claude Code's own tool calls on the timeline, add this to {}:\n{hooks}",
            hooks::FILE
        ));
    }
    Ok(ExitCode::SUCCESS)
}
