//! Finds the built programs, and runs them to their end.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::thread::{self, JoinHandle};

use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Program {
    Batcher,
    Monitor,
}

impl Program {
    pub const BOTH: [Self; 2] = [Self::Batcher, Self::Monitor];

    pub fn name(self) -> &'static str {
        match self {
            Self::Batcher => "batcher-mcp",
            Self::Monitor => "health-monitor-mcp",
        }
    }

    pub fn path(self) -> PathBuf {
        let path = FOLDER.join(format!("{}{}", self.name(), std::env::consts::EXE_SUFFIX));
        assert!(path.exists(), "{} is missing; run `cargo build --workspace`", path.display());
        path
    }
}

/// The absolute folder that TEST_PROGRAMS names; else `target/<profile>`, brought up to date.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(folder) = std::env::var_os("TEST_PROGRAMS") {
        return folder.into();
    }
    let mut folder = std::env::current_exe().unwrap();
    folder.pop();
    if folder.ends_with("deps") || folder.ends_with("examples") {
        folder.pop();
    }
    build_programs(&folder);
    folder
});

/// Cargo does not build one package's programs for another's tests, which would then run stale ones.
/// An executable that was not started by Cargo takes the programs as they are.
fn build_programs(folder: &Path) {
    let Some(cargo) = std::env::var_os("CARGO") else { return };
    let mut build = Command::new(cargo);
    build.current_dir(env!("CARGO_MANIFEST_DIR"));
    build.args(["build", "--quiet", "--workspace", "--bins"]);
    match folder.file_name().unwrap().to_str().unwrap() {
        // Naming a test selects the same features as `cargo test`, so no dependency is built twice.
        "debug" => build.args(["--test", "suite"]),
        profile => build.args(["--profile", profile]),
    };
    // Build scripts watch these, and would run again if they saw this package's values.
    for (name, _) in std::env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            build.env_remove(name);
        }
    }
    let output = build.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// A child process that is killed when dropped.
pub(crate) struct Owned(pub Child);

impl Owned {
    /// Waits for the exit code, which is `None` after death by a signal.
    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        crate::eventually("the program exits", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// A command-line run in progress.
pub struct Run {
    child: Owned,
    stdout: JoinHandle<String>,
    stderr: JoinHandle<String>,
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// With nothing on its stdin.
    pub fn start(command: &mut Command) -> Self {
        Self::reading(command, Stdio::null())
    }

    pub fn reading(command: &mut Command, stdin: impl Into<Stdio>) -> Self {
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let stdout = collect(child.stdout.take().unwrap());
        let stderr = collect(child.stderr.take().unwrap());
        Self { child: Owned(child), stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    #[track_caller]
    pub fn finish(mut self) -> Output {
        let code = self.child.exit_code();
        crate::until("its output is closed", || {
            self.stdout.is_finished() && self.stderr.is_finished()
        });
        Output { code, stdout: self.stdout.join().unwrap(), stderr: self.stderr.join().unwrap() }
    }
}

impl Output {
    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    pub fn json_document(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// Both streams, for messages that the contract does not assign to either.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

fn collect(mut pipe: impl Read + Send + 'static) -> JoinHandle<String> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        _ = pipe.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    })
}
