//! The line that tasks stand in: `sender_queues`, `groups` and `lanes`, and who is first in it.

use llm_batcher_base::time::Millis;
use llm_batcher_store::{ids, values};

use super::{Result, Row, Sql};
use crate::policy::fairness::Level;
use crate::queue::turn::Head;
use crate::queue::{AccountId, GroupId, LaneId, ProcessId, SenderQueueId, TaskId};

/// The owner of a sender queue that any process on its route may send from.
const ANYONE: ProcessId = 0;

/// The queue of an account's tasks on `route`. It notes that `sender` is able to send from it.
pub fn sender_queue(
    sql: Sql<'_>,
    account: AccountId,
    route: &str,
    owner: Option<ProcessId>,
    sender: ProcessId,
) -> Result<SenderQueueId> {
    let key = values![account, route, owner.unwrap_or(ANYONE), sender];
    let find = "SELECT id FROM sender_queues
                WHERE account = ?1 AND route = ?2 AND owner = ?3 AND sender = ?4";
    let make = "INSERT INTO sender_queues (account, route, owner, sender) VALUES (?1, ?2, ?3, ?4)
                ON CONFLICT (account, route, owner) DO UPDATE SET sender = ?4 RETURNING id";
    match sql.value(find, &key)? {
        Some(id) => Ok(id),
        None => Ok(sql.value(make, &key)?.unwrap_or_default()),
    }
}

pub fn delete_owned_by(sql: Sql<'_>, process: ProcessId) -> Result<()> {
    let lanes =
        "DELETE FROM lanes WHERE sender_queue IN (SELECT id FROM sender_queues WHERE owner = ?1)";
    sql.execute(lanes, &values![process])?;
    sql.execute("DELETE FROM sender_queues WHERE owner = ?1", &values![process])
}

pub fn group(sql: Sql<'_>, company: &str, name: &str) -> Result<Option<GroupId>> {
    sql.value("SELECT id FROM groups WHERE company = ?1 AND name = ?2", &values![company, name])
}

/// Finds or makes a group. Unless tasks are waiting in its window, a new one opens.
pub fn open_window(sql: Sql<'_>, company: &str, name: &str, closes_at: Millis) -> Result<GroupId> {
    let open = "INSERT INTO groups (company, name, closes_at) VALUES (?1, ?2, ?3)
        ON CONFLICT (company, name) DO UPDATE SET closes_at = CASE
            WHEN EXISTS (SELECT 1 FROM tasks WHERE group_id = groups.id AND state = 'held')
            THEN groups.closes_at ELSE ?3 END
        RETURNING id";
    Ok(sql.value(open, &values![company, name, closes_at])?.unwrap_or_default())
}

pub fn close_window(sql: Sql<'_>, group: GroupId) -> Result<()> {
    let close = "UPDATE groups SET closes_at = NULL WHERE id = ?1 AND closes_at IS NOT NULL";
    sql.execute(close, &values![group])
}

pub fn windows_due(sql: Sql<'_>, now: Millis) -> Result<Vec<GroupId>> {
    sql.column("SELECT id FROM groups WHERE closes_at <= ?1", &values![now])
}

/// When a group's window closes, if tasks are waiting in it.
pub fn window_end(sql: Sql<'_>, company: &str, name: Option<&str>) -> Result<Option<Millis>> {
    let end = "SELECT closes_at FROM groups WHERE company = ?1 AND name = ?2
               AND EXISTS (SELECT 1 FROM tasks WHERE group_id = groups.id AND state = 'held')";
    sql.value(end, &values![company, name])
}

pub fn lane(sql: Sql<'_>, spec: &str, group: GroupId, queue: SenderQueueId) -> Result<LaneId> {
    let key = values![spec, group, queue];
    let find = "SELECT id FROM lanes WHERE spec = ?1 AND group_id = ?2 AND sender_queue = ?3";
    let make = "INSERT INTO lanes (spec, group_id, sender_queue) VALUES (?1, ?2, ?3) RETURNING id";
    match sql.value(find, &key)? {
        Some(id) => Ok(id),
        None => Ok(sql.value(make, &key)?.unwrap_or_default()),
    }
}

