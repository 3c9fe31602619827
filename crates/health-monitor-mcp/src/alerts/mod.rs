//! What is wrong now, and what to do about it. Pure policy: it knows no clock and no store.

mod providers;
mod tasks;

use llm_batcher_base::job::JobSummary;
use llm_batcher_base::snapshot::{Budget, Schedule, Warning};
use llm_batcher_base::terminal::{dollars, thousands};
use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::{DAY, MINUTE, Millis};
use serde::Serialize;
use serde_json::{Value, json};

use crate::paths::Flags;
use crate::present::Present;
use crate::tally::{Breakdown, Tally};

/// How far back each kind of alert looks.
pub const LOSS_SPAN: Millis = DAY;
pub const FAILURE_SPAN: Millis = 15 * MINUTE;
pub const STALL_SPAN: Millis = 5 * MINUTE;

/// A smaller loss is within the error of the estimate.
const LEAST_LOSS: f64 = 0.01;
const NEARLY_SPENT: f64 = 0.8;

pub struct Evidence {
    /// What happened within [`LOSS_SPAN`], [`FAILURE_SPAN`] and [`STALL_SPAN`].
    pub losses: Breakdown,
    pub lately: Breakdown,
    pub progress: Breakdown,
    /// The unfinished ones, and those that ended within [`FAILURE_SPAN`].
    pub jobs: Vec<JobSummary>,
    pub present: Option<Present>,
    pub flags: Flags,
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
    let (mut alerts, jobs, unknown) = (Vec::new(), &evidence.jobs, Present::default());
    let present @ Present { snapshot, .. } = evidence.present.as_ref().unwrap_or(&unknown);
    let mut traffic = evidence.lately.by_provider();
    for provider in &snapshot.providers {
        let lately = traffic.remove(provider.name.as_str()).unwrap_or_default().requests;
        alerts.extend(providers::unusable(provider));
        alerts.extend(providers::troubled(provider, jobs));
        alerts.extend(providers::silent(provider, &lately));
    }
    alerts.extend(tasks::failing(evidence, &snapshot.providers));
    alerts.extend(jobs.iter().filter_map(tasks::stuck_batch));
    alerts.extend(jobs.iter().filter_map(|job| tasks::uncollected(job, present)));
    alerts.extend(tasks::silent_batcher(present));
    let progress = evidence.progress.by_group();
    for queue in &snapshot.queues {
        let key = (queue.company.as_str(), queue.group.as_deref().unwrap_or_default());
        let moved = progress.get(&key).is_some_and(|tally| tally.tasks.total() > 0);
        if !moved && !present.stale {
            alerts.extend(tasks::stalled(queue, &snapshot.providers, jobs));
        }
        alerts.extend(tasks::paused(queue, jobs));
    }
    alerts.extend(snapshot.schedules.iter().flatten().filter_map(failing_schedule));
    alerts.extend(snapshot.schedule_warnings.iter().cloned().map(troubled_scheduler));
    alerts.extend(snapshot.budgets.iter().flat_map(|budget| spent_budgets(budget, jobs)));
    alerts.extend(snapshot.warnings.iter().map(of_answers));
    for ((company, group), tally) in evidence.losses.by_group() {
        // Such a job has paid for its checks or its first lone requests, and is yet to be credited with its saving.
        let is_unsettled = |job: &JobSummary| {
            (job.company.as_str(), job.group.as_deref().unwrap_or_default()) == (company, group)
                && job.pending() > 0
                && (job.audit.is_some() || !job.tier.is_standard())
        };
        if !jobs.iter().any(is_unsettled) {
            alerts.extend(losing_group(group, &tally).map(|alert| alert.of(company)));
        }
    }
    for alert in &mut alerts {
        alert.remedy = with_flags(&alert.remedy, evidence);
    }
    alerts.sort_by_key(|alert| alert.severity);
    alerts
}

fn losing_group(group: &str, Tally { requests, tasks }: &Tally) -> Option<Alert> {
    let used = (requests.reported_tokens + requests.unreported_tokens).0 as f64;
    // While every batched answer is checked, batching has had no chance to save.
    let loses =
        |saved: f64, spent: f64| tasks.batched.0 > tasks.audited.0 && -saved > LEAST_LOSS * spent;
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
    let has_system = requests.instructed_batch_at > requests.bare_batch_at;
    let first = match has_system {
        true => "Its instructions are too short to pay for batching. Set",
        false => "Move any text that its prompts share into `system`, or set",
    };
    let remedy = format!(
        "{first} its `mode` to `separate`. Leave it if fewer requests matter more to you than tokens."
    );
    let is_past = requests.apart_at > requests.instructed_batch_at.max(requests.bare_batch_at);
    (!is_past).then(|| Alert::warning("group_loses_tokens", message, &remedy))
}

fn failing_schedule(Schedule { id, company, error, .. }: &Schedule) -> Option<Alert> {
    let message = format!("Schedule `{id}` is failing: {}", error.as_ref()?);
    let remedy = format!(
        "Call {} to see the error. Once it is put right, try it with {}.",
        tool_call("get_results", json!({"label": id, "company": company})),
        tool_call("run_scheduled_task", json!({"id": id}))
    );
    Some(Alert::error("schedule_failing", message, &remedy).of(company))
}

fn troubled_scheduler(message: String) -> Alert {
    let remedy =
        "Run `batcher-mcp check`, which validates the schedules and lists their next runs.";
    Alert::warning("schedules_troubled", message, remedy)
}

