//! The tables of both stores, as each database has them.
//!
//! A store's format version is the number of migrations applied, so a released one must never change.
//! The two databases count their versions apart. Their latest tables have the same names and columns.

#[derive(Debug)]
pub struct Schema {
    /// In the data directory.
    pub file: &'static str,
    /// In PostgreSQL.
    pub name: &'static str,
    /// The key of the advisory lock that writers take there.
    pub(crate) lock: i32,
    pub(crate) sqlite: &'static [&'static str],
    pub(crate) postgres: &'static [&'static str],
}

pub static BATCHER: Schema = Schema {
    file: "batcher.db",
    name: "llm_batcher",
    lock: 1,
    sqlite: &[
        include_str!("batcher/sqlite/1.sql"),
        include_str!("batcher/sqlite/2.sql"),
        include_str!("batcher/sqlite/3.sql"),
        include_str!("batcher/sqlite/4.sql"),
        include_str!("batcher/sqlite/5.sql"),
        include_str!("batcher/sqlite/6.sql"),
        include_str!("batcher/sqlite/7.sql"),
    ],
    postgres: &[
        include_str!("batcher/postgres/1.sql"),
        include_str!("batcher/postgres/2.sql"),
        include_str!("batcher/postgres/3.sql"),
        include_str!("batcher/postgres/4.sql"),
        include_str!("batcher/postgres/5.sql"),
    ],
};

pub static MONITOR: Schema = Schema {
    file: "monitor.db",
    name: "llm_batcher_monitor",
    lock: 2,
    sqlite: &[include_str!("monitor/sqlite/1.sql"), include_str!("monitor/sqlite/2.sql")],
    postgres: &[include_str!("monitor/postgres/1.sql")],
};

pub static BOTH: [&Schema; 2] = [&BATCHER, &MONITOR];
