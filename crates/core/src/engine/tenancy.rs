//! A view of the engine that reaches one company only.
//!
//! The tools of a caller whose token fixes the company are given such a view and nothing else. A
//! tool that forgets about companies can therefore be refused, but cannot reach another's data.

use std::sync::Arc;

use super::Engine;
use crate::operations::query::Query;
use crate::setup::DEFAULT_COMPANY;
use crate::task::Error;

impl Engine {
    /// The same running engine, with only `company`'s tasks, state, figures and files in reach.
    pub fn confined_to(&self, company: &str) -> Arc<Self> {
        Arc::new(Self {
            setup: self.setup.confined_to(company),
            store: self.store.clone(),
            http: Arc::clone(&self.http),
            local_jobs: Arc::clone(&self.local_jobs),
            workers: Arc::clone(&self.workers),
            requests: self.requests.clone(),
            stopped: self.stopped.clone(),
        })
    }

    /// The company that this view is confined to.
    pub fn tenant(&self) -> Option<&str> {
        self.setup.tenant.as_deref()
    }

    /// The company that a caller means by naming this one, or by naming none.
    pub fn company(&self, named: Option<String>) -> Result<String, Error> {
        Ok(self.confine(named)?.unwrap_or(DEFAULT_COMPANY.into()))
    }

    pub(super) fn confine(&self, named: Option<String>) -> Result<Option<String>, Error> {
        let Some(tenant) = self.tenant() else { return Ok(named) };
        if named.is_some_and(|named| named != tenant) {
            let problem = format!("must be `{tenant}`, which your token stands for; leave it out");
            return Err(Error::argument("company", problem));
        }
        Ok(Some(tenant.into()))
    }

    pub(super) fn confine_query(&self, query: Query) -> Result<Query, Error> {
        Ok(Query { company: self.confine(query.company)?, ..query })
    }
}
