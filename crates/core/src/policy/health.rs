//! Whether a provider account works, as all processes see it.
//!
//! A failure alone does not tell an outage from a task that breaks the server. So a run of failures
//! pauses the account, and a probe decides: a tiny request that holds no task. If the first probe is
//! answered, the tasks' attempts stand. Otherwise those are given back. A provider can also fail only
//! some requests, which shows in how the same tasks fare the next time.

use llm_batcher_base::snapshot::TroubleKind;
use llm_batcher_base::time::{MINUTE, Millis, SECOND};
use serde::{Deserialize, Serialize};

use super::backoff::Backoff;
use super::throttling::Spell;
use crate::failure::TaskFailure;

/// A provider that has answered this recently is known to be configured rightly.
const RECENT: Millis = 10 * MINUTE;
/// Failures in a row that pause a provider which has answered recently and now does not.
const SILENCES: u32 = 3;
/// The same for any other failures. It is more than one bad task takes to be split from its batch.
const FAILURES: u32 = 8;
/// How long to probe a provider that has not answered recently: most likely its URL is wrong.
const COLD_PATIENCE: Millis = 3 * SECOND;
/// The gap between probes doubles from the first to the second, which leaves them under 10 s apart.
const PROBE_GAPS: Backoff = Backoff { first: SECOND / 2, factor: 2.0, longest: 8 * SECOND };

/// Requests that failed and were then answered as they were, which show a provider to be flaky until
/// there has been none for a while.
const RECOVERIES: u32 = 3;
const FLAKY_SPAN: Millis = MINUTE;

/// Nothing but 429s for this long is a state, and no longer a limit that is being found.
const THROTTLED_FOR: Millis = 3 * SECOND;
/// A provider in trouble that has no work is probed this often, and for this long after work last met it.
/// The gap is longer than that of an outage's own probes, and so adds none to those.
const RECHECK_GAP: Millis = 10 * SECOND;
const RECHECK_SPAN: Millis = 15 * MINUTE;

/// Where there is a fallback: the silences in a row after which a probe decides, and how long that may hang.
const SILENCES_WITH_FALLBACK: u32 = 2;
const PROBE_PATIENCE: Millis = 3 * SECOND;

/// What the end of a request shows of its provider.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Signal {
    /// We hung up.
    #[default]
    Nothing,
    Answered,
    /// It is there, and turned this request down for now.
    Responded,
    /// It turned the request down for its size or its content.
    Declined(TaskFailure),
    /// A refused connection, a 5xx, a timeout or a broken stream.
    Silent(TaskFailure),
    /// It found the request invalid: because of a task, or of a setting.
    Rejected(TaskFailure),
    /// It turned the account down: its key, its credit or its model.
    Refused(TaskFailure),
}

impl Signal {
    /// The same with another cause.
    pub fn because(&self, cause: TaskFailure) -> Self {
        match self {
            Self::Silent(_) => Self::Silent(cause),
            Self::Rejected(_) => Self::Rejected(cause),
            Self::Refused(_) => Self::Refused(cause),
            Self::Declined(_) => Self::Declined(cause),
            other => other.clone(),
        }
    }
}

/// How a request stands to the last one of its tasks that went unanswered.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Try {
    First,
    Repeat,
    Smaller,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    #[default]
    Healthy,
    /// Only probes are sent.
    Down(Outage),
    /// New work is still tried, since the account may have been mended.
    Unusable { since: Millis, cause: TaskFailure },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    pub since: Millis,
    pub cause: TaskFailure,
    /// The provider had answered recently, and so is waited for.
    is_expected_back: bool,
    /// The failures were rejections, so a probe that is rejected too shows that no task is to blame.
    is_of_rejections: bool,
    /// A probe has failed.
    is_confirmed: bool,
    probes: u32,
    first_probe_at: Millis,
    last_probe_at: Millis,
    /// The time that it has been probed, which leaves out sleep and times without work.
    lasted: Millis,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    pub condition: Condition,
    pub flex: super::tiers::Capacity,
    answered_at: Option<Millis>,
    /// When the latest request left that the provider has responded to.
    reached_at: Millis,
    /// When the first request failed, of those since then.
    failing_since: Option<Millis>,
    failures_in_a_row: u32,
    /// The start and the end of the last outage that was confirmed.
    last_outage: Option<(Millis, Millis)>,
    recoveries: u32,
    recovered_at: Millis,
    /// Since tasks were last answered: first tries that were not, and probes that were.
    failed_first_tries: u32,
    answered_probes: u32,
    /// The cause of the last of `failures_in_a_row`, unless that was a rejection.
    #[serde(skip_serializing_if = "Option::is_none")]
    silence: Option<TaskFailure>,
    /// Since when it has sent nothing but 429s, and whether that has come to last.
    #[serde(skip_serializing_if = "Option::is_none")]
    throttling: Option<(Millis, bool)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spell: Option<Spell>,
    /// When work last met its trouble.
    pub troubled_at: Millis,
    rechecked_at: Millis,
    /// The spec of the last request that was rejected.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rejected_spec: String,
}

