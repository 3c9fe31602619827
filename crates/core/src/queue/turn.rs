//! Which of a company's lanes is next.

use std::cmp::Reverse;

use llm_batcher_base::time::Millis;

use super::{GroupId, JobId, LaneId, SenderQueueId, TaskId};
use crate::policy::fairness::{Level, Turns};

/// The first ready task of one priority in one sender queue.
#[derive(Debug, Clone, Copy)]
pub struct Head {
    pub task: TaskId,
    pub level: Level,
    /// Its position in line: its own ID, or that of the task that it superseded.
    pub place: TaskId,
    pub job: JobId,
    pub lane: LaneId,
    pub group: Option<GroupId>,
    pub sender_queue: SenderQueueId,
    /// This process may send it. Otherwise a live peer may.
    pub mine: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Turn {
    pub head: Head,
    /// Its priority is the highest, as opposed to one that has been passed over for long.
    pub in_order: bool,
    /// A peer has a more urgent batch of the same company.
    pub outranked: bool,
}

/// Which of a company's `heads` this process sends next.
pub fn next_turn(heads: &[Head], turns: &Turns, now: Millis) -> Option<Turn> {
    let mut mine: Vec<&Head> = heads.iter().filter(|head| head.mine).collect();
    mine.sort_by_key(|head| (Reverse(head.level.priority), head.place));
    mine.dedup_by_key(|head| head.level.priority);
    let levels: Vec<Level> = mine.iter().map(|head| head.level).collect();
    let chosen = turns.choose(&levels, now);
    let (head, in_order) = (**mine.get(chosen)?, chosen == 0);
    let outranked = in_order && heads.iter().any(|it| it.level.priority > head.level.priority);
    Some(Turn { head, in_order, outranked })
}
