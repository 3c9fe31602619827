//! Copies both stores of a data directory into PostgreSQL: wholly and checked, or not at all.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::postgres::{self, Address, OWN_TABLES, Postgres};
use crate::schemas::{BATCHER, BOTH, MONITOR, Schema};
use crate::sqlite::Sqlite;
use crate::{
    Access, Column, Database, Kind, LOCK_PATIENCE, MOST_ROWS, Row, Sql, Statement, StoreError,
    Value, values,
};

const STEP_BYTES: usize = 4 << 20;
/// A row in one of these is a user's. The rest of a database may hold traces of a mere `check`.
const SIGNS_OF_USE: [(&Schema, &str); 6] = [
    (&BATCHER, "jobs"),
    (&BATCHER, "ledger"),
    (&BATCHER, "state"),
    (
        &BATCHER,
        "peers WHERE liveness = 'live' AND seen_at - skew > extract(epoch FROM now()) * 1000 - 15000",
    ),
    (&MONITOR, "rollups"),
    (&MONITOR, "sessions"),
];

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("there is no store in {}; name the data directory with --data-dir", .0.display())]
    NoStore(PathBuf),
    #[error(
        "the database holds work already, or a batcher is using it, and stores cannot be merged; \
         name a new database, or stop its programs and drop the schemas {} and {}", BATCHER.name, MONITOR.name
    )]
    Occupied,
    #[error(
        "a row of `{0}` in the data directory is damaged, so nothing was copied; run `batcher-mcp check` without the database"
    )]
    Damaged(String),
    #[error(
        "the copy of `{0}` differs from the original, so nothing was kept; report this as a bug"
    )]
    Differs(String),
    #[error("nothing was copied: {0}")]
    NotAdapted(String),
    #[error("{0}")]
    Store(#[from] StoreError),
}

type Result<T> = std::result::Result<T, CopyError>;

#[derive(Debug)]
pub struct Copied {
    /// With its schema.
    pub table: String,
    pub rows: u64,
}

struct Table {
    name: String,
    columns: Vec<(String, Kind)>,
    /// The column whose values the database numbers.
    numbered: Option<String>,
}

/// How many rows there are, and a hash of them that their order does not change.
#[derive(Debug, Default, PartialEq)]
struct Checksum {
    rows: u64,
    hash: u64,
}

/// The data directory keeps all that it holds. One of an earlier release is migrated first. Once
/// the copy has been checked, and before it is committed, `adapt` may change the batcher's store.
pub fn copy(
    data_dir: &Path,
    address: &Arc<Address>,
    adapt: impl FnOnce(&dyn Database) -> std::result::Result<(), String>,
) -> Result<Vec<Copied>> {
    if !data_dir.join(BATCHER.file).is_file() {
        return Err(CopyError::NoStore(data_dir.into()));
    }
    let mut sources = Vec::new();
    for schema in BOTH {
        let mut source = Sqlite::open(data_dir, schema, LOCK_PATIENCE)?;
        // Held still, or an event on its way between the two would be lost.
        source.begin(Access::Write, &|_| ())?;
        sources.push((schema, source));
    }
    Postgres::open(address, &MONITOR, LOCK_PATIENCE)?;
    let mut target = Postgres::open(address, &BATCHER, LOCK_PATIENCE)?;
    target.begin(Access::Write, &|_| ())?;
    let copied = copy_stores(&sources, &target).inspect_err(|_| target.rollback())?;
    adapt(&target).map_err(CopyError::NotAdapted).inspect_err(|_| target.rollback())?;
    match target.commit() {
        Err(StoreError::InDoubt { .. }) if target.was_committed()? => Ok(copied),
        outcome => Ok(outcome.map(|()| copied)?),
    }
}

fn copy_stores(sources: &[(&Schema, Sqlite)], target: &dyn Database) -> Result<Vec<Copied>> {
    let sql = Sql::<CopyError>::new(target);
    sql.execute(&postgres::lock(&MONITOR), &[])?;
    for (schema, table) in SIGNS_OF_USE {
        if sql.count(&format!("SELECT 1 FROM {}.{table} LIMIT 1", schema.name), &[])? > 0 {
            return Err(CopyError::Occupied);
        }
    }
    let mut copied = Vec::new();
    for (schema, source) in sources {
        for table in tables(sql, schema)? {
            let name = format!("{}.{}", schema.name, table.name);
            let sent = table.copy(source, target, &name)?;
            if table.read(target, &name, |_| Ok(()))? != sent {
                return Err(CopyError::Differs(name));
            }
            copied.push(Copied { table: name, rows: sent.rows });
        }
    }
    Ok(copied)
}

