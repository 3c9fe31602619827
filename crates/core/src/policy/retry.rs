//! What becomes of a task whose request brought no answer.

use llm_batcher_base::time::{MINUTE, Millis, SECOND, spell};
use serde::{Deserialize, Serialize};

use super::backoff::Backoff;
use super::credits::PAUSES;
use super::health::{Blame, Health, Try};
use crate::failure::{Code, TaskFailure};

/// How long a task puts up with nothing but 429s.
pub const THROTTLE_PATIENCE: Millis = 10 * MINUTE;
/// How much of a failing provider's `Retry-After` a task waits out, if a fallback could answer it meanwhile.
pub const WAIT_BEFORE_FALLBACK: Millis = SECOND;
const RETRIES: Backoff = Backoff { first: SECOND / 2, factor: 2.0, longest: 32 * SECOND };
/// An output cap is not shrunk below this to please a provider.
const SMALLEST_CAP: u32 = 256;
/// Outages after which a task gets its attempts back. More may be its own doing, if it crashes a
/// server that restarts.
const MOST_OUTAGES: u32 = 5;
/// Failures of a flaky provider that cost a task no attempt, and the longest wait after one.
const MOST_FREE_RETRIES: u32 = 20;
const LONGEST_FREE_WAIT: Millis = 8 * SECOND;

/// Why a task has no answer.
#[derive(Debug, Clone, PartialEq)]
pub enum Setback {
    /// The reply held no answer that can be trusted.
    Doubt(TaskFailure),
    /// Its answer seemed to be another task's. If that was not `is_seen` in the answer itself, it was in many of its batch.
    Misplaced {
        is_seen: bool,
    },
    /// The reply reached its output cap before this answer ended.
    CutOff(TaskFailure),
    /// A refused connection, a 5xx, a timeout or a broken stream.
    Transient {
        cause: TaskFailure,
        delay: Option<Millis>,
    },
    Throttled {
        delay: Option<Millis>,
    },
    /// Refused for its size.
    Oversized(TaskFailure),
    /// Refused for its content or form, which may be the fault of one task.
    Rejected(TaskFailure),
    /// Rejected for no cause that was given, which may be its enforced schema.
    SchemaDoubted,
    /// Asking again cannot help.
    Final(TaskFailure),
    /// It was not sent, or its sender went away. No fault of the task's.
    Returned,
}

/// What a task carries from one attempt to the next.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct History {
    pub attempts: u32,
    pub batch_limit: Option<u32>,
    pub allowance: Option<u32>,
    /// The allowance is the caller's or the provider's bound, and may not grow.
    pub bounded: bool,
    pub troubles: Troubles,
}

/// What few tasks ever have to carry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Troubles {
    /// How long it has had nothing but 429s.
    throttled_for: Option<Millis>,
    /// When the provider last failed to answer it.
    pub failed_at: Option<Millis>,
    /// The size of that request.
    failed_among: u32,
    /// Retries that cost no attempt, since the provider was failing others too.
    #[serde(rename = "excused")]
    free_retries: u32,
    /// Outages after which it got its attempts back.
    #[serde(rename = "pardons")]
    outages: u32,
    unless_outage: Option<AfterProbe>,
    /// It goes without an enforced schema, to see whether that is what was rejected.
    pub tests_schema: bool,
    /// Its last reply held no valid answer, which a lone retry tells the model.
    pub was_invalid: bool,
    /// Its answer ends at the cap of an API's caller, who gets it all the same.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_cut_off: bool,
    /// The place among its job's fallbacks of the model that it was last sent to, and so of its answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serving: Option<u8>,
    /// How often a provider's failure would have ended it, but for a fallback.
    #[serde(skip_serializing_if = "is_zero")]
    passed_on: u32,
}

/// What follows a task's last attempt, if a probe shows that the provider was not down.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum AfterProbe {
    TryAlone,
    Fail,
}

