//! Reads a running server's companies again on SIGHUP.

use std::convert::Infallible;
use std::path::Path;

use llm_batcher_base::config::Config;

use crate::announce;
use crate::http::Admissions;
use crate::process::Hangups;

pub struct Reloader(Hangups);

impl Reloader {
    /// From now on, SIGHUP no longer ends the process.
    pub fn listen() -> Self {
        Self(Hangups::listen())
    }

    /// At each signal, gives `admissions` and then `apply` the configuration in `file`. If anything is wrong
    /// with it, neither gets it.
    pub async fn run(
        mut self,
        file: Option<&Path>,
        admissions: Option<Admissions>,
        apply: impl Fn(Config),
    ) -> Infallible {
        loop {
            self.0.next().await;
            let config = Config::load(file).map_err(|error| error.to_string());
            let admit =
                |config| admissions.iter().try_for_each(|it| it.reload(&config)).map(|()| config);
            match config.and_then(admit) {
                Ok(config) => {
                    apply(config);
                    announce(
                        "reloaded companies, budgets and tokens; other settings need a restart",
                    );
                }
                Err(problem) => {
                    tracing::error!(
                        "not reloaded, so the old companies and tokens stay: {problem}"
                    );
                }
            }
        }
    }
}
