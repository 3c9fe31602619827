//! The figures that users see, worked out from tallies.

use llm_batcher_base::event;
use llm_batcher_base::event::PlanShare;
use llm_batcher_base::job::JobSummary;
use llm_batcher_base::time::{DAY, HOUR, Millis};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_with::skip_serializing_none;

use crate::tally::{Breakdown, Tally};

/// What to report on: both the tool's arguments and the command's flags.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema, clap::Args)]
pub struct Scope {
    /// Only this company. Leave it out for all of them
    #[arg(long)]
    pub company: Option<String>,
    /// How far back to look; by default, all time
    #[arg(long)]
    pub timeframe: Option<Timeframe>,
    /// Its reader holds a company's token, and is no operator.
    #[arg(skip)]
    #[serde(skip)]
    pub has_token: bool,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Timeframe {
    LastHour,
    LastDay,
    LastWeek,
    All,
}

impl Scope {
    pub fn company(&self) -> Option<&str> {
        self.company.as_deref().filter(|name| !name.trim().is_empty())
    }

    /// `None` for all time.
    pub fn span(&self) -> Option<Millis> {
        match self.timeframe? {
            Timeframe::LastHour => Some(HOUR),
            Timeframe::LastDay => Some(DAY),
            Timeframe::LastWeek => Some(7 * DAY),
            Timeframe::All => None,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub companies: Vec<Company>,
    pub total: Metrics,
    /// The job that these are the figures of, if one was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<JobSummary>,
}

#[derive(Debug, Serialize)]
pub struct Company {
    pub company: String,
    #[serde(flatten)]
    pub metrics: Metrics,
}

#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Metrics {
    pub batched_prompts_total: u64,
    pub tokens_saved_via_batching: i64,
    pub task_count: u64,
    /// From 0 to 100.
    pub success_rate: Figure,
    pub tasks_failed: Option<u64>,
    /// They are in neither `task_count` nor `success_rate`.
    pub tasks_expired: Option<u64>,
    pub avg_duration_ms: Millis,
    pub requests_total: u64,
    pub requests_saved: i64,
    /// Only what providers reported, so that it can be held against a bill.
    pub total_tokens: u64,
    /// An estimate for the replies that came without usage.
    pub unreported_tokens: Option<u64>,
    /// Batched answers that were compared with a lone one, and those that equalled it.
    pub audit_checked: Option<u64>,
    pub audit_agreed: Option<u64>,
    /// From 0 to 1.
    pub audit_agreement: Option<Figure>,
    pub estimated_cost_usd: Option<Figure>,
    pub estimated_savings_usd: Option<Figure>,
    pub tier_savings_usd: Option<Figure>,
    pub deduplicated_tasks: Option<u64>,
    pub tokens_saved_via_dedupe: Option<i64>,
    pub dedupe_savings_usd: Option<Figure>,
    /// The tasks that a cheaper model or a classifier answered, and their parts of `estimated_savings_usd`.
    pub cheaper_tasks: Option<u64>,
    pub cheaper_savings_usd: Option<Figure>,
    pub classifier_tasks: Option<u64>,
    pub classifier_savings_usd: Option<Figure>,
    pub tokens_saved_via_classifier: Option<i64>,
}

/// A number that is written `100` rather than `100.0` when it is whole.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Figure(pub f64);

impl Serialize for Figure {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 as i64 {
            whole if whole as f64 == self.0 => serializer.serialize_i64(whole),
            _ => serializer.serialize_f64(self.0),
        }
    }
}

impl Summary {
    pub fn new(period: &Breakdown) -> Self {
        let (mut companies, mut total) = (Vec::new(), Tally::default());
        for (company, mut tally) in period.by_company() {
            // Rounded first, so that the companies add up to the total.
            tally.requests.tokens_saved = tally.requests.tokens_saved.round();
            total += &tally;
            companies.push(Company { company: company.into(), metrics: Metrics::new(&tally) });
        }
        Self { companies, total: Metrics::new(&total), job: None }
    }