/// The request that failed.
#[derive(Debug, Clone, Copy)]
pub struct Attempt {
    pub tasks: u32,
    /// The tasks shared one prompt.
    pub consolidated: bool,
    pub input: u32,
    /// Without any room for reasoning.
    pub output_cap: u32,
    pub max_attempts: u32,
    /// Since the task was last made ready.
    pub since_last: Millis,
    pub blame: Blame,
    pub now: Millis,
    /// From 0 to 1. The same for the whole batch, so that it comes back together.
    pub jitter: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Next {
    Retry {
        after: Millis,
        note: Option<TaskFailure>,
    },
    Fail(TaskFailure),
    /// It would fail, but a probe must first show that the provider is not down.
    AwaitProbe {
        note: TaskFailure,
    },
}

impl History {
    pub fn on_failure(&mut self, setback: Setback, attempt: &Attempt) -> Next {
        let at_once = Next::Retry { after: 0, note: None };
        let throttled_for = self.troubles.throttled_for.take();
        if !matches!(setback, Setback::Returned | Setback::Throttled { .. }) {
            self.troubles.tests_schema = false;
            self.troubles.was_invalid = matches!(setback, Setback::Doubt(_));
        }
        match setback {
            Setback::Returned => at_once,
            Setback::Misplaced { .. } => {
                self.batch_limit = Some(1);
                at_once
            }
            Setback::SchemaDoubted => {
                // The limit keeps the batch together.
                (self.troubles.tests_schema, self.batch_limit) = (true, Some(attempt.tasks));
                at_once
            }
            Setback::Throttled { delay } => {
                // A longer gap than a 429 explains was a sleeping machine, or a paused job.
                let gap = attempt.since_last.clamp(0, delay.unwrap_or(0).max(PAUSES.longest));
                let so_far =
                    *self.troubles.throttled_for.insert(throttled_for.map_or(0, |span| span + gap));
                give_up_throttled(delay, so_far).map_or(at_once, Next::Fail)
            }
            Setback::Oversized(_) | Setback::Rejected(_) if attempt.tasks > 1 => {
                self.batch_limit = Some(attempt.tasks.div_ceil(2));
                at_once
            }
            // Some providers count the whole cap against the context or the rate limit.
            Setback::Oversized(_) if attempt.output_cap > attempt.input.max(SMALLEST_CAP) => {
                (self.allowance, self.bounded) =
                    (Some((attempt.output_cap / 4).max(SMALLEST_CAP)), true);
                at_once
            }
            Setback::Oversized(cause) => self.fail(cause),
            Setback::Rejected(error) | Setback::Final(error) => self.fail(error),
            Setback::Doubt(cause) => self.doubt(cause, attempt),
            Setback::CutOff(cause) => {
                if !self.bounded {
                    let share = (attempt.output_cap / attempt.tasks).saturating_mul(4);
                    self.allowance = Some(share.max(self.allowance.unwrap_or(0)));
                }
                self.doubt(cause, attempt)
            }
            Setback::Transient { cause, delay }
                if attempt.blame == Blame::Provider
                    && self.troubles.free_retries < MOST_FREE_RETRIES =>
            {
                (self.troubles.failed_at, self.troubles.failed_among) =
                    (Some(attempt.now), attempt.tasks);
                let wait = backoff(self.troubles.free_retries, attempt).min(LONGEST_FREE_WAIT);
                self.troubles.free_retries += 1;
                Next::Retry {
                    after: delay.unwrap_or(0).clamp(wait, THROTTLE_PATIENCE),
                    note: Some(cause),
                }
            }
            Setback::Transient { cause, delay } => {
                // One task can be what breaks a server, so the last attempt is alone here too.
                if self.attempts + 2 >= attempt.max_attempts && attempt.blame != Blame::Unclear {
                    self.batch_limit = Some(1);
                }
                self.back_off(cause, delay, attempt)
            }
        }
    }

    /// What a request of so many `tasks` is to this one of them.
    pub fn kind_of_try(&self, tasks: u32) -> Try {
        match self.troubles.failed_at {
            None => Try::First,
            Some(_) if tasks >= self.troubles.failed_among => Try::Repeat,
            Some(_) => Try::Smaller,
        }
    }

    /// Judges its last failure, now that the provider works. If that fell into an outage, its
    /// attempts are given back. Returns whether it may go on.
    pub fn review(&mut self, health: &Health) -> bool {
        let troubles = &mut self.troubles;
        let was_outage = troubles.failed_at.is_some_and(|at| health.was_down_at(at));
        match troubles.unless_outage.take() {
            _ if was_outage && troubles.outages < MOST_OUTAGES => {
                (self.attempts, troubles.failed_at) = (0, None);
                troubles.outages += 1;
            }
            Some(AfterProbe::TryAlone) => self.batch_limit = Some(1),
            Some(AfterProbe::Fail) => {
                self.attempts += 1;
                return false;
            }
            None => {}
        }
        true
    }

    /// Takes back a failure that is the provider's, unless it has met one for each of so many `providers`.
    pub fn pass_on(&mut self, providers: usize) -> bool {
        let goes_on = (self.troubles.passed_on as usize) < providers;
        if goes_on {
            self.troubles.passed_on += 1;
            self.attempts = self.attempts.saturating_sub(1);
        }
        goes_on
    }

    /// Readies it for the model that is now `serving`. Another's outage costs it no attempt.
    pub fn turn_to(&mut self, serving: Option<u8>) {
        let troubles = &mut self.troubles;
        if std::mem::replace(&mut troubles.serving, serving) != serving
            && troubles.outages < MOST_OUTAGES
        {
            (troubles.unless_outage, troubles.throttled_for) = (None, None);
            if troubles.failed_at.take().is_some() {
                self.attempts = 0;
                troubles.outages += 1;
            }
        }
    }