fn spent_budgets(budget: &Budget, jobs: &[JobSummary]) -> impl Iterator<Item = Alert> {
    // What is reserved keeps spending a little short of all.
    let was_refused = |job: &&JobSummary| {
        job.company == budget.company && job.failures.iter().any(|it| it.code == "budget_exceeded")
    };
    let has_refused = jobs.iter().any(|job| was_refused(&job));
    let retry = |job: &JobSummary| {
        format!(" Then `batcher-mcp jobs retry {}` asks the failed tasks again.", job.job_id)
    };
    let then =
        jobs.iter().filter(was_refused).find(|job| job.can_retry).map(retry).unwrap_or_default();
    let tokens = budget.daily_tokens.map(|daily| {
        let amounts =
            format!("{} of today's {} tokens are", thousands(budget.used_today), thousands(daily));
        ("dailyTokens", amounts, budget.used_today as f64, daily as f64)
    });
    let usd = budget.daily_usd.zip(budget.used_today_usd).map(|(daily, used)| {
        ("dailyUsd", format!("{} of today's {} is", dollars(used), dollars(daily)), used, daily)
    });
    let is_low = |(.., used, daily): &(_, _, f64, f64)| *used >= NEARLY_SPENT * daily;
    tokens.into_iter().chain(usd).filter(is_low).map(move |(setting, amounts, used, daily)| {
        let message = format!("{amounts} spent. Tasks that would exceed that fail as `budget_exceeded`.");
        let remedy = format!(
            "Raise the company's `{setting}`, and send SIGHUP to the batcher's `serve` or restart its host. Or \
             wait until 00:00 UTC.{then}"
        );
        let alert = match used >= daily || has_refused {
            true => Alert::error("budget_spent", message, &remedy),
            false => Alert::warning("budget_nearly_spent", message, &remedy),
        };
        alert.of(&budget.company)
    })
}

fn of_answers(Warning { company, message, schema_rejected_by }: &Warning) -> Alert {
    if schema_rejected_by.is_some() {
        let remedy = "Answers are still checked against it. `get_status` has the provider's reason; change \
            the schema, or set the provider's `structuredOutput` to false.";
        return Alert::warning("schema_unenforced", message.clone(), remedy).of(company);
    }
    let remedy = "The batcher has made these batches smaller. Spot-check the earlier answers; for \
        the model's best, use a stronger model or `mode` `separate`.";
    Alert::warning("audit_disagreement", message.clone(), remedy).of(company)
}

/// `remedy` with flags after each command, which stands in backticks.
fn with_flags(remedy: &str, Evidence { jobs, flags, .. }: &Evidence) -> String {
    let complete = |part: &str| match part.starts_with("batcher-mcp ") {
        true => part.to_owned() + &flags.of(jobs.iter().find(|job| part.ends_with(&job.job_id))),
        false => part.into(),
    };
    remedy.split('`').map(complete).collect::<Vec<_>>().join("`")
}

/// A call that an agent can make as it stands.
fn tool_call(tool: &str, arguments: Value) -> String {
    format!("`{tool} {arguments}`")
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
        let message = excerpt(&message, 700).into();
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
    use serde_json::from_value;

    use super::*;
    use crate::tally::Key;

    /// The kinds of alert for recent `facts` of one group, and a snapshot of this `age`.
    fn kinds(facts: &[Value], snapshot: Value, age: Millis) -> Vec<&'static str> {
        let mut recent = Breakdown::default();
        for fact in facts {
            let provider = if fact["type"] == "request" { "default" } else { "" };
            let key = Key { company: "acme".into(), group: "g".into(), provider: provider.into() };
            recent.0.entry(key).or_default().add(&from_value(fact.clone()).unwrap(), 1);
        }
        let present = Some(Present::new(from_value(snapshot).unwrap(), 0, None, age));
        let (losses, lately) = (recent.clone(), recent.clone());
        let alerts = raise(&Evidence {
            losses,
            lately,
            progress: recent,
            present,
            jobs: Vec::new(),
            flags: Flags::default(),
        });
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
    fn a_provider_is_blamed_for_its_state_and_not_for_its_past() {
        let failed = vec![json!({"type": "request", "outcome": "failed"}); 50];
        let snapshot =
            |state| json!({"providers": [{"trouble": {"state": state, "since": "", "cause": ""}}]});
        assert_eq!(kinds(&[], snapshot("down"), 0), ["provider_failing"]);
        let throttled = json!({"providers": [{"throttling": {"since": "", "ends_at": MINUTE}}]});
        assert_eq!(kinds(&[], throttled.clone(), 0), ["provider_throttling"]);
        assert!(kinds(&[], throttled, MINUTE).is_empty());
        assert!(kinds(&[], snapshot("unusable"), 16 * MINUTE).is_empty());
        assert!(kinds(&failed, json!({"providers": [{"name": "default"}]}), 0).is_empty());
    }

    #[test]
    fn a_provider_is_silent_only_against_what_is_usual_for_it() {
        let of = |replies, latency_ms: Millis| {
            let snapshot =
                json!({"providers": [{"name": "default", "in_flight": 2, "silent_for_ms": 6_000}]});
            kinds(&vec![json!({"type": "request", "latency_ms": latency_ms}); replies], snapshot, 0)
        };
        assert_eq!(of(20, 100), ["provider_silent"]);
        assert!(of(20, 2_000).is_empty() && of(3, 100).is_empty());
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
