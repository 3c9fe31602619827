//! What is wrong now, and what to do about it. Pure policy: it knows no clock and no store.

use llm_batcher_base::snapshot::{Budget, Provider, Queue, Schedule, Warning};
use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::{DAY, MINUTE, Millis, spell};
use serde::Serialize;

use crate::present::Present;
use crate::report::{dollars, thousands};
use crate::tally::{Breakdown, RequestTally, Tally};

/// How far back each kind of alert looks.
pub const LOSS_SPAN: Millis = DAY;
pub const FAILURE_SPAN: Millis = 15 * MINUTE;
pub const STALL_SPAN: Millis = 5 * MINUTE;

/// A smaller loss is within the error of the estimate.
const LEAST_LOSS: f64 = 0.01;
/// Fewer mishaps than this, or a smaller share, are what retries are for.
const LEAST_MISHAPS: u64 = 3;
const LEAST_MISHAP_SHARE: f64 = 0.2;
const NEARLY_SPENT: f64 = 0.8;

pub struct Evidence {
    /// What happened within [`LOSS_SPAN`], [`FAILURE_SPAN`] and [`STALL_SPAN`].
    pub losses: Breakdown,
    pub failures: Breakdown,
    pub progress: Breakdown,
    pub present: Option<Present>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Work is failing or not being done.
    Error,
    Warning,
}

#[derive(Debug, Clone, Serialize)]
pub struct Alert {
    pub kind: &'static str,
    pub severity: Severity,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub company: Option<String>,
    pub message: String,
    pub remedy: String,
}

/// Every alert that holds, errors first.
pub fn raise(evidence: &Evidence) -> Vec<Alert> {
    let mut alerts = Vec::new();
    for (name, tally) in evidence.failures.by_provider() {
        alerts.extend(failing_provider(name, &tally.requests));
        alerts.extend(throttled_provider(name, &tally.requests));
    }
    for ((company, group), tally) in evidence.failures.by_group() {
        alerts.extend(failing_tasks(group, &tally).map(|alert| alert.of(company)));
    }
    if let Some(present @ Present { snapshot, .. }) = &evidence.present {
        alerts.extend(silent_batcher(present));
        alerts.extend(snapshot.providers.iter().filter_map(unusable_provider));
        let progress = evidence.progress.by_group();
        for queue in &snapshot.queues {
            let key = (queue.company.as_str(), queue.group.as_deref().unwrap_or_default());
            let moved = progress.get(&key).is_some_and(|tally| tally.tasks.total() > 0);
            if !moved && !present.stale {
                alerts.extend(stalled_queue(queue, &snapshot.providers));
            }
            alerts.extend(paused_tasks(queue));
        }
        alerts.extend(snapshot.schedules.iter().flatten().filter_map(failing_schedule));
        alerts.extend(snapshot.schedule_warnings.iter().cloned().map(troubled_scheduler));
        alerts.extend(snapshot.budgets.iter().filter_map(spent_budget));
        alerts.extend(snapshot.warnings.iter().map(audit));
    }
    for ((company, group), tally) in evidence.losses.by_group() {
        alerts.extend(losing_group(group, &tally).map(|alert| alert.of(company)));
    }
    alerts.sort_by_key(|alert| alert.severity);
    alerts
}

fn losing_group(group: &str, Tally { requests, tasks }: &Tally) -> Option<Alert> {
    let used = (requests.reported_tokens + requests.unreported_tokens).0 as f64;
    let loses = |saved: f64, spent: f64| tasks.batched.0 > 0 && -saved > LEAST_LOSS * spent;
    let loss = match (requests.savings.usd(), requests.cost.usd()) {
        _ if loses(requests.tokens_saved, used) => {
            format!("{} more tokens", thousands(-requests.tokens_saved.round() as i64))
        }
        (Some(saved), Some(cost)) if loses(saved, cost) => format!("{} more", dollars(-saved)),
        _ => return None,
    };
    let message = format!(
        "In the last day, batching {} took about {loss} than sending each task alone would have.",
        tasks_of(group)
    );
    let remedy = "Move the text that its prompts share into `system`, or set its `mode` to `auto` \
        or `separate`. Leave it if fewer requests matter more to you than tokens.";
    Some(Alert::warning("group_loses_tokens", message, remedy))
}

fn failing_provider(name: &str, requests: &RequestTally) -> Option<Alert> {
    let (failed, total) = (requests.failed.0, requests.total());
    let message = format!(
        "Provider `{name}` failed {failed} of {} in the last {}.",
        count(total, "request"),
        spell(FAILURE_SPAN)
    );
    let remedy = "Run `batcher-mcp check`, which tries the provider and shows its error. A wrong \
        key, model or baseUrl is the usual cause.";
    let never_worked = failed > 0 && requests.replied.0 == 0;
    (never_worked || is_often(failed, total))
        .then(|| Alert::error("provider_failing", message, remedy))
}

