//! The environment of the programs that the batcher starts.

use llm_batcher_base::config::{Config, Provider};
use llm_batcher_base::places::STARTED_BY_BATCHER;
use tokio::process::Command;

/// The program gets no provider's key and no company's token.
pub fn command(program: impl AsRef<std::ffi::OsStr>, config: &Config) -> Command {
    let keys = config.providers.values().flat_map(Provider::secret_variables);
    let tokens = config.companies.values().filter_map(|company| company.token_env.as_deref());
    let mut command = Command::new(program);
    let implied = ["BATCHER_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"];
    for secret in keys.chain(tokens).chain(implied) {
        command.env_remove(secret);
    }
    command.env(STARTED_BY_BATCHER, "1");
    command
}
