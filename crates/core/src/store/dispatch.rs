//! Chooses the next batches: the company with the least service, its most urgent lane, and as many
//! of that lane's tasks as fit. Every step is an index lookup, so a backlog costs nothing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use llm_batcher_base::config::ProviderKind;
use llm_batcher_base::time::{DAY, Millis, spell};

use super::habits::Habit;
use super::lease::{Batch, QUEUED, Queued};
use super::tx::{Json, Result, Tx};
use super::{Lease, Spec, TaskId};
use crate::policy::credits::{Cause, Cost, Credits};
use crate::policy::fairness::{Level, Turns};
use crate::policy::packing::{Layout, Misfit, Packed};
use crate::policy::savings::Bill;
use crate::provider::Endpoint;

/// Steps in one transaction, so that a long run of failing tasks does not hold the lock.
const MOST_STEPS: usize = 512;

pub(super) struct Plan {
    pub leases: Vec<Lease>,
    /// When to look again, if nothing else happens first.
    pub alarm: Millis,
}

/// A provider account's row.
pub(super) struct Pool {
    pub key: String,
    pub credits: Credits,
    pub clock: f64,
}

/// A company's row in a pool.
pub(super) struct Share {
    pub id: i64,
    pub company: String,
    pub turns: Turns,
}

/// The first ready task of one priority at one desk.
struct Head {
    level: Level,
    place: TaskId,
    job: i64,
    lane: i64,
    group: Option<i64>,
    mine: bool,
}

enum Step {
    Lease(Box<Lease>),
    /// A task was failed, and the line has moved.
    Moved,
    /// Nothing can go for this reason, until a time or else until a request ends.
    Wait(String, Option<Millis>),
    /// This company must wait for one of its own requests; others need not.
    Pass(&'static str),
    Idle,
}

impl Tx<'_> {
    pub(super) fn dispatch(&self, plan: &mut Plan) -> Result<()> {
        let pools: HashSet<&str> =
            self.me.setup.endpoints.usable().map(|endpoint| endpoint.pool.as_str()).collect();
        let mut waits = HashMap::new();
        for key in pools {
            for steps in 1.. {
                match self.step(key)? {
                    Step::Lease(lease) => plan.leases.push(*lease),
                    Step::Moved => {}
                    Step::Wait(reason, until) => {
                        plan.alarm = plan.alarm.min(until.unwrap_or(Millis::MAX));
                        waits.insert(key.to_owned(), reason);
                        break;
                    }
                    Step::Pass(_) | Step::Idle => break,
                }
                if steps == MOST_STEPS {
                    plan.alarm = self.now;
                    break;
                }
            }
        }
        self.me.waits.replace(waits);
        Ok(())
    }

    fn step(&self, pool: &str) -> Result<Step> {
        let (mut after, mut otherwise) = ((f64::MIN, 0), Step::Idle);
        // Whether a peer has a batch that comes before ours. We then leave room for it.
        let mut behind = false;
        while let Some((id, company, service, Json(turns))) = self.first::<(i64, String, f64, _)>(
            "SELECT id, company, service, turns FROM shares
             WHERE pool = ? AND busy AND (service, id) > (?, ?) ORDER BY service, id LIMIT 1",
            (pool, after.0, after.1),
        )? {
            after = (service, id);
            let share = Share { id, company, turns };
            let (mut heads, theirs): (Vec<Head>, Vec<Head>) =
                self.heads(id)?.into_iter().partition(|head| head.mine);
            heads.dedup_by_key(|head| head.level.priority);
            if heads.is_empty() {
                behind |= !theirs.is_empty();
                continue;
            }
            let levels: Vec<Level> = heads.iter().map(|head| head.level).collect();
            let chosen = share.turns.choose(&levels, self.now);
            let outranked = chosen == 0
                && theirs.first().is_some_and(|head| head.level.priority > levels[0].priority);
            match self.try_batch(
                self.pool(pool)?,
                share,
                &heads[chosen],
                chosen == 0,
                behind || outranked,
            )? {
                Step::Pass(reason) => otherwise = Step::Wait(reason.into(), None),
                step => return Ok(step),
            }
        }
        Ok(otherwise)
    }

