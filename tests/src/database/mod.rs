//! A PostgreSQL server that a test may crash, and a network before it that a test may spoil.

mod link;
#[cfg(unix)]
mod pooler;

use std::path::PathBuf;
use std::process::Command;

pub use link::{AtCommit, Link};
#[cfg(unix)]
pub use pooler::Pooler;
use tempfile::TempDir;

/// The host and port in a URL.
fn server_of(url: &str) -> &str {
    url.split(['@', '/']).nth(3).expect("a URL with a user")
}

/// A server of one test's own. It ends when dropped.
pub struct Cluster {
    dir: TempDir,
    pub url: String,
}

impl Cluster {
    /// With lines for its `postgresql.conf`.
    pub fn start(settings: &[&str]) -> Self {
        Self::create("start", settings)
    }

    /// Another server, which follows this one and takes no writes.
    pub fn standby(&self) -> Self {
        Self::create("replicate", &[&self.url])
    }

    pub fn promote(&self) {
        self.script("promote", &[]).unwrap();
    }

    /// Its host and port.
    pub fn address(&self) -> &str {
        server_of(&self.url)
    }

    fn create(verb: &str, arguments: &[&str]) -> Self {
        let dir = tempfile::Builder::new().prefix("llm-batcher-").tempdir().unwrap();
        let mut cluster = Self { dir, url: String::new() };
        cluster.url = cluster.script(verb, arguments).unwrap();
        cluster
    }

    pub fn crash(&self) {
        self.script("crash", &[]).unwrap();
    }

    /// After a crash, with these settings besides.
    pub fn restart(&self, settings: &[&str]) {
        self.script("start", settings).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn script(&self, verb: &str, arguments: &[&str]) -> Result<String, String> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/postgres.sh");
        let output = Command::new(script).arg(verb).arg(self.dir.path()).args(arguments).output();
        let output = output.unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        _ = self.script("crash", &[]);
    }
}
