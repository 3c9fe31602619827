//! A task, and the states that it passes through.

use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};
use strum::{EnumDiscriminants, EnumString, IntoStaticStr, VariantArray};

use super::{JobId, RequestId, TaskId};
use crate::cost::bill::Bill;
use crate::failure::TaskFailure;
use crate::policy::packing::{Candidate, Size};
use crate::policy::retry::History;
use crate::policy::selector::Check;
use crate::policy::selector::{Answerer, Plan};
use crate::spec::Serving;

#[derive(Debug, Clone, Default, PartialEq, EnumDiscriminants)]
#[strum_discriminants(
    name(StateName),
    derive(EnumString, IntoStaticStr),
    strum(serialize_all = "lowercase")
)]
pub enum State {
    /// In its group's open window.
    Held,
    #[default]
    Ready,
    /// Until its `due_at`, after a failed attempt.
    Delayed,
    /// Its submitter has gone.
    Parked,
    /// It waits for checks of other tasks of its job. It may have an answer, which does not count yet.
    Withheld,
    /// It will take the answer of an equal task of its job, whose place in line it shares.
    Following,
    /// Only this request may record an outcome.
    Running(RequestId),
    /// A scheduled action, which its submitter is carrying out.
    Acting,
    Ended(Ending, Millis),
}

/// A change of state that the store makes to many tasks at once, without loading them.
#[derive(Debug, Clone, Copy)]
pub struct Transition {
    pub from: &'static [StateName],
    pub to: StateName,
}

impl Transition {
    pub const PARK: Self = Self {
        from: &[StateName::Held, StateName::Ready, StateName::Delayed],
        to: StateName::Parked,
    };
    pub const RESUME: Self = Self { from: &[StateName::Parked], to: StateName::Ready };
    pub const CLOSE_WINDOW: Self = Self { from: &[StateName::Held], to: StateName::Ready };
    pub const END_DELAY: Self = Self { from: &[StateName::Delayed], to: StateName::Ready };
    pub const RETEST: Self =
        Self { from: &[StateName::Ready, StateName::Parked], to: StateName::Withheld };
    pub const END_TEST: Self = Self { from: &[StateName::Withheld], to: StateName::Ready };
}

impl StateName {
    /// The task will come to an outcome without waiting for another task of its job.
    pub const MOVING: &[Self] = &[Self::Ready, Self::Running, Self::Delayed, Self::Parked];
}

#[derive(Debug, Clone, PartialEq)]
pub enum Ending {
    Done(String),
    Failed(TaskFailure),
    Cancelled,
    Expired,
    /// Its row had nothing to ask about.
    Skipped,
}

/// Why the queue itself has failed a task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QueueFault {
    OwnerLost,
    Stalled,
    /// So many processes have died while sending it.
    Crashed(u32),
    Panicked,
    Damaged,
    ActionCutShort,
}

/// A [`State`], as callers tell them apart.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[derive(Serialize, Deserialize, IntoStaticStr, VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Done,
    Failed,
    Cancelled,
    Expired,
    Skipped,
    Running,
    #[default]
    Queued,
}

impl Status {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_pending(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }
}

impl State {
    pub fn status(&self) -> Status {
        match self {
            Self::Held
            | Self::Ready
            | Self::Delayed
            | Self::Parked
            | Self::Withheld
            | Self::Following => Status::Queued,
            Self::Running(_) | Self::Acting => Status::Running,
            Self::Ended(Ending::Done(_), _) => Status::Done,
            Self::Ended(Ending::Failed(_), _) => Status::Failed,
            Self::Ended(Ending::Cancelled, _) => Status::Cancelled,
            Self::Ended(Ending::Expired, _) => Status::Expired,
            Self::Ended(Ending::Skipped, _) => Status::Skipped,
        }
    }
}

/// An answer by any plan but asking alone that does not count yet, as it is withheld or being checked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BatchedAnswer {
    pub batched: String,
    #[serde(flatten)]
    pub plan: Plan,
    /// A lone answer that differed, if a second is being asked for.
    pub first_lone: Option<String>,
    /// What it saves, once the task is done.
    #[serde(default, rename = "credit")]
    pub saving: Bill,
    /// When it came, if that was in this job.
    #[serde(default)]
    pub answered_at: Millis,
    /// It is reused from a job whose own test has passed it, and is withheld only in case its size is condemned.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_proven: bool,
}

