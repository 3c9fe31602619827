//! What a request draws on: a provider's credits, a company's turn, and the company's day.

use super::AccountId;
use crate::cost::bill::Bill;
use crate::policy::credits::Credits;
use crate::policy::fairness::Turns;
use crate::policy::health::Health;

/// One account at a provider: a URL, a model and a key.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pool {
    pub key: String,
    pub credits: Credits,
    pub health: Health,
    /// The service of the company that was served last.
    pub clock: f64,
    pub unfinished: i64,
}

/// A company's standing in a pool.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CompanyAccount {
    pub id: AccountId,
    pub pool: String,
    pub company: String,
    pub service: f64,
    pub turns: Turns,
    /// It may have ready tasks. Cleared when it is found to have none.
    pub busy: bool,
    pub unfinished: i64,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Accounts {
    pub pool: Pool,
    pub company: CompanyAccount,
    /// What the company has used since 00:00 UTC, in all pools.
    pub today: Bill,
}