    pub fn of_job(job: JobSummary) -> Self {
        let (bill, audit) = (job.savings.unwrap_or_default(), job.audit.unwrap_or_default());
        let dedupe = bill.dedupe.unwrap_or_default();
        let mut tally = Tally::default();
        tally.requests.add(
            &event::Request {
                reported_tokens: bill.total_tokens as u64,
                tokens_saved: bill.tokens_saved_via_batching as f64,
                requests_saved: bill.requests_saved,
                cost_usd: bill.estimated_cost_usd,
                savings_usd: bill.estimated_savings_usd,
                tier_savings_usd: bill.tier_savings_usd,
                ..event::Request::default()
            },
            0,
        );
        tally.requests.replied.0 = bill.requests_total as u64;
        let share = |method: &str| {
            let plans = || job.plans.iter().filter(|plan| plan.method == method);
            let savings_usd = plans().filter_map(|plan| plan.estimated_savings_usd).sum();
            PlanShare {
                tasks: plans().map(|plan| plan.tasks).sum(),
                tokens_saved: 0.0,
                savings_usd,
            }
        };
        let tokens_saved = bill.tokens_saved_via_classifier.unwrap_or(0) as f64;
        tally.tasks.add(&event::Tasks {
            cheaper: share("cheaper"),
            classifier: PlanShare { tokens_saved, ..share("classifier") },
            done: job.count("done") as u32,
            failed: job.count("failed") as u32,
            expired: job.count("expired") as u32,
            batched: job.batched as u32,
            durations_ms: vec![job.avg_duration_ms],
            audited: audit.checked as u32,
            stood: audit.agreed as u32,
            deduplicated: dedupe.deduplicated_tasks as u32,
            dedupe_tokens: dedupe.tokens_saved_via_dedupe as f64,
            dedupe_usd: dedupe.dedupe_savings_usd.unwrap_or(0.0),
            ..event::Tasks::default()
        });
        let company = Company { company: job.company.clone(), metrics: Metrics::new(&tally) };
        Self { companies: vec![company], total: Metrics::new(&tally), job: Some(job) }
    }
}

impl Metrics {
    pub fn new(Tally { requests, tasks }: &Tally) -> Self {
        let task_count = tasks.total();
        let agreement = basis_points(tasks.stood.0, tasks.audited.0);
        let deduplicated = Some(tasks.deduplicated.0).filter(|tasks| *tasks > 0);
        // Billionths keep the cost of a single token, and drop the noise of adding floats.
        let dollars = |usd: f64| Figure((usd * 1e9).round() / 1e9);
        let [cheaper, classifier] =
            [tasks.cheaper, tasks.classifier].map(|it| Some(it).filter(|it| !it.is_empty()));
        let saved = |share: Option<PlanShare>| {
            requests.savings.usd().and(share).map(|it| dollars(it.savings_usd))
        };
        Self {
            batched_prompts_total: tasks.batched.0,
            tokens_saved_via_batching: requests.tokens_saved.round() as i64,
            task_count,
            success_rate: percent(tasks.done.0, task_count),
            tasks_failed: Some(tasks.still_failed()).filter(|tasks| *tasks > 0),
            tasks_expired: Some(tasks.expired.0).filter(|tasks| *tasks > 0),
            avg_duration_ms: tasks.durations.mean().round() as Millis,
            requests_total: requests.total(),
            requests_saved: requests.saved.0,
            total_tokens: requests.reported_tokens.0,
            unreported_tokens: Some(requests.unreported_tokens.0).filter(|tokens| *tokens > 0),
            audit_checked: agreement.map(|_| tasks.audited.0),
            audit_agreed: agreement.map(|_| tasks.stood.0),
            audit_agreement: agreement.map(|points| Figure(points / 10_000.0)),
            estimated_cost_usd: requests.cost.usd().map(dollars),
            estimated_savings_usd: requests.savings.usd().map(dollars),
            tier_savings_usd: Some(requests.tier_savings_usd).filter(|usd| *usd > 0.0).map(dollars),
            deduplicated_tasks: deduplicated,
            tokens_saved_via_dedupe: deduplicated.map(|_| tasks.dedupe_tokens.round() as i64),
            dedupe_savings_usd: Some(tasks.dedupe_usd).filter(|usd| *usd > 0.0).map(dollars),
            cheaper_tasks: cheaper.map(|it| it.tasks),
            cheaper_savings_usd: saved(cheaper),
            classifier_tasks: classifier.map(|it| it.tasks),
            classifier_savings_usd: saved(classifier),
            tokens_saved_via_classifier: classifier.map(|it| it.tokens_saved.round() as i64),
        }
    }
}

/// A share from 0 to 100, which is 0 of nothing.
pub fn percent(part: u64, whole: u64) -> Figure {
    Figure(basis_points(part, whole).unwrap_or(0.0) / 100.0)
}

/// A share in ten-thousandths. It is never rounded to all or none, which would hide a failure.
fn basis_points(part: u64, whole: u64) -> Option<f64> {
    let most = if part < whole { 9_999.0 } else { 10_000.0 };
    let least = if part > 0 { 1.0 } else { 0.0 };
    (whole > 0).then(|| (10_000.0 * part as f64 / whole as f64).round().clamp(least, most))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_failure_in_a_million_still_shows() {
        assert_eq!(basis_points(999_999, 1_000_000), Some(9_999.0));
        assert_eq!(basis_points(1, 1_000_000), Some(1.0));
        assert_eq!(basis_points(2, 3), Some(6_667.0));
        assert_eq!(basis_points(3, 3), Some(10_000.0));
        assert_eq!(basis_points(0, 0), None);
    }
}