impl BatchedAnswer {
    pub fn new(answer: &str, plan: Plan, saving: Bill) -> Self {
        Self { batched: answer.into(), plan, saving, ..Self::default() }
    }
}

/// What can change about a task, and what decides the changes. Its prompt is kept apart.
#[derive(Debug, Clone, Default)]
pub struct Task {
    pub id: TaskId,
    pub job: JobId,
    pub priority: u8,
    /// It changes only through the methods below, or a [`Transition`].
    state: State,
    pub size: Size,
    pub history: History,
    /// How often its process died, or its prompt was never built, while it was running.
    pub crashes: u32,
    /// When it became ready, or will; or when it was withheld.
    pub due_at: Millis,
    pub expires_at: Option<Millis>,
    pub sent_at: Option<Millis>,
    pub batch_size: Option<u32>,
    /// Who gave its answer, or the one that is withheld.
    pub answerer: Answerer,
    /// Its share of the requests that it was in.
    pub bill: Bill,
    pub audit: Option<BatchedAnswer>,
    /// How its batched answer fared.
    pub check: Option<Check>,
    /// Why its last attempt failed.
    pub note: Option<TaskFailure>,
    /// Part of its row could not be read, so it must not be sent.
    pub damaged: bool,
    pub news: News,
}

/// What has happened to a task since it was loaded, for its job and the monitor to count.
#[derive(Debug, Clone, Copy, Default)]
pub struct News {
    /// The status that it has ended from.
    pub ended_from: Option<Status>,
    pub billed: Bill,
    /// The part of that which no request has told of.
    pub credited: Bill,
    /// It has ended as a follower, so no other task waits for it.
    pub was_following: bool,
    /// When the batched answer came that has just been checked.
    pub batched_at: Millis,
    /// It has failed and may be asked again, or a classifier may yet learn from it.
    pub keeps_input: bool,
    /// This cheaper provider has failed it as it would any task. Its `note` says how.
    pub failed_by: Option<Answerer>,
}

