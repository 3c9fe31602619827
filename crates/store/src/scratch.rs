//! Stores for tests: in memory, or on the PostgreSQL server that TEST_DATABASE_URL names.

use std::sync::Arc;

use crate::postgres::{Postgres, Session};
use crate::schemas::Schema;
use crate::sqlite::Sqlite;
use crate::{Address, Database, LOCK_PATIENCE, Statement};

/// The URL of a server on which tests may create databases.
pub fn server() -> Option<String> {
    llm_batcher_base::places::variable("TEST_DATABASE_URL")
}

/// An empty store, which lasts as long as what comes with it.
pub fn store(schema: &'static Schema) -> (Box<dyn Database>, Option<Scratch>) {
    let Some(scratch) = server().map(|server| Scratch::on(&server)) else {
        return (in_memory(schema), None);
    };
    (
        Box::new(Postgres::open(&address(&scratch.url), schema, LOCK_PATIENCE).unwrap()),
        Some(scratch),
    )
}

pub fn in_memory(schema: &Schema) -> Box<dyn Database> {
    Box::new(Sqlite::in_memory(schema).unwrap())
}

/// A new database, which goes when this is dropped.
pub struct Scratch {
    server: String,
    name: String,
    pub url: String,
}

impl Scratch {
    pub fn on(server: &str) -> Self {
        let name = format!("test_{:016x}", fastrand::u64(..));
        run(server, &format!("CREATE DATABASE {name}")).unwrap();
        let url = format!("{server}{}dbname={name}", if server.contains('?') { '&' } else { '?' });
        Self { server: server.into(), name, url }
    }

    /// Runs one statement, and returns the first column of its rows, which must be text.
    pub fn sql(&self, sql: &str) -> Vec<String> {
        run(&self.url, sql).unwrap()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = run(&self.server, &format!("DROP DATABASE {} (FORCE)", self.name));
    }
}

fn address(url: &str) -> Arc<Address> {
    Arc::new(Address::parse(url, "TEST_DATABASE_URL").unwrap())
}

/// On a thread of its own, since the test's may be a runtime's.
fn run(url: &str, sql: &str) -> crate::Result<Vec<String>> {
    let run = || {
        let mut session = Session::connect(&address(url), "test")?;
        let ticket = session.send_once(Statement::new(sql, &[]))?;
        Ok(session.reply(ticket)?.iter().map(|row| row.get(0)).collect())
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}
