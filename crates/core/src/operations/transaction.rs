//! What an operation has to work with.

use std::sync::Arc;

use llm_batcher_base::time::{DAY, Millis};

use super::effects::Effects;
use super::process::Process;
use super::rows::Rows;
use crate::cost::CostModel;
use crate::policy::terms::ProviderTerms;
use crate::queue::job::Job;
use crate::spec::Spec;
use crate::storage::{self, Moment, Result, Sql};

pub struct Transaction<'a> {
    pub sql: Sql<'a>,
    pub rows: Rows<'a>,
    pub effects: Effects,
    pub(super) me: &'a Process,
    /// The queue's time, for deadlines; and the wall clock's, for days and for people.
    pub now: Millis,
    pub wall: Millis,
}

impl<'a> Transaction<'a> {
    pub fn new(sql: Sql<'a>, me: &'a Process, moment: Moment) -> Self {
        let Moment { now, wall } = moment;
        Self { sql, rows: Rows::new(sql, moment), effects: Effects::default(), me, now, wall }
    }

    /// How far the queue's clock is ahead of the wall's.
    pub fn skew(&self) -> Millis {
        self.now - self.wall
    }

    pub(super) fn today(&self) -> i64 {
        self.wall / DAY
    }

    /// `None` if it is damaged.
    pub(super) fn spec(&self, hash: &str) -> Result<Option<Arc<Spec>>> {
        if let Some(spec) = self.me.cached_spec(hash) {
            return Ok(Some(spec));
        }
        let spec = match hash.split_once('/') {
            Some((stored, suffix)) => {
                match self.spec(stored)?.and_then(|spec| spec.variant(suffix)) {
                    // This process may yet take an equal call, and must then send its conversation.
                    Some(variant) if variant.is_blanked() => return Ok(Some(Arc::new(variant))),
                    variant => variant,
                }
            }
            None => storage::jobs::spec(self.sql, hash)?
                .and_then(|body| Spec::stored_as(hash.into(), body).ok()),
        };
        Ok(spec.map(|spec| self.me.cache_spec(&Arc::new(spec))))
    }

    pub(super) fn spec_of(&self, job: &Job) -> Result<Option<Arc<Spec>>> {
        job.spec.as_ref().map_or(Ok(None), |hash| self.spec(hash))
    }

    /// The same, at the model that the job's test is of.
    pub(super) fn tested_spec(&self, job: &Job) -> Result<Option<Arc<Spec>>> {
        let serving = job.selection.as_ref().and_then(|it| it.serving);
        self.spec_of(job)?.map_or(Ok(None), |spec| self.spec(&spec.hash_served_by(serving)))
    }

    /// The terms of the provider of `spec`, if this process has it.
    pub(super) fn terms(&self, spec: &Spec) -> Option<ProviderTerms> {
        let endpoint =
            self.me.setup.on_route(&spec.destination.route, &spec.destination.provider)?;
        Some(endpoint.terms_at(self.wall))
    }

    /// Lets `ask` price tasks of `job`, if this process has their provider.
    pub(super) fn price<T>(
        &mut self,
        job: &Job,
        ask: impl FnOnce(CostModel<'_>) -> T,
    ) -> Result<Option<T>> {
        let Some(spec) = self.tested_spec(job)? else { return Ok(None) };
        let Some(terms) = self.terms(&spec) else { return Ok(None) };
        let profiles = self.rows.profiles(&spec, &job.company)?;
        Ok(Some(ask(CostModel { spec: &spec, terms: &terms, profiles: &profiles, now: self.now })))
    }
}