impl Task {
    pub fn new(id: TaskId, job: JobId, state: State, due_at: Millis) -> Self {
        Self { id, job, state, due_at, ..Self::default() }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn status(&self) -> Status {
        self.state.status()
    }

    pub fn answer(&self) -> Option<&str> {
        if let State::Ended(Ending::Done(answer), _) = &self.state { Some(answer) } else { None }
    }

    pub fn error(&self) -> Option<&TaskFailure> {
        if let State::Ended(Ending::Failed(error), _) = &self.state { Some(error) } else { None }
    }

    /// How its answer came.
    pub fn plan(&self) -> Plan {
        Plan { answerer: self.answerer, size: self.batch_size.unwrap_or(1) }
    }

    /// The model that it was last sent to.
    pub fn serving(&self) -> Serving {
        self.history.troubles.serving
    }

    pub fn set_plan(&mut self, plan: Plan) {
        self.answerer = plan.answerer;
        self.batch_size = (plan != Plan::CLASSIFIER).then_some(plan.size);
    }

    /// Gives it an `answer` that does not count yet.
    pub fn set_audit(&mut self, answer: BatchedAnswer) {
        self.set_plan(answer.plan);
        self.audit = Some(answer);
    }

    /// Whether its next attempt goes by its job's plan, and not to the job's own model alone.
    pub fn follows_plan(&self) -> bool {
        self.audit.is_none() && self.history.batch_limit != Some(1)
    }

    /// False if it has not been sent yet, or has taken the answer of an equal task or an earlier run.
    pub fn was_asked(&self) -> bool {
        self.sent_at.is_some() && self.bill.repeats == 0.0
    }

    /// False if it has only been given to a request, which changes nothing of its job.
    pub fn concerns_its_job(&self) -> bool {
        !matches!(self.state, State::Running(_)) || self.news.billed != Bill::default()
    }

    /// False once it has been cancelled or taken over, so that a late reply changes nothing.
    pub fn is_leased_to(&self, request: RequestId) -> bool {
        self.state == State::Running(request)
    }

    /// Gives it to a `request` of so many tasks.
    pub fn start(&mut self, request: RequestId, batch_size: u32, now: Millis) {
        self.state = State::Running(request);
        self.batch_size = Some(batch_size);
        self.sent_at.get_or_insert(now);
    }

    /// Gives it to a `request` that trains its job's classifier, and sends nothing.
    pub fn stand_for_training(&mut self, request: RequestId) {
        self.state = State::Running(request);
    }

    /// Whatever befell the training was none of its doing.
    pub fn end_training(&mut self, now: Millis) {
        self.crashes = 0;
        self.withhold(now);
    }

    pub fn park(&mut self) {
        self.state = State::Parked;
    }

    pub fn withhold(&mut self, now: Millis) {
        self.state = State::Withheld;
        self.due_at = now;
    }

    /// Has it wait for the answer of an equal task.
    pub fn follow_leader(&mut self) {
        self.state = State::Following;
    }

    /// Has it asked after all, since the task that it followed was cancelled.
    pub fn take_lead(&mut self, is_under_test: bool) {
        self.state = if is_under_test { State::Withheld } else { State::Ready };
    }

    /// The only way a task ends, which makes it end once.
    pub fn end(&mut self, ending: Ending, now: Millis) {
        if !self.state.status().is_pending() {
            return;
        }
        self.news.ended_from = Some(self.state.status());
        self.news.was_following = self.state == State::Following;
        self.history.attempts += u32::from(matches!(ending, Ending::Done(_)) && self.was_asked());
        self.expires_at = None;
        self.audit = None;
        self.note = None;
        self.state = State::Ended(ending, now);
    }

    pub fn fail(&mut self, error: impl Into<TaskFailure>, now: Millis) {
        self.end(Ending::Failed(error.into()), now);
    }

    /// Ends it with the `answer` of an equal task, which makes a `saving`.
    pub fn repeat(&mut self, answer: &str, plan: Plan, saving: Bill, now: Millis) {
        self.follow_leader();
        self.set_plan(plan);
        self.sent_at = Some(now);
        self.charge(saving);
        self.end(Ending::Done(answer.into()), now);
    }

    /// Ends it as its `leader` has ended. An answer makes a `saving`.
    pub fn end_like(&mut self, leader: &Self, saving: Bill) {
        match &leader.state {
            State::Ended(Ending::Done(answer), at) => {
                self.history.troubles.serving = leader.serving();
                self.repeat(answer, leader.plan(), saving, *at)
            }
            State::Ended(ending, at) => self.end(ending.clone(), *at),
            _ => unreachable!("only a task that has ended is followed to its end"),
        }
    }

    /// Gives a task that has failed a new start. What it has cost stays on its bill.
    pub fn reopen(&mut self, goes_alone: bool, now: Millis) {
        let History { allowance, bounded, .. } = self.history;
        let batch_limit = goes_alone.then_some(1);
        self.history = History { allowance, bounded, batch_limit, ..History::default() };
        self.crashes = 0;
        self.check = None;
        self.batch_size = None;
        self.answerer = Answerer::Own;
        self.requeue(0, now);
    }

    /// Returns it to its old place in line, `after` a delay.
    pub fn requeue(&mut self, after: Millis, now: Millis) {
        self.state = if after > 0 { State::Delayed } else { State::Ready };
        self.due_at = now + after;
    }

    pub fn charge(&mut self, share: Bill) {
        self.bill += share;
        self.news.billed += share;
    }

    /// Adds the `saving` of an answer that was withheld.
    pub fn add_saving(&mut self, saving: Bill, now: Millis) {
        self.charge(saving);
        if saving.repeats > 0.0 {
            self.sent_at.get_or_insert(now);
        } else {
            self.news.credited += saving;
        }
    }

    pub fn candidate(&self, usual_allowance: u32) -> Candidate {
        Candidate {
            size: self.size,
            allowance: self.history.allowance.unwrap_or(usual_allowance),
            bounded: self.history.bounded,
            batch_limit: self.history.batch_limit,
        }
    }
}