fn throttled_provider(name: &str, requests: &RequestTally) -> Option<Alert> {
    let (throttled, total) = (requests.throttled.0, requests.total());
    let message = format!(
        "Provider `{name}` throttled {throttled} of {total} requests in the last {}.",
        spell(FAILURE_SPAN)
    );
    let remedy = "Set its `requestsPerMinute` and `tokensPerMinute` to your account's limits, \
        less what other programs use of them.";
    is_often(throttled, total).then(|| Alert::warning("provider_throttling", message, remedy))
}

fn unusable_provider(provider: &Provider) -> Option<Alert> {
    let message =
        format!("Provider `{}` cannot be used: {}", provider.name, provider.error.as_ref()?);
    let remedy = "Correct its settings, confirm with `batcher-mcp check`, and restart the batcher.";
    Some(Alert::error("provider_unusable", message, remedy))
}

fn failing_tasks(group: &str, Tally { tasks, .. }: &Tally) -> Option<Alert> {
    let (failed, total) = (tasks.failed.0, tasks.total());
    let message = format!(
        "Of {}, {failed} of {total} failed in the last {}.",
        tasks_of(group),
        spell(FAILURE_SPAN)
    );
    let remedy = "Call get_results with `status` \"failed\": each task's error gives its cause.";
    is_often(failed, total).then(|| Alert::error("tasks_failing", message, remedy))
}

fn silent_batcher(present: &Present) -> Option<Alert> {
    let message = format!(
        "No batcher has reported for {}, and {} unfinished then.",
        spell(present.age_ms),
        count(present.snapshot.pending, "task") + verb(present.snapshot.pending, " was", " were")
    );
    let remedy = "Start your host or `batcher-mcp serve` on this data directory. The tasks are \
        kept; get_results with `resume` sends those that have been paused.";
    (present.stale && present.snapshot.is_busy())
        .then(|| Alert::error("batcher_silent", message, remedy))
}

/// For a queue in which no task has ended within [`STALL_SPAN`].
fn stalled_queue(queue: &Queue, providers: &[Provider]) -> Option<Alert> {
    if queue.active() == 0 || queue.oldest_ms.saturating_sub(queue.window_ms) < STALL_SPAN {
        return None;
    }
    let mut message = format!(
        "None of {} has finished in {}; the oldest of {} came {} ago.",
        tasks_of(queue.group.as_deref().unwrap_or_default()),
        spell(STALL_SPAN),
        queue.active(),
        spell(queue.oldest_ms)
    );
    for Provider { name, waiting_reason, .. } in providers {
        message
            .extend(waiting_reason.iter().map(|reason| format!(" Provider `{name}`: {reason}.")));
    }
    let remedy = "Call get_results: `waiting_reason` says what each task waits for. Raise the \
        limit that it names, or end the tasks with cancel_tasks.";
    Some(Alert::error("queue_stalled", message, remedy).of(&queue.company))
}

fn paused_tasks(queue: &Queue) -> Option<Alert> {
    let message = format!(
        "{} of {} {} paused, as whoever submitted them has left.",
        queue.paused,
        tasks_of(queue.group.as_deref().unwrap_or_default()),
        verb(queue.paused, "is", "are")
    );
    let remedy = "Send them with get_results and `resume`, or by repeating `batcher-mcp run`; or \
        end them with cancel_tasks.";
    (queue.paused > 0).then(|| Alert::warning("tasks_paused", message, remedy).of(&queue.company))
}

fn failing_schedule(schedule: &Schedule) -> Option<Alert> {
    let message = format!("Schedule `{}` is failing: {}", schedule.id, schedule.error.as_ref()?);
    let remedy = "Call get_results with its ID as `label` to see the error. Once it is put right, \
        try it with run_scheduled_task.";
    Some(Alert::error("schedule_failing", message, remedy).of(&schedule.company))
}

fn troubled_scheduler(message: String) -> Alert {
    let remedy =
        "Run `batcher-mcp check`, which validates the schedules and lists their next runs.";
    Alert::warning("schedules_troubled", message, remedy)
}

fn spent_budget(Budget { company, daily_tokens, used_today }: &Budget) -> Option<Alert> {
    let message = format!(
        "{} of today's {} tokens are spent.",
        thousands(*used_today),
        thousands(*daily_tokens)
    );
    let remedy = "Raise the company's `dailyTokens`, or wait until 00:00 UTC. Tasks that would \
        exceed it fail as `budget_exceeded`.";
    if used_today >= daily_tokens {
        return Some(Alert::error("budget_spent", message, remedy).of(company));
    }
    (*used_today as f64 >= NEARLY_SPENT * *daily_tokens as f64)
        .then(|| Alert::warning("budget_nearly_spent", message, remedy).of(company))
}