    /// The heads that this process or a live peer can send, most urgent first.
    fn heads(&self, share: i64) -> Result<Vec<Head>> {
        let desks: Vec<(i64, String, i64, bool)> = self.all(
            "SELECT desks.id, route, owner, processes.state IS 'live'
             FROM desks LEFT JOIN processes ON processes.id = keeper WHERE share = ?",
            [share],
        )?;
        let (mut heads, mut busy) = (Vec::new(), false);
        for (desk, route, owner, kept) in desks {
            let setup = &self.me.setup;
            let mine = owner == self.me.id
                || owner == 0
                    && setup.sends_for_peers
                    && setup.endpoints.on_route(&route, "").is_some();
            let mut below = u8::MAX;
            while let Some((priority, since, place, job, lane, group)) = self.first(
                "SELECT priority, due_at, place, job, lane, grp FROM tasks
                 WHERE desk = ? AND priority < ? AND state = 'ready' ORDER BY priority DESC, place LIMIT 1",
                (desk, below),
            )? {
                (below, busy) = (priority, true);
                if mine || kept {
                    heads.push(Head { level: Level { priority, since }, place, job, lane, group, mine });
                }
            }
        }
        if !busy {
            self.run("UPDATE shares SET busy = false WHERE id = ?", [share])?;
        }
        heads.sort_by_key(|head| (std::cmp::Reverse(head.level.priority), head.place));
        Ok(heads)
    }

    fn try_batch(
        &self,
        pool: Pool,
        mut share: Share,
        head: &Head,
        in_turn: bool,
        behind: bool,
    ) -> Result<Step> {
        let (hash, group, job_tasks): (String, _, _) =
            self.one("SELECT spec, group_name, total FROM jobs WHERE id = ?", [head.job])?;
        let spec = self.spec(&hash)?;
        let Some(endpoint) = self.me.setup.endpoints.on_route(&spec.route, &spec.provider) else {
            return Ok(Step::Pass("its provider is not configured here"));
        };
        if let Some(reason) = self.lacks_slot(&pool, endpoint, behind)? {
            return Ok(Step::Wait(reason, None));
        }
        let tasks = self.front_of_lane(head, &spec)?;
        let habit = self.habit(&spec.habit)?;
        let packed = match self.fit(&pool, &share.company, &spec, &habit, endpoint, &tasks)? {
            None => {
                return Ok(Step::Pass(
                    "the company's requests in flight may use up its `dailyTokens`",
                ));
            }
            Some(Ok(packed)) => packed,
            Some(Err(misfit)) => {
                self.give_up(tasks[0].id, misfit.into(), &spec, &mut habit.clone())?;
                return Ok(Step::Moved);
            }
        };
        let consolidated = packed.layout == Layout::Envelope;
        let on_trial = consolidated && spec.audits && habit.audit.demands_trial(job_tasks);
        if consolidated && self.awaits_evidence(&spec, &habit, head.lane, on_trial)? {
            return Ok(Step::Pass(
                "waiting for a trial batch to show whether the model batches these tasks well",
            ));
        }
        if let Some((reason, until)) = self.lacks_credits(&pool, endpoint, packed.cost, behind) {
            return Ok(Step::Wait(reason, Some(until)));
        }
        let tasks: Vec<Queued> = packed.members.iter().map(|&at| tasks[at]).collect();
        share.turns.serve(
            &tasks.iter().map(|task| task.priority).collect::<Vec<_>>(),
            in_turn,
            self.now,
        );
        self.run("UPDATE shares SET turns = ? WHERE id = ?", (Json(&share.turns), share.id))?;
        let batch = Batch {
            share: share.id,
            company: share.company,
            group,
            endpoint: Arc::clone(endpoint),
            spec,
        };
        Ok(Step::Lease(Box::new(Lease {
            on_trial,
            ..self.lease(pool, batch, &habit, &tasks, &packed)?
        })))
    }

    /// The lane's ready tasks from the head on, then any that a leaving batch can take along.
    fn front_of_lane(&self, head: &Head, spec: &Spec) -> Result<Vec<Queued>> {
        // Twice a batch, since retries and fresh tasks do not mix.
        let wanted = 2 * spec.max_tasks as usize;
        let sql = format!(
            "{QUEUED} lane = ? AND priority <= ? AND state = 'ready' ORDER BY priority DESC, place"
        );
        let mut tasks = Vec::new();
        self.each(&sql, (head.lane, head.level.priority), |row| {
            tasks.push(row.try_into()?);
            Ok(tasks.len() < wanted)
        })?;
        if let Some(group) = head.group.filter(|_| tasks.len() < wanted) {
            let sql = format!(
                "{QUEUED} grp = ? AND lane = ? AND state = 'held' ORDER BY priority DESC, place"
            );
            tasks.extend(self.all::<Queued>(&sql, (group, head.lane))?);
        }
        Ok(tasks)
    }