/// How many tasks of a lane are held, and whether any below `priority` are ready.
pub fn occupancy(
    sql: Sql<'_>,
    group: GroupId,
    lane: LaneId,
    priority: u8,
) -> Result<(usize, bool)> {
    let occupancy = "SELECT
        (SELECT count(*) FROM tasks WHERE group_id = ?1 AND lane = ?2 AND state = 'held'),
        EXISTS (SELECT 1 FROM tasks WHERE lane = ?2 AND priority < ?3 AND state = 'ready')";
    let found =
        sql.one(occupancy, &values![group, lane, priority], |row| (row.take(), row.take()))?;
    Ok(found.unwrap_or_default())
}

/// A busy account, and what it has ready.
#[derive(Debug, Default)]
pub struct Contender {
    pub account: AccountId,
    pub service: f64,
    /// No other account of its pool is busy.
    pub is_alone: bool,
    pub heads: Vec<(Senders, Head)>,
}

/// Who may send from a sender queue.
#[derive(Debug)]
pub struct Senders {
    pub route: String,
    pub owner: Option<ProcessId>,
    /// A process that is able to is live.
    pub has_live_one: bool,
}

/// The busy account of `pool` with the least service, of those that come `after` another.
pub fn next_contender(
    sql: Sql<'_>,
    pool: &str,
    after: Option<&Contender>,
) -> Result<Option<Contender>> {
    let (service, id) = after.map_or((f64::MIN, 0), |after| (after.service, after.account));
    let heads = "SELECT account.id, service,
            NOT EXISTS (SELECT 1 FROM company_accounts WHERE pool = ?1 AND busy AND id != account.id),
            route, owner, EXISTS (SELECT 1 FROM peers WHERE id = sender AND liveness = 'live'),
            tasks.id, tasks.priority, due_at, place, job, lane, group_id, sender_queue
        FROM company_accounts AS account CROSS JOIN priorities
        LEFT JOIN sender_queues AS queue ON queue.account = account.id
        LEFT JOIN tasks ON tasks.id = (
            SELECT id FROM tasks WHERE sender_queue = queue.id AND priority = priorities.priority
                AND state = 'ready' ORDER BY place LIMIT 1)
        WHERE (tasks.id IS NOT NULL OR priorities.priority = 0) AND account.id = (
            SELECT id FROM company_accounts WHERE pool = ?1 AND busy AND (service, id) > (?2, ?3)
            ORDER BY service, id LIMIT 1)";
    let mut found: Option<Contender> = None;
    sql.query(heads, &values![pool, service, id], |row| {
        let contender = found.get_or_insert_default();
        (contender.account, contender.service) = (row.take(), row.take());
        contender.is_alone = row.take();
        let (route, owner) = (row.take(), Some(row.take()).filter(|owner| *owner != ANYONE));
        let senders = Senders { route, owner, has_live_one: row.take() };
        contender.heads.extend(decode_head(row).map(|head| (senders, head)));
    })?;
    Ok(found)
}

/// What takes the place of `head` when the `passed` lanes, its own among them, must wait. Tasks up
/// to place `after` are not looked at.
pub fn next_head(
    sql: Sql<'_>,
    head: &Head,
    after: TaskId,
    passed: &[LaneId],
) -> Result<Option<Head>> {
    let next = "SELECT id, priority, due_at, place, job, lane, group_id, sender_queue FROM tasks
        WHERE sender_queue = ?1 AND priority = ?2 AND state = 'ready' AND place > ?3
            AND lane NOT IN ($rows) ORDER BY place LIMIT 1";
    let params = values![head.sender_queue, head.level.priority, after];
    let found = sql.query_set(next, &params, ids(passed.iter().copied()), decode_head)?;
    Ok(found.into_iter().flatten().next().map(|next| Head { mine: head.mine, ..next }))
}

fn decode_head(row: &mut Row<'_>) -> Option<Head> {
    Some(Head {
        task: row.take::<Option<TaskId>>()?,
        level: Level { priority: row.take(), since: row.take() },
        place: row.take(),
        job: row.take(),
        lane: row.take(),
        group: row.take(),
        sender_queue: row.take(),
        mine: false,
    })
}
