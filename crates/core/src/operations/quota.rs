//! Keeps one company from taking all of the store.

use std::num::NonZeroUsize;

use super::Transaction;
use crate::storage::{Result, state};
use crate::task::Error;

/// Why `company` may not add `more` tasks to the `unfinished` ones of all companies, if it may not.
///
/// Where several companies are configured, half of the queue is kept for them in equal parts.
pub(super) fn refuse_tasks(
    tx: &mut Transaction<'_>,
    company: &str,
    unfinished: i64,
    more: i64,
) -> Result<Option<Error>> {
    let setup = &tx.me.setup;
    let (limit, companies) =
        (setup.config.limits.max_waiting_tasks.get() as i64, setup.companies.now());
    let own_limit =
        companies.get(company).and_then(|it| it.max_waiting_tasks).map(|it| it.get() as i64);
    let free = limit - unfinished - more;
    let refusal = |cause: String, setting: &str| {
        Ok(Some(Error::Store(format!(
            "the queue is full: {cause}. Submit again when it has drained, cancel some, or raise `{setting}`"
        ))))
    };
    if free < 0 {
        return refusal(
            format!("it holds at most {limit} waiting tasks"),
            "limits.maxWaitingTasks",
        );
    }
    if own_limit.is_none() && (companies.len() < 2 || free >= limit / 2) {
        return Ok(None);
    }
    let waiting = tx.rows.unfinished_by_company()?;
    let of = |company: &str| waiting.get(company).copied().unwrap_or(0);
    if let Some(own_limit) = own_limit.filter(|limit| of(company) + more > *limit) {
        let cause = format!("company `{company}` may have {own_limit} waiting tasks");
        return refusal(cause, &format!("companies.{company}.maxWaitingTasks"));
    }
    let part = if companies.len() < 2 { 0 } else { limit / 2 / companies.len() as i64 };
    let others = companies.keys().filter(|name| *name != company);
    if free < others.map(|name| (part - of(name)).max(0)).sum() {
        let cause = format!(
            "it holds at most {limit} waiting tasks, and keeps room for {part} of each other company"
        );
        return refusal(cause, "limits.maxWaitingTasks");
    }
    Ok(None)
}

/// Sets `key` to some JSON, or deletes it. A company that is over its limit may still shrink.
pub fn set_state(
    tx: &Transaction<'_>,
    company: &str,
    key: &str,
    json: Option<&str>,
) -> Result<Result<()>> {
    let config = &tx.me.setup.config;
    let (limit, setting): (NonZeroUsize, _) =
        match tx.me.setup.companies.now().get(company).and_then(|it| it.max_state_bytes) {
            Some(own) => (own, format!("companies.{company}.maxStateBytes")),
            None => (config.limits.max_state_bytes, "limits.maxStateBytes".into()),
        };
    let (before, replaced) = state::sizes(tx.sql, company, key)?;
    let after = before.saturating_sub(replaced) + json.map_or(0, |json| key.len() + json.len());
    if after > before.max(limit.get()) {
        let problem = format!(
            "would bring the company's state to {after} bytes, over its {limit}; delete keys that \
             are no longer used, or raise `{setting}`"
        );
        return Ok(Err(Error::argument("value", problem)));
    }
    state::set(tx.sql, company, key, json, after).map(Ok)
}