    fn fail(&mut self, error: TaskFailure) -> Next {
        self.attempts += 1;
        Next::Fail(error)
    }

    fn doubt(&mut self, cause: TaskFailure, attempt: &Attempt) -> Next {
        // No task fails for what happened in company, even with a single attempt allowed.
        if !attempt.consolidated && self.attempts + 1 >= attempt.max_attempts {
            return self.fail(cause);
        }
        self.attempts += 1;
        let last = self.attempts + 1 >= attempt.max_attempts;
        self.batch_limit = Some(if last { 1 } else { (attempt.tasks / 2).max(1) });
        Next::Retry { after: 0, note: Some(cause) }
    }

    fn back_off(&mut self, cause: TaskFailure, asked: Option<Millis>, attempt: &Attempt) -> Next {
        let has_failed_before = self.troubles.failed_at.replace(attempt.now).is_some();
        self.troubles.failed_among = attempt.tasks;
        if self.attempts + 1 >= attempt.max_attempts {
            // It stayed in its batch while the provider was in doubt.
            let is_owed_a_try_alone = has_failed_before && attempt.tasks > 1;
            if attempt.blame == Blame::Unclear && self.troubles.outages < MOST_OUTAGES {
                self.troubles.unless_outage =
                    Some(if is_owed_a_try_alone { AfterProbe::TryAlone } else { AfterProbe::Fail });
                return Next::AwaitProbe { note: cause };
            }
            if !is_owed_a_try_alone {
                return self.fail(cause);
            }
            self.batch_limit = Some(1);
            return Next::Retry { after: 0, note: Some(cause) };
        }
        let after = asked.unwrap_or(0).clamp(backoff(self.attempts, attempt), THROTTLE_PATIENCE);
        self.attempts += 1;
        Next::Retry { after, note: Some(cause) }
    }
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

fn backoff(earlier_failures: u32, attempt: &Attempt) -> Millis {
    (RETRIES.after(earlier_failures) as f64 * (1.0 - attempt.jitter / 4.0)) as Millis
}

fn give_up_throttled(delay: Option<Millis>, throttled_for: Millis) -> Option<TaskFailure> {
    let cause = match delay {
        Some(delay) if delay > THROTTLE_PATIENCE => format!("asked for a wait of {}", spell(delay)),
        _ if throttled_for >= THROTTLE_PATIENCE => {
            format!("has done so for {}", spell(throttled_for))
        }
        _ => return None,
    };
    Some(
        Code::RateLimited
            .because(format!("the provider is limiting requests (HTTP 429) and {cause}"))
            .remedy("submit again later, or raise the account's limit"),
    )
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::time::DAY;

    use super::*;

    /// The size of each request of a task that always meets `setback`, and its error code.
    fn course(setback: Setback, max_attempts: u32) -> (Vec<u32>, Code) {
        let (mut history, mut sizes) = (History::default(), vec![]);
        loop {
            let tasks = history.batch_limit.unwrap_or(10);
            sizes.push(tasks);
            let attempt = Attempt {
                tasks,
                consolidated: tasks > 1,
                input: 900,
                output_cap: 500,
                max_attempts,
                since_last: DAY,
                blame: Blame::Task,
                now: 0,
                jitter: 0.0,
            };
            if let Next::Fail(error) = history.on_failure(setback.clone(), &attempt) {
                return (sizes, error.code);
            }
        }
    }

    #[test]
    fn doubt_means_smaller_batches_and_a_last_attempt_alone() {
        let doubt = || Setback::Doubt(Code::InvalidAnswer.because(""));
        assert_eq!(course(doubt(), 4), (vec![10, 5, 2, 1], Code::InvalidAnswer));
        assert_eq!(course(doubt(), 2).0, [10, 1]);
        assert_eq!(course(doubt(), 1).0, [10, 1]);
    }

    #[test]
    fn splitting_costs_no_attempt() {
        let course = course(Setback::Oversized(Code::TooLarge.because("")), 1);
        assert_eq!(course, (vec![10, 5, 3, 2, 1], Code::TooLarge));
    }

    #[test]
    fn server_errors_are_retried_whole_and_then_alone() {
        let setback = Setback::Transient { cause: Code::ProviderError.because(""), delay: None };
        assert_eq!(course(setback, 4), (vec![10, 10, 10, 1], Code::ProviderError));
    }

    #[test]
    fn throttling_fails_a_task_after_ten_waking_minutes_or_when_asked_for_longer() {
        assert_eq!(
            course(Setback::Throttled { delay: None }, 1),
            (vec![10; 11], Code::RateLimited)
        );
        assert_eq!(course(Setback::Throttled { delay: Some(86_400_000) }, 4).0, [10]);
    }
}