/// What may be sent.
#[derive(Debug, Clone, PartialEq)]
pub enum Sendable<'a> {
    Work,
    Probe,
    /// Until the next probe is due.
    Wait(Millis, &'a Outage),
    /// It has been down for this long, and its waiting tasks are to fail.
    GiveUp(TaskFailure, Millis),
}

/// What is known of the provider, for judging a task whose request it did not answer.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Blame {
    /// It has never answered, or has answered others since the task last failed.
    #[default]
    Task,
    /// It was working until now, and may have gone down.
    Unclear,
    /// It is failing requests whatever their tasks.
    Provider,
}

impl Health {
    /// Takes in the end of a request that left at `sent_at`.
    pub fn observe(&mut self, signal: &Signal, sent_at: Millis, now: Millis) {
        if matches!(signal, Signal::Silent(_) | Signal::Rejected(_) | Signal::Refused(_)) {
            (self.troubled_at, self.throttling) = (now, None);
        }
        match signal {
            Signal::Nothing => {}
            Signal::Answered | Signal::Responded | Signal::Declined(_) => {
                self.reach(sent_at, now);
                if *signal == Signal::Answered {
                    self.answered_at = Some(now);
                    self.throttling.take_if(|(since, _)| *since <= sent_at);
                    if matches!(self.condition, Condition::Unusable { .. }) {
                        self.condition = Condition::Healthy;
                    }
                }
            }
            Signal::Refused(cause) => {
                self.reach(sent_at, now);
                self.become_unusable(cause, now);
            }
            Signal::Silent(cause) | Signal::Rejected(cause) => {
                self.failing_since.get_or_insert(now);
                self.failures_in_a_row += 1;
                let is_rejection = matches!(signal, Signal::Rejected(_));
                self.silence = (!is_rejection).then(|| cause.clone());
                let is_sudden = !is_rejection && self.has_answered_before(sent_at);
                if self.failures_in_a_row >= if is_sudden { SILENCES } else { FAILURES } {
                    self.pause(cause, is_rejection, sent_at, now);
                }
            }
        }
    }

    /// Takes in a 429, after which nothing is sent `until` some time.
    pub fn observe_throttling(&mut self, until: Millis, now: Millis) {
        let earlier = self.throttling.filter(|_| now - self.troubled_at <= RECENT);
        let since = earlier.map_or(now, |(since, _)| since);
        let is_long = until - since >= THROTTLED_FOR;
        (self.throttling, self.troubled_at) = (Some((since, is_long)), now);
        self.spell = Spell::after(self.spell, is_long, until, now);
    }

    /// What is wrong with it and since when, with the cause of all but throttling. The status, the log
    /// and the alerts all read this.
    pub fn trouble(&self) -> Option<(TroubleKind, Millis, Option<&TaskFailure>)> {
        match (&self.condition, self.throttling, &self.silence) {
            // Until a probe says otherwise, rejections are their tasks' doing.
            (Condition::Down(outage), ..) if outage.is_confirmed || !outage.is_of_rejections => {
                Some((TroubleKind::Down, outage.since, Some(&outage.cause)))
            }
            (_, Some((since, true)), _) => Some((TroubleKind::Throttled, since, None)),
            (Condition::Unusable { since, cause }, ..) => {
                Some((TroubleKind::Unusable, *since, Some(cause)))
            }
            // It has never answered, and too few requests have failed to pause it.
            (_, _, Some(cause)) if self.failures_in_a_row >= SILENCES => {
                Some((TroubleKind::Down, self.failing_since?, Some(cause)))
            }
            _ => None,
        }
    }

    /// Whether it throttles for longer than a caller's `patience`, if its rate limits let nothing leave for a `pause`.
    pub fn is_throttled_past(&self, pause: Millis, patience: Millis, now: Millis) -> bool {
        let throttled_until = if pause > 0 { now + pause } else { self.troubled_at };
        let throttling = self.throttling.filter(|_| now - self.troubled_at <= RECENT);
        pause > patience || throttling.is_some_and(|(since, _)| throttled_until - since > patience)
    }

