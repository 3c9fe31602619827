//! The `provider_pools`, `company_accounts` and `ledger` tables.

use std::borrow::Cow;
use std::collections::HashMap;

use llm_batcher_store::{Column, Json, Kind, Param, Value, values};

use super::{Result, Row, Sql};
use crate::cost::bill::Bill;
use crate::queue::AccountId;
use crate::queue::accounts::{Accounts, CompanyAccount, Pool};

/// Credits, health and turns that cannot be read start afresh.
fn decode_pool(row: &mut Row<'_>) -> Pool {
    Pool {
        key: row.take(),
        credits: row.json().unwrap_or_default(),
        health: row.json().unwrap_or_default(),
        clock: row.take(),
        unfinished: row.take(),
    }
}

/// The company's account `id`, with its pool and its bill of `day`.
pub fn load(sql: Sql<'_>, id: AccountId, day: i64) -> Result<Option<Accounts>> {
    let accounts = "SELECT key, credits, health, clock, pool.unfinished,
            account.company, service, turns, busy, account.unfinished, bill
        FROM company_accounts AS account JOIN provider_pools AS pool ON key = account.pool
        LEFT JOIN ledger ON ledger.company = account.company AND day = ?2 WHERE id = ?1";
    sql.one(accounts, &values![id, day], |row| {
        let pool = decode_pool(row);
        let company = CompanyAccount {
            id,
            pool: pool.key.clone(),
            company: row.take(),
            service: row.take(),
            turns: row.json().unwrap_or_default(),
            busy: row.take(),
            unfinished: row.take(),
        };
        Accounts { pool, company, today: row.take() }
    })
}

pub fn pool(sql: Sql<'_>, key: &str) -> Result<Pool> {
    let pool = "SELECT key, credits, health, clock, unfinished FROM provider_pools WHERE key = ?1";
    Ok(sql.one(pool, &values![key], decode_pool)?.unwrap_or_default())
}

pub fn find(sql: Sql<'_>, pool: &str, company: &str) -> Result<Option<AccountId>> {
    sql.value(
        "SELECT id FROM company_accounts WHERE pool = ?1 AND company = ?2",
        &values![pool, company],
    )
}

/// The account of `company` in `pool`, which is opened if there is none.
pub fn find_or_open(sql: Sql<'_>, pool: &str, company: &str) -> Result<AccountId> {
    if let Some(id) = find(sql, pool, company)? {
        return Ok(id);
    }
    sql.execute(
        "INSERT INTO provider_pools (key) VALUES (?1) ON CONFLICT DO NOTHING",
        &values![pool],
    )?;
    let open = "INSERT INTO company_accounts (pool, company) VALUES (?1, ?2) RETURNING id";
    Ok(sql.value(open, &values![pool, company])?.unwrap_or_default())
}

pub fn save_pools<'a>(sql: Sql<'_>, pools: impl Iterator<Item = &'a Pool>) -> Result<()> {
    sql.execute_set(
        "INSERT INTO provider_pools (key, credits, health, clock, unfinished) $rows
         ON CONFLICT (key) DO UPDATE SET credits = excluded.credits, health = excluded.health,
            clock = excluded.clock, unfinished = excluded.unfinished",
        pools.map(|pool| {
            values![&pool.key, Json(&pool.credits), Json(&pool.health), pool.clock, pool.unfinished]
        }),
    )
}

pub fn save_companies<'a>(
    sql: Sql<'_>,
    accounts: impl Iterator<Item = &'a CompanyAccount>,
) -> Result<()> {
    sql.execute_set(
        "INSERT INTO company_accounts (id, pool, company, service, turns, busy, unfinished) $rows
         ON CONFLICT (id) DO UPDATE SET service = excluded.service, turns = excluded.turns,
            busy = excluded.busy, unfinished = excluded.unfinished",
        accounts.map(|it| {
            values![
                it.id,
                &it.pool,
                &it.company,
                it.service,
                Json(&it.turns),
                it.busy,
                it.unfinished
            ]
        }),
    )
}

pub fn save_bills<'a>(
    sql: Sql<'_>,
    day: i64,
    bills: impl Iterator<Item = (&'a String, &'a Bill)>,
) -> Result<()> {
    sql.execute_set(
        "INSERT INTO ledger (company, day, bill) $rows
         ON CONFLICT (company, day) DO UPDATE SET bill = excluded.bill",
        bills.map(|(company, bill)| values![company, day, *bill]),
    )
}

/// The bills of one `company` or of all, on one `day` or on every.
pub fn total_bill(sql: Sql<'_>, company: Option<&str>, day: Option<i64>) -> Result<Bill> {
    let bills = match company {
        Some(_) => "SELECT bill FROM ledger WHERE company = ?1 AND day = coalesce(?2, day)",
        None => "SELECT bill FROM ledger WHERE day = coalesce(?2, day)",
    };
    Ok(sql.column::<Bill>(bills, &values![company, day])?.into_iter().sum())
}

pub fn unfinished_by_company(sql: Sql<'_>) -> Result<HashMap<String, i64>> {
    let sums = "SELECT company, CAST(sum(unfinished) AS BIGINT) FROM company_accounts WHERE unfinished > 0 GROUP BY 1";
    Ok(sql.query(sums, &[], |row| (row.take(), row.take()))?.into_iter().collect())
}

/// A bill is stored as its figures, each a little-endian double, up to the last that is not zero.
impl<'a> Param<'a> for Bill {
    const KIND: Kind = Kind::Blob;

    fn encode(self) -> Value<'a> {
        let figures = self.figures();
        let Some(last) = figures.iter().rposition(|figure| *figure != 0.0) else {
            return Value::Null(Self::KIND);
        };
        Value::Blob(figures.map(f64::to_le_bytes)[..=last].concat().into())
    }
}

impl Column for Bill {
    fn decode(value: Value<'_>) -> Option<Self> {
        let bytes = match value {
            Value::Null(_) => Cow::default(),
            Value::Blob(bytes) => bytes,
            _ => return None,
        };
        let (figures, _) = bytes.as_chunks();
        Some(Self::from_figures(std::array::from_fn(|at| {
            figures.get(at).copied().map_or(0.0, f64::from_le_bytes)
        })))
    }
}
