//! What a worker may use, and how it has the operating system hold it to that.

use std::time::Duration;

use llm_batcher_base::config;
use serde::{Deserialize, Serialize};

use crate::setup::Setup;

const USUAL_SECONDS: u64 = 5;
const USUAL_MEMORY: u64 = 512 << 20;
/// A worker yields to other programs, so its processor time may take this many times as long.
const SLOWEST: u32 = 6;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Limits {
    pub fuel: u64,
    pub prompt_bytes: usize,
    /// Of processor time, for one prompt.
    pub seconds: u64,
    pub memory: u64,
    /// Its parent serves others, who come first. A lone `run` would only be slowed.
    pub yields: bool,
}

impl Limits {
    /// Time and memory grow with the configured limits, so that raising those has its effect.
    pub fn new(setup: &Setup) -> Self {
        let (configured, usual) = (setup.config.limits, config::Limits::default());
        let (fuel, prompt_bytes) =
            (configured.template_fuel.get(), configured.max_prompt_bytes.get());
        let scale = usize::max(
            fuel.div_ceil(usual.template_fuel.get()),
            prompt_bytes.div_ceil(usual.max_prompt_bytes.get()),
        );
        let scale = scale.min(1 << 20) as u64;
        let (seconds, memory) = (USUAL_SECONDS * scale, USUAL_MEMORY * scale);
        Self { fuel: fuel as u64, prompt_bytes, seconds, memory, yields: setup.sends_for_peers }
    }

    /// How long the parent waits for one prompt. This holds on every system.
    pub fn patience(&self) -> Duration {
        Duration::from_secs(self.seconds) * SLOWEST
    }
}

pub use platform::{allow_memory, allow_seconds, lower_priority, step_back};

/// Each call may be refused, as in a sandbox. The worker is then still a process of its own.
#[cfg(unix)]
mod platform {
    use rustix::process::{
        Resource, Rlimit, getpriority_process, getrlimit, setpriority_process, setrlimit,
    };
    use rustix::time::{ClockId, clock_gettime};

    /// Makes this process the first to be killed, and one that leaves nothing behind.
    pub fn step_back() {
        limit(Resource::Core, 0);
        #[cfg(target_os = "linux")]
        {
            use rustix::process::{self, DumpableBehavior, Signal};
            let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
            let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
            // A crash reporter is handed a core whatever its limit.
            let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        }
    }

    pub fn lower_priority() {
        let _ = getpriority_process(None).and_then(|now| setpriority_process(None, now.max(5)));
    }

    /// Never more than the parent was given.
    pub fn allow_memory(bytes: u64) {
        limit(Resource::Data, bytes.min(getrlimit(Resource::Data).current.unwrap_or(u64::MAX)));
    }

    /// From now on. The system counts in whole seconds, over the life of the process.
    pub fn allow_seconds(seconds: u64) {
        let used = clock_gettime(ClockId::ProcessCPUTime);
        let used = used.tv_sec.unsigned_abs() + u64::from(used.tv_nsec >= 500_000_000);
        limit(Resource::Cpu, used + seconds);
    }

    fn limit(resource: Resource, most: u64) {
        let maximum = getrlimit(resource).maximum;
        let current = Some(most.min(maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(resource, Rlimit { current, maximum });
    }
}

#[cfg(not(unix))]
mod platform {
    pub fn step_back() {}

    pub fn lower_priority() {}

    pub fn allow_memory(_: u64) {}

    pub fn allow_seconds(_: u64) {}
}