    /// Whether work should go to a fallback, by the same measures.
    pub fn is_out(&self, pause: Millis, patience: Millis, now: Millis) -> bool {
        self.is_throttled_past(pause, patience, now)
            || match &self.condition {
                Condition::Healthy => false,
                // In time work is tried again, since not every model can answer a probe.
                Condition::Unusable { cause, .. } => {
                    cause.is_of_provider() && now - self.troubled_at <= RECENT
                }
                Condition::Down(outage) => {
                    let hangs = outage.probes > 0 && now - outage.first_probe_at >= PROBE_PATIENCE;
                    outage.is_confirmed || hangs && !outage.is_of_rejections
                }
            }
    }

    /// Whether one that is out may come back by itself, where an outage is waited out for `patience`.
    pub fn is_worth_waiting_for(&self, patience: Millis, now: Millis) -> bool {
        !matches!(self.condition, Condition::Unusable { .. })
            && !matches!(self.sendable(patience, now), Sendable::GiveUp(..))
    }

    /// Starts a probe of one whose work goes to a fallback. False if none is due.
    pub fn start_probe_aside(&mut self, now: Millis) -> bool {
        let is_due = match &self.condition {
            Condition::Down(outage) => outage.last_probe_at + outage.gap() <= now,
            _ => {
                self.trouble().is_some()
                    && now - self.troubled_at.max(self.rechecked_at) >= RECHECK_GAP
            }
        };
        if is_due {
            self.rechecked_at = now;
            self.start_probe(now);
        }
        is_due
    }

    /// Pauses sooner than usual, since a fallback could answer if a probe shows an outage.
    pub fn doubt_early(&mut self, sent_at: Millis, now: Millis) {
        if let Some(cause) =
            self.silence.clone().filter(|_| self.failures_in_a_row >= SILENCES_WITH_FALLBACK)
        {
            self.doubt(&cause, sent_at, now);
        }
    }

    pub fn wants_recheck(&self, now: Millis) -> bool {
        self.trouble().is_some()
            && now - self.troubled_at.max(self.rechecked_at) >= RECHECK_GAP
            && now - self.troubled_at <= RECHECK_SPAN
    }

    /// False if none is due.
    pub fn start_recheck(&mut self, now: Millis) -> bool {
        let is_due = self.wants_recheck(now);
        self.rechecked_at = if is_due { now } else { self.rechecked_at };
        is_due
    }

    pub fn answered_at(&self) -> Option<Millis> {
        self.answered_at
    }

    /// Takes in how a request of tasks fared, beside [`Self::observe`].
    pub fn observe_try(&mut self, signal: &Signal, kind: Try, now: Millis) {
        match (signal, kind) {
            (Signal::Silent(_), Try::First) => self.failed_first_tries += 1,
            (Signal::Answered, _) => (self.failed_first_tries, self.answered_probes) = (0, 0),
            _ => {}
        }
        if *signal == Signal::Answered && kind == Try::Repeat {
            let earlier = if now - self.recovered_at <= FLAKY_SPAN { self.recoveries } else { 0 };
            (self.recoveries, self.recovered_at) = (RECOVERIES.min(earlier + 1), now);
        }
    }

    /// Takes in the end of a probe. Returns the cause if it shows that no task can succeed.
    pub fn observe_probe(
        &mut self,
        signal: &Signal,
        sent_at: Millis,
        now: Millis,
    ) -> Option<TaskFailure> {
        let Condition::Down(outage) = &mut self.condition else {
            if *signal == Signal::Answered {
                self.observe(signal, sent_at, now);
            }
            return None;
        };
        match signal {
            _ if sent_at < outage.since => {}
            Signal::Nothing => {}
            Signal::Silent(cause) => (outage.cause, outage.is_confirmed) = (cause.clone(), true),
            Signal::Rejected(cause) | Signal::Refused(cause) if outage.is_of_rejections => {
                self.become_unusable(cause, now);
                return Some(cause.clone());
            }
            _ => {
                // The first probe is still hanging.
                outage.is_confirmed |= sent_at > outage.first_probe_at && !outage.is_of_rejections;
                self.answered_probes += 1;
                let is_answer = *signal == Signal::Answered;
                self.observe(if is_answer { signal } else { &Signal::Responded }, sent_at, now);
            }
        }
        None
    }

