//! A provider, a configuration that names it and a data directory, all private to one test.
//! If TEST_DATABASE_URL names a server, so is a database there.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use llm_batcher_store::schemas;
use llm_batcher_store::scratch::{self, Scratch};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Cluster, Gate, Host, Output, PATIENCE, Program, Provider, Reply, Request, Run, Switch,
};

/// All that a program inherits, so that it never sees the user's keys, proxies or settings.
const INHERITED: [&str; 4] = ["PATH", "SystemRoot", "LLVM_PROFILE_FILE", "RUST_BACKTRACE"];

const NO_SERVER: &str = "this needs PostgreSQL; run it under `scripts/postgres.sh with`";

pub struct Rig {
    pub provider: Provider,
    dir: TempDir,
    config: Value,
    env: Vec<(String, String)>,
    /// It holds the stores, if they are on PostgreSQL.
    database: Option<Scratch>,
}

impl Rig {
    pub fn new(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let provider = Provider::start(script);
        let default = json!({"kind": "openai", "baseUrl": provider.url(), "model": "scripted"});
        let dir = tempfile::Builder::new().prefix("llm-batcher-").tempdir().unwrap();
        let database = scratch::server().map(|server| Scratch::on(&server));
        Self { provider, dir, config: json!({}), env: Vec::new(), database }
            .config(json!({"providers": {"default": default}}))
    }

    /// With a model that answers everything correctly.
    pub fn sound() -> Self {
        Self::new(Reply::sound)
    }

    /// With a sound model that says nothing until the gate is opened.
    pub fn gated() -> (Self, Gate) {
        let gate = Gate::default();
        let held = gate.clone();
        (Self::new(move |request| Reply::sound(request).behind(&held)), gate)
    }

    /// With `script` while the switch is on, as it is at first, and otherwise the sound model.
    pub fn faulty(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> (Self, Switch) {
        let fault = Switch::default();
        fault.set(true);
        let seen = fault.clone();
        (
            Self::new(
                move |request| if seen.is_on() { script(request) } else { Reply::sound(request) },
            ),
            fault,
        )
    }

    /// With `script` for the first request, and the sound model after that.
    pub fn first(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::new(move |request| match request.number {
            0 => script(request),
            _ => Reply::sound(request),
        })
    }

    /// Merges `patch` into the configuration file. A `null` removes its key.
    pub fn config(mut self, patch: Value) -> Self {
        merge(&mut self.config, patch);
        self.write("config.json", self.config.to_string());
        self
    }

    /// Merges `patch` into the default provider's settings.
    pub fn provider_config(self, patch: Value) -> Self {
        self.config(json!({"providers": {"default": patch}}))
    }

    pub fn batching(self, patch: Value) -> Self {
        self.config(json!({"batching": patch}))
    }

    /// For tests that count requests, to which audits would add.
    pub fn without_audit(self) -> Self {
        self.batching(json!({"auditEvery": 0}))
    }

    /// For tests that a window which ends by itself would race with.
    pub fn with_long_windows(self) -> Self {
        self.batching(json!({"windowMs": 600_000}))
    }

    /// With the stores in the data directory, even while the other tests run on PostgreSQL.
    pub fn on_sqlite(self) -> Self {
        Self { database: None, ..self }
    }

    /// With the stores in a new database, on the server that all tests share.
    pub fn on_postgres(self) -> Self {
        Self { database: Some(Scratch::on(&scratch::server().expect(NO_SERVER))), ..self }
    }

    pub fn on(self, cluster: &Cluster) -> Self {
        Self { database: Some(Scratch::on(&cluster.url)), ..self }
    }

    pub fn is_on_postgres(&self) -> bool {
        self.database.is_some()
    }

    pub fn database(&self) -> &Scratch {
        self.database.as_ref().expect(NO_SERVER)
    }

    pub fn database_url(&self) -> &str {
        &self.database().url
    }

    /// All that a store holds, as text. `file` is its name in a data directory.
    pub fn stored(&self, file: &str) -> String {
        let Some(database) = &self.database else {
            let read = |suffix| std::fs::read(self.path(&format!("data/{file}{suffix}"))).unwrap();
            return String::from_utf8_lossy(&["", "-wal"].map(read).concat()).into();
        };
        let schema = schemas::BOTH.iter().find(|schema| schema.file == file).unwrap().name;
        database.sql(&format!("SELECT schema_to_xml('{schema}', false, false, '')::text")).concat()
    }

    pub fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// A path in the rig's folder, which is also the programs' working and home directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// `program` on this rig's `config.json` and `data`, which flags can override.
    pub fn command(&self, program: Program) -> Command {
        self.command_at(&program.path())
    }

    /// The same on a machine of this `name`, which has a data directory of its own.
    pub fn machine(&self, name: &str, program: Program) -> Command {
        let mut command = self.command(program);
        command.env("BATCHER_DATA_DIR", self.path(name).join("data")).env("BATCHER_MACHINE", name);
        command
    }

    /// The same for another build of a program.
    pub fn command_at(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir.path()).env_clear();
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        for home in ["HOME", "USERPROFILE", "APPDATA", "XDG_CONFIG_HOME", "XDG_DATA_HOME"] {
            command.env(home, self.dir.path());
        }
        command.env("BATCHER_CONFIG", self.path("config.json"));
        command.env("BATCHER_DATA_DIR", self.path("data"));
        command.envs(self.database.iter().map(|it| ("BATCHER_DATABASE_URL", &it.url)));
        command.envs(self.env.iter().map(|(name, value)| (name, value)));
        command
    }

    #[track_caller]
    pub fn host(&self, program: Program) -> Host {
        Host::connect(&mut self.command(program))
    }

    #[track_caller]
    pub fn batcher(&self) -> Host {
        self.host(Program::Batcher)
    }

    #[track_caller]
    pub fn monitor(&self) -> Host {
        self.host(Program::Monitor)
    }

    #[track_caller]
    pub fn run(&self, program: Program, args: &[&str]) -> Output {
        Run::start(self.command(program).args(args)).finish()
    }

    /// `batcher-mcp run`.
    #[track_caller]
    pub fn run_rows(&self, args: &[&str]) -> Output {
        self.run(Program::Batcher, &[&["run"], args].concat())
    }

    /// The metrics from a monitor of their own, once it has counted at least `tasks`.
    #[track_caller]
    pub fn metrics(&self, tasks: u64) -> Value {
        let (monitor, start, mut forwarder) = (self.monitor(), Instant::now(), None);
        crate::eventually(&format!("the monitor counts {tasks} tasks"), || {
            // On a slow machine a batcher may end before it has sent its events. The next sends them.
            if start.elapsed() > PATIENCE / 4 {
                forwarder.get_or_insert_with(|| self.batcher());
            }
            let metrics = monitor.call("aggregate_company_metrics", json!({}));
            (metrics["total"]["task_count"].as_u64().unwrap() >= tasks).then_some(metrics)
        })
    }
}

/// Merges objects key by key; a `null` removes its key.
pub fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                match value {
                    Value::Null => _ = target.remove(&key),
                    value => merge(target.entry(key).or_insert(Value::Null), value),
                }
            }
        }
        (target, patch) => *target = patch,
    }
}
