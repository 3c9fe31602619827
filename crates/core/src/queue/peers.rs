//! The processes that share the store. None leads; each cleans up after any other that has gone.
//!
//! A process shows that it is there in two ways. Peers on its data directory can tell the moment it dies. And it
//! writes a heartbeat, which ceases if it is stopped or stuck.

use llm_batcher_base::time::{MINUTE, Millis, SECOND};
use strum::{EnumString, IntoStaticStr};

use super::ProcessId;
use super::job::{Job, Ownership};
use super::task::Ending;
use crate::queue::task::QueueFault;

pub const HEARTBEAT_PERIOD: Millis = 2 * SECOND;
/// Five heartbeats, so that a busy machine is not taken for a stuck one.
const LONGEST_SILENCE: Millis = 10 * SECOND;
/// A process that has had no heartbeat for this long may have been kept from it, and so may its peers. They
/// then get as long again to reach the database.
pub const RETURN: Millis = 5 * SECOND;
/// How long tasks are still sent after their submitter has gone: enough to restart a host.
pub const GRACE: Millis = 10 * MINUTE;

#[derive(Debug, Clone, Copy, Default, PartialEq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Liveness {
    Live,
    /// Its heartbeat has ceased.
    #[default]
    Silent,
    Dead,
}

#[derive(Debug, Clone, Copy)]
pub struct Peer {
    pub id: ProcessId,
    pub seen_at: Millis,
    pub liveness: Liveness,
}

impl Peer {
    pub fn has_lapsed(&self, now: Millis) -> bool {
        now - self.seen_at > LONGEST_SILENCE
    }

    /// How it stands now. `exists` is what its data directory tells. After the machine has slept every
    /// heartbeat is overdue, so an observer that has `just_woken` gives it a moment.
    pub fn judge(&self, exists: Option<bool>, just_woken: bool, now: Millis) -> Liveness {
        let silent = self.has_lapsed(now) && !just_woken;
        match self.liveness {
            _ if !exists.unwrap_or(!silent) => Liveness::Dead,
            Liveness::Live if silent => Liveness::Silent,
            unchanged => unchanged,
        }
    }
}

/// How the unfinished tasks of `job` end when its submitter has died, if they do.
pub fn ending_without_submitter(job: &Job) -> Option<Ending> {
    match job.ownership {
        // It may have taken effect, so it is not tried again.
        _ if job.spec.is_none() => Some(Ending::Failed(QueueFault::ActionCutShort.into())),
        Ownership::Attended => Some(Ending::Failed(QueueFault::OwnerLost.into())),
        Ownership::Private => Some(Ending::Cancelled),
        Ownership::Shared | Ownership::Foreground => None,
    }
}