    /// Packs `tasks`. `None` if that must wait until the company's other requests are settled.
    pub(super) fn fit(
        &self,
        pool: &Pool,
        company: &str,
        spec: &Spec,
        habit: &Habit,
        endpoint: &Endpoint,
        tasks: &[Queued],
    ) -> Result<Option<Result<Packed, Misfit>>> {
        let candidates: Vec<_> =
            tasks.iter().map(|task| task.candidate(habit.allowance(spec))).collect();
        let mut room = spec.room(endpoint, &pool.credits, self.now);
        if room.layout == Layout::Envelope {
            room.tasks = habit.batch_limit(spec);
        }
        let requests_bind = |requests| pool.credits.is_short_of(endpoint.quota, requests, self.now);
        let configured = self.me.setup.config.companies.get(company);
        let Some(daily) = configured.map_or(spec.daily_tokens, |company| company.daily_tokens)
        else {
            return Ok(Some(spec.pack(&candidates, &room, endpoint, requests_bind)));
        };
        let left = daily as f64 - self.bill_of_today(company)?.tokens;
        let reserved: f64 = self
            .value("SELECT total(tokens) FROM requests WHERE company = ?", [company])?
            .unwrap_or(0.0);
        let [at_best, at_worst] = [left, left - reserved].map(|left| {
            room.budget = Some(left as u32);
            spec.pack(&candidates, &room, endpoint, requests_bind)
        });
        Ok((at_best == at_worst).then_some(at_best))
    }

    fn lacks_slot(&self, pool: &Pool, endpoint: &Endpoint, behind: bool) -> Result<Option<String>> {
        let in_flight = self.in_flight(&pool.key)?;
        let Endpoint { name, max_concurrent, .. } = endpoint;
        Ok(
            if endpoint.kind == ProviderKind::LlmBatch
                && in_flight > 0
                && !pool.credits.knows_limits(self.now)
            {
                Some(format!(
                    "waiting for the first reply of provider `{name}`, which tells its credits"
                ))
            } else if in_flight >= *max_concurrent {
                Some(format!(
                    "waiting for a slot: provider `{name}` is at its concurrency limit (`maxConcurrent` {max_concurrent})"
                ))
            } else if behind && in_flight + 1 == *max_concurrent {
                Some(format!(
                    "waiting for a slot at provider `{name}`: it is another process's turn"
                ))
            } else {
                None
            },
        )
    }

    pub(super) fn lacks_credits(
        &self,
        pool: &Pool,
        endpoint: &Endpoint,
        cost: Cost,
        behind: bool,
    ) -> Option<(String, Millis)> {
        let wait = pool.credits.wait_for(endpoint.quota, cost, behind.into(), self.now)?;
        let (name, span) = (&endpoint.name, spell(wait.until - self.now));
        let reason = match wait.cause {
            Cause::Throttled => format!(
                "provider `{name}` is paused for {span} after a rate limit refusal (HTTP 429)"
            ),
            Cause::LimitsUnknown => {
                format!("requests are spaced until provider `{name}` has told its rate limits")
            }
            Cause::Limit(meter) => format!(
                "waiting for credits: the {meter} rate limit of provider `{name}` allows the next batch in {span}"
            ),
        };
        Some((reason, wait.until))
    }

    pub(super) fn in_flight(&self, pool: &str) -> Result<u32> {
        Ok(self.value("SELECT count(*) FROM requests WHERE pool = ?", [pool])?.unwrap_or(0))
    }

    pub(super) fn bill_of_today(&self, company: &str) -> Result<Bill> {
        let sql = "SELECT bill FROM ledger WHERE company = ? AND day = ?";
        Ok(self.value(sql, (company, self.now / DAY))?.unwrap_or_default())
    }

    pub(super) fn pool(&self, key: &str) -> Result<Pool> {
        let row = self.first("SELECT credits, clock FROM pools WHERE key = ?", [key])?;
        let (Json(credits), clock) = row.unwrap_or((Json(Credits::default()), 0.0));
        Ok(Pool { key: key.into(), credits, clock })
    }

    pub(super) fn save_pool(&self, pool: &Pool) -> Result<()> {
        let sql = "UPDATE pools SET credits = ?, clock = ? WHERE key = ?";
        self.run(sql, (Json(&pool.credits), pool.clock, &pool.key)).map(drop)
    }
}