fn audit(Warning { company, message }: &Warning) -> Alert {
    let remedy = "The batcher has made these batches smaller. Spot-check the earlier answers; for \
        the model's best, use a stronger model or `mode` `separate`.";
    Alert::warning("audit_disagreement", message.clone(), remedy).of(company)
}

fn is_often(mishaps: u64, total: u64) -> bool {
    mishaps >= LEAST_MISHAPS && mishaps as f64 >= LEAST_MISHAP_SHARE * total as f64
}

fn tasks_of(group: &str) -> String {
    match group {
        "" => "the tasks without a group".into(),
        name => format!("the tasks in group `{}`", excerpt(name, 60)),
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", thousands(number), verb(number, "", "s"))
}

fn verb(number: u64, singular: &'static str, plural: &'static str) -> &'static str {
    if number == 1 { singular } else { plural }
}

impl Alert {
    fn error(kind: &'static str, message: String, remedy: &str) -> Self {
        let message = excerpt(&message, 500).into();
        Self { kind, severity: Severity::Error, company: None, message, remedy: remedy.into() }
    }

    fn warning(kind: &'static str, message: String, remedy: &str) -> Self {
        Self { severity: Severity::Warning, ..Self::error(kind, message, remedy) }
    }

    fn of(self, company: &str) -> Self {
        Self { company: Some(company.into()), ..self }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::tally::Key;

    /// The kinds of alert for recent `facts` of one group, and a snapshot of this `age`.
    fn kinds(facts: &[Value], snapshot: Value, age: Millis) -> Vec<&'static str> {
        let mut recent = Breakdown::default();
        for fact in facts {
            let provider = if fact["type"] == "request" { "default" } else { "" };
            let key = Key { company: "acme".into(), group: "g".into(), provider: provider.into() };
            recent.0.entry(key).or_default().add(&from_value(fact.clone()).unwrap());
        }
        let present = Some(Present::new(from_value(snapshot).unwrap(), 0, None, age));
        let (losses, failures) = (recent.clone(), recent.clone());
        let alerts = raise(&Evidence { losses, failures, progress: recent, present });
        alerts.iter().map(|alert| alert.kind).collect()
    }

    #[test]
    fn a_loss_counts_in_tokens_or_in_money_once_it_is_beyond_noise() {
        let of = |tokens_saved: i64, savings_usd: f64, batched: u32| {
            let request = json!({"type": "request", "reported_tokens": 1000, "cost_usd": 1,
                                 "tokens_saved": tokens_saved, "savings_usd": savings_usd});
            kinds(&[request, json!({"type": "tasks", "done": 9, "batched": batched})], json!({}), 0)
        };
        assert_eq!([of(-50, 0.0, 9), of(50, -0.1, 9)], [["group_loses_tokens"]; 2]);
        assert!([of(-5, 0.0, 9), of(50, 0.1, 9), of(-50, 0.0, 0)].iter().all(Vec::is_empty));
    }

    #[test]
    fn a_provider_is_blamed_for_a_pattern_and_not_for_a_mishap() {
        let of = |outcome: &str, mishaps, replies| {
            let request = |outcome| json!({"type": "request", "outcome": outcome});
            let facts = [vec![request(outcome); mishaps], vec![request("replied"); replies]];
            kinds(&facts.concat(), json!({}), 0)
        };
        assert_eq!([of("failed", 1, 0), of("failed", 3, 7)], [["provider_failing"]; 2]);
        assert_eq!(of("throttled", 3, 7), ["provider_throttling"]);
        assert!(
            [of("failed", 2, 1), of("failed", 3, 50), of("abandoned", 9, 0)].concat().is_empty()
        );
    }

    #[test]
    fn a_queue_is_stalled_only_if_it_is_overdue_and_nothing_in_it_ends() {
        let queue = |window_ms: Millis| {
            json!({"queues": [{"company": "acme", "group": "g", "pending": 3,
                               "oldest_ms": 8 * MINUTE, "window_ms": window_ms}]})
        };
        assert_eq!(kinds(&[], queue(MINUTE), 0), ["queue_stalled"]);
        assert_eq!(kinds(&[], queue(MINUTE), MINUTE), ["batcher_silent"]);
        assert!(kinds(&[], queue(7 * MINUTE), 0).is_empty());
        assert!(kinds(&[json!({"type": "tasks", "done": 1})], queue(MINUTE), 0).is_empty());
    }

    #[test]
    fn errors_come_before_warnings() {
        let budget = |used: u64| json!({"daily_tokens": 100, "used_today": used});
        let snapshot = json!({
            "queues": [{"pending": 2, "paused": 2}],
            "budgets": [budget(79), budget(80), budget(100)],
            "schedules": [{"id": "sound"}, {"id": "broken", "error": "render_failed"}],
            "warnings": [{"message": "answers differ"}],
        });
        assert_eq!(
            kinds(&[], snapshot, 0).join(" "),
            "schedule_failing budget_spent tasks_paused budget_nearly_spent audit_disagreement"
        );
    }
}