    /// What to do now that there is work, where an outage is waited out for `patience`.
    pub fn sendable(&self, patience: Millis, now: Millis) -> Sendable<'_> {
        let Condition::Down(outage) = &self.condition else { return Sendable::Work };
        let patience = if outage.is_expected_back { patience } else { patience.min(COLD_PATIENCE) };
        let next_probe_at = outage.last_probe_at + outage.gap();
        match () {
            () if outage.is_confirmed && outage.lasted >= patience => {
                Sendable::GiveUp(outage.cause.clone(), now - outage.since)
            }
            () if next_probe_at <= now => Sendable::Probe,
            () => Sendable::Wait(next_probe_at, outage),
        }
    }

    pub fn start_probe(&mut self, now: Millis) {
        let Condition::Down(outage) = &mut self.condition else { return };
        if outage.probes == 0 {
            outage.first_probe_at = now;
        }
        outage.lasted += (now - outage.last_probe_at).min(2 * PROBE_GAPS.longest);
        (outage.probes, outage.last_probe_at, self.troubled_at) = (outage.probes + 1, now, now);
    }

    /// Ends the wait for an outage. Until the provider answers again, its failures are final.
    pub fn give_up(&mut self, cause: &TaskFailure, now: Millis) {
        self.become_unusable(cause, now);
        self.answered_at = None;
    }

    /// Whom to blame for the failure of a request that left at `sent_at`, if its task last failed
    /// at `failed_at`. `has_worked`: its instructions have been answered before.
    pub fn blame(&self, sent_at: Millis, failed_at: Option<Millis>, has_worked: bool) -> Blame {
        let is_flaky = self.recoveries >= RECOVERIES && sent_at - self.recovered_at <= FLAKY_SPAN;
        if is_flaky || has_worked && self.answers_only_probes() {
            return Blame::Provider;
        }
        let is_unclear = match &self.condition {
            Condition::Down(outage) => outage.is_expected_back,
            _ => {
                self.has_answered_before(sent_at) && failed_at.is_none_or(|at| self.reached_at < at)
            }
        };
        if is_unclear { Blame::Unclear } else { Blame::Task }
    }

    /// Pauses at once, because a task is about to fail and the blame is unclear.
    pub fn doubt(&mut self, cause: &TaskFailure, sent_at: Millis, now: Millis) {
        self.pause(cause, false, sent_at, now);
    }

    /// Whether its configuration is known to have been right for a request that left at `sent_at`.
    pub fn was_working(&self, sent_at: Millis) -> bool {
        matches!(&self.condition, Condition::Down(outage) if outage.is_expected_back)
            || self.has_answered_before(sent_at)
    }

    pub fn was_down_at(&self, time: Millis) -> bool {
        self.last_outage.is_some_and(|(start, end)| (start..=end).contains(&time))
    }

    fn answers_only_probes(&self) -> bool {
        self.failed_first_tries >= FAILURES && self.answered_probes > 0
    }

    fn has_answered_before(&self, sent_at: Millis) -> bool {
        self.answered_at.is_some_and(|at| sent_at - at <= RECENT)
    }

    fn reach(&mut self, sent_at: Millis, now: Millis) {
        (self.reached_at, self.failures_in_a_row, self.silence) =
            (self.reached_at.max(sent_at), 0, None);
        // A request that was under way when the failures began says nothing of them.
        if self.failing_since.take_if(|since| *since <= sent_at).is_some()
            && let Condition::Down(outage) = &self.condition
        {
            if outage.is_confirmed {
                self.last_outage = Some((outage.since, now));
            }
            self.condition = Condition::Healthy;
        }
    }

    fn pause(&mut self, cause: &TaskFailure, is_of_rejections: bool, sent_at: Millis, now: Millis) {
        if !matches!(self.condition, Condition::Down(_)) {
            self.condition = Condition::Down(Outage {
                since: *self.failing_since.get_or_insert(now),
                cause: cause.clone(),
                is_expected_back: self.has_answered_before(sent_at),
                is_of_rejections,
                is_confirmed: false,
                // Or tasks would be sent as fast as probes are answered.
                probes: if self.answers_only_probes() { self.answered_probes } else { 0 },
                first_probe_at: now,
                last_probe_at: now,
                lasted: 0,
            });
        }
    }

    fn become_unusable(&mut self, cause: &TaskFailure, now: Millis) {
        let since = match self.condition {
            Condition::Down(Outage { since, .. }) | Condition::Unusable { since, .. } => since,
            Condition::Healthy => now,
        };
        self.condition = Condition::Unusable { since, cause: cause.clone() };
        (self.failing_since, self.failures_in_a_row, self.troubled_at) = (None, 0, now);
    }
}

impl Outage {
    fn gap(&self) -> Millis {
        self.probes.checked_sub(1).map_or(0, |more| PROBE_GAPS.after(more))
    }
}
