//! The statements of one transaction, with the reads that were fetched ahead.

use std::sync::Arc;

use super::encoding;
use super::session::{Session, Ticket};
use crate::{Result, Row, Statement, Value, Visit};

/// A scan's first rows are often all that is wanted.
const FIRST_FETCH: usize = 128;
const LATER_FETCH: usize = 1_024;
/// Prefetched reads are searched one by one, so past this many the older half is dropped.
const MOST_PREFETCHED: usize = 1_024;

pub type Rows = Arc<[tokio_postgres::Row]>;

#[derive(Default)]
pub struct Transaction {
    /// Queries are being announced, not made.
    pub is_prefetching: bool,
    /// What went wrong meanwhile, which the next statement reports.
    pub failure: Option<crate::StoreError>,
    pub has_written: bool,
    prefetched: Vec<Prefetched>,
    cursors: usize,
}

struct Prefetched {
    sql: String,
    values: Vec<Value<'static>>,
    ticket: Ticket,
    rows: Option<Rows>,
}

/// A scan under way.
pub struct Cursor {
    name: String,
    step: usize,
}

impl Transaction {
    pub fn send(&mut self, session: &mut Session, statement: Statement<'_>) -> Result<Ticket> {
        if !is_read(&statement) {
            self.has_written = true;
            self.prefetched.clear();
        }
        session.send(statement)
    }

    pub fn prefetch(&mut self, session: &mut Session, statement: Statement<'_>) -> Result<()> {
        if is_read(&statement) && self.find(&statement).is_none() {
            if self.prefetched.len() == MOST_PREFETCHED {
                self.prefetched.drain(..MOST_PREFETCHED / 2);
            }
            let values = statement.params.iter().chain(statement.rows);
            self.prefetched.push(Prefetched {
                sql: statement.sql.into(),
                values: values.cloned().map(Value::into_owned).collect(),
                ticket: session.send(statement)?,
                rows: None,
            });
        }
        Ok(())
    }

    pub fn prefetched(
        &mut self,
        session: &mut Session,
        statement: Statement<'_>,
    ) -> Result<Option<Rows>> {
        let Some(found) = self.find(&statement) else { return Ok(None) };
        if found.rows.is_none() {
            found.rows = Some(session.reply(found.ticket)?.into());
        }
        Ok(found.rows.clone())
    }

    pub fn open(&mut self, session: &mut Session, statement: Statement<'_>) -> Result<Cursor> {
        self.cursors += 1;
        let name = format!("scan_{}", self.cursors);
        let sql = format!("DECLARE {name} NO SCROLL CURSOR FOR {}", statement.sql);
        session.send_once(Statement { sql: &sql, ..statement })?;
        Ok(Cursor { name, step: FIRST_FETCH })
    }

    fn find(&mut self, statement: &Statement<'_>) -> Option<&mut Prefetched> {
        let values = || statement.params.iter().chain(statement.rows);
        self.prefetched
            .iter_mut()
            .find(|it| it.sql == statement.sql && it.values.iter().eq(values()))
    }
}

impl Cursor {
    /// The next rows, and whether more may follow.
    pub fn fetch(&mut self, session: &mut Session) -> Result<(Rows, bool)> {
        let step = std::mem::replace(&mut self.step, LATER_FETCH);
        let fetch = format!("FETCH {step} FROM {}", self.name);
        let ticket = session.send_once(Statement::new(&fetch, &[]))?;
        let rows: Rows = session.reply(ticket)?.into();
        Ok((Arc::clone(&rows), rows.len() == step))
    }

    pub fn close(self, session: &mut Session) -> Result<()> {
        session.send_script(&format!("CLOSE {}", self.name)).map(drop)
    }
}

/// Returns whether more rows are wanted.
pub fn visit_all(rows: &Rows, visit: Visit<'_>) -> bool {
    rows.iter().all(|row| visit(&mut Row::new(&|at| encoding::cell(row, at))))
}

/// It errs on the safe side: a query that starts with `WITH` is taken for a write.
fn is_read(statement: &Statement<'_>) -> bool {
    statement.sql.starts_with("SELECT")
}