/// In the order of their creation, so that a row comes after those that it refers to.
fn tables(sql: Sql<'_, CopyError>, schema: &Schema) -> Result<Vec<Table>> {
    let columns = "SELECT relname::text, attname::text, atttypid::regtype::text, attidentity != ''
        FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
        WHERE relnamespace = ?1::regnamespace AND relkind = 'r' AND attnum > 0 AND NOT attisdropped
        ORDER BY pg_class.oid, attnum";
    let mut tables: Vec<Table> = Vec::new();
    sql.query(columns, &values![schema.name], |row| {
        let (name, column, kind): (String, String, String) = (row.take(), row.take(), row.take());
        let kind = match kind.as_str() {
            "boolean" => Kind::Bool,
            "bigint" => Kind::Int,
            "double precision" => Kind::Real,
            "bytea" => Kind::Blob,
            _ => Kind::Text,
        };
        let new = || Table { name: name.clone(), columns: Vec::new(), numbered: None };
        let mut table = tables.pop_if(|table| table.name == name).unwrap_or_else(new);
        table.numbered = table.numbered.or(row.take::<bool>().then(|| column.clone()));
        table.columns.push((column, kind));
        tables.push(table);
    })?;
    tables.retain(|table| !OWN_TABLES.contains(&table.name.as_str()));
    Ok(tables)
}

impl Table {
    fn column_list(&self) -> String {
        self.columns.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
    }

    fn copy(&self, source: &dyn Database, target: &dyn Database, to: &str) -> Result<Checksum> {
        let sql = Sql::<CopyError>::new(target);
        sql.execute(&format!("DELETE FROM {to}"), &[])?;
        let insert = format!("INSERT INTO {to} ({}) $rows", self.column_list());
        let (mut rows, mut bytes, width) = (Vec::new(), 0, self.columns.len());
        let send = |rows: &[Value<'_>]| match rows.is_empty() {
            true => Ok(()),
            false => target.execute(Statement { sql: &insert, params: &[], rows, width }),
        };
        let sent = self.read(source, &self.name, |mut row| {
            bytes += postgres::bytes(&row);
            rows.append(&mut row);
            if rows.len() >= MOST_ROWS * width || bytes >= STEP_BYTES {
                bytes = 0;
                send(&std::mem::take(&mut rows))?;
            }
            Ok(())
        })?;
        send(&rows)?;
        if let Some(column) = &self.numbered {
            let sequence = format!("pg_get_serial_sequence('{to}', '{column}')");
            sql.execute(&format!("SELECT setval({sequence}, max({column})) FROM {to}"), &[])?;
        }
        Ok(sent)
    }

    fn read(
        &self,
        db: &dyn Database,
        from: &str,
        mut take: impl FnMut(Vec<Value<'static>>) -> Result<()>,
    ) -> Result<Checksum> {
        let (all, mut sum) =
            (format!("SELECT {} FROM {from}", self.column_list()), Checksum::default());
        Sql::<CopyError>::new(db).scan(Statement::new(&all, &[]), |row| {
            let values: Option<Vec<_>> = self.columns.iter().map(|it| cell(row, it.1)).collect();
            let values = values.ok_or_else(|| CopyError::Damaged(self.name.clone()))?;
            sum.add(&values);
            take(values).map(|()| true)
        })?;
        Ok(sum)
    }
}

/// The next value of `row` as a `kind`, since SQLite has no booleans and keeps whole reals as integers.
fn cell(row: &mut Row<'_>, kind: Kind) -> Option<Value<'static>> {
    match (row.next_value()?, kind) {
        (Value::Null(_), _) => Some(Value::Null(kind)),
        (value, Kind::Bool) => bool::decode(value).map(Value::Bool),
        (value, Kind::Real) => f64::decode(value).map(Value::Real),
        (value, _) => (value.kind() == kind).then(|| value.into_owned()),
    }
}

impl Checksum {
    fn add(&mut self, row: &[Value<'_>]) {
        let mut hasher = DefaultHasher::new();
        for value in row {
            value.is_null().hash(&mut hasher);
            match value {
                Value::Null(_) => {}
                Value::Bool(truth) => truth.hash(&mut hasher),
                Value::Int(number) => number.hash(&mut hasher),
                Value::Real(number) => number.to_bits().hash(&mut hasher),
                Value::Text(text) => text.hash(&mut hasher),
                Value::Blob(bytes) => bytes.hash(&mut hasher),
            }
        }
        (self.rows, self.hash) = (self.rows + 1, self.hash.wrapping_add(hasher.finish()));
    }
}
