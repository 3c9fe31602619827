//! Tasks that wait for the answer of an equal one. They are known by sharing its place in line.

use llm_batcher_store::{ids, values};

use super::decode;
use crate::queue::TaskId;
use crate::queue::task::Task;
use crate::storage::{MOST_ROWS, Result, Sql};

/// Some of the followers of `leaders`, each with its leader. None only if there are no more.
pub fn some_of(sql: Sql<'_>, leaders: impl Iterator<Item = TaskId>) -> Result<Vec<(Task, TaskId)>> {
    let followers = concat!(
        "SELECT id, job, priority, ",
        changing!(),
        ", leader FROM (SELECT id AS leader, place AS shared FROM tasks WHERE id IN ($rows)) AS leaders
         CROSS JOIN tasks WHERE place = shared AND state = 'following' LIMIT ?1"
    );
    sql.query_set(followers, &values![MOST_ROWS], ids(leaders), |row| (decode(row), row.take()))
}

/// The first follower of each of `leaders`.
pub fn first_of(sql: Sql<'_>, leaders: impl Iterator<Item = TaskId>) -> Result<Vec<Task>> {
    let first = select!(
        "id IN (SELECT (SELECT min(id) FROM tasks WHERE place = leader.place AND state = 'following')
            FROM tasks AS leader WHERE id IN ($rows))"
    );
    sql.query_set(first, &[], ids(leaders), decode)
}
