//! The metrics in Prometheus's text format. Callers invent the names of companies and groups, so
//! only the first companies get series of their own, and groups get none.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use llm_batcher_base::time::SECOND;

use crate::alerts::{Alert, Severity};
use crate::histogram::Histogram;
use crate::present::Present;
use crate::tally::{Breakdown, OTHER, Tally};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
pub const MOST_COMPANIES: u32 = 50;

/// A histogram's buckets end below these powers of two, in milliseconds, as the stored ones do.
const BUCKET_POWERS: [u32; 8] = [6, 8, 10, 12, 14, 16, 18, 20];

/// A name, a help text, and the value for one company if it is known.
type Simple = (&'static str, &'static str, fn(&Tally) -> Option<f64>);

/// Savings can fall, so they are gauges; a counter's name ends in `_total`.
const BY_COMPANY: [Simple; 15] = [
    ("batched_prompts_total", "Tasks answered in a batch of two or more.", |t| {
        Some(t.tasks.batched.0 as f64)
    }),
    ("retries_total", "Tasks sent again.", |t| Some(t.requests.retried.0 as f64)),
    ("tokens_total", "Tokens that providers reported.", |t| {
        Some(t.requests.reported_tokens.0 as f64)
    }),
    ("unreported_tokens_total", "Estimated tokens of replies without usage.", |t| {
        Some(t.requests.unreported_tokens.0 as f64)
    }),
    ("tokens_saved_via_batching", "Estimated tokens saved.", |t| {
        Some(t.requests.tokens_saved.round())
    }),
    ("requests_saved", "Requests avoided.", |t| Some(t.requests.saved.0 as f64)),
    ("audited_tasks_total", "Tasks asked again alone.", |t| Some(t.tasks.audited.0 as f64)),
    ("audit_agreements_total", "Audited tasks whose batched answer was the same.", |t| {
        Some(t.tasks.stood.0 as f64)
    }),
    ("deduplicated_tasks_total", "Tasks that took the answer of an equal one.", |t| {
        Some(t.tasks.deduplicated.0 as f64)
    }),
    ("tokens_saved_via_dedupe_total", "Estimated tokens that those would have taken.", |t| {
        Some(t.tasks.dedupe_tokens.round())
    }),
    ("cheaper_tasks_total", "Tasks that a cheaper model answered.", |t| {
        Some(t.tasks.cheaper.tasks as f64)
    }),
    ("classifier_tasks_total", "Tasks that a classifier answered.", |t| {
        Some(t.tasks.classifier.tasks as f64)
    }),
    ("estimated_cost_usd_total", "Absent if a price is unknown.", |t| t.requests.cost.usd()),
    ("estimated_savings_usd", "Absent if a price is unknown.", |t| t.requests.savings.usd()),
    ("tier_savings_usd_total", "What flex and the Batch APIs took off.", |t| {
        Some(t.requests.tier_savings_usd).filter(|usd| *usd > 0.0)
    }),
];

pub struct Scrape {
    /// The companies with series of their own: the earliest, so that none moves between series.
    pub named: Vec<String>,
    pub all_time: Breakdown,
    pub alerts: Vec<Alert>,
    pub present: Option<Present>,
}

impl Scrape {
    pub fn render(&self) -> String {
        let mut page = Page::default();
        self.write_tallies(&mut page);
        page.family("alerts", "gauge", "Alerts that hold now.");
        for (label, severity) in [("error", Severity::Error), ("warning", Severity::Warning)] {
            let count = self.alerts.iter().filter(|alert| alert.severity == severity).count();
            page.sample("", &[("severity", label)], count);
        }
        if let Some(present) = &self.present {
            self.write_present(&mut page, present);
        }
        page.text
    }

    fn label(&self, company: &str) -> &str {
        self.named.iter().find(|named| *named == company).map_or(OTHER, String::as_str)
    }

    fn write_tallies(&self, page: &mut Page) {
        let companies = self.all_time.sum_by(|key| Some(self.label(&key.company)));
        page.family("tasks_total", "counter", "Tasks that are done or failed.");
        for (company, Tally { tasks, .. }) in &companies {
            for (status, count) in [("done", tasks.done), ("failed", tasks.failed)] {
                page.sample("", &[("company", company), ("status", status)], count);
            }
        }
        page.family("requests_total", "counter", "Requests to providers.");
        for (company, Tally { requests, .. }) in &companies {
            for (outcome, count) in [
                ("replied", requests.replied),
                ("throttled", requests.throttled),
                ("failed", requests.failed),
                ("abandoned", requests.abandoned),
            ] {
                page.sample("", &[("company", company), ("outcome", outcome)], count);
            }
        }
        for (name, help, value) in BY_COMPANY {
            page.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
            for (company, tally) in &companies {
                value(tally).inspect(|value| page.sample("", &[("company", company)], value));
            }
        }

        let total = self.all_time.total();
        page.family("queue_wait_seconds", "histogram", "From submission to the first request.");
        page.histogram(&[], &total.tasks.waits);
        page.family("task_duration_seconds", "histogram", "From submission to the end.");
        page.histogram(&[], &total.tasks.durations);
        page.family("request_duration_seconds", "histogram", "Of requests that got a reply.");
        for (provider, tally) in self.all_time.by_provider() {
            page.histogram(&[("provider", provider)], &tally.requests.latency);
        }
    }

    fn write_present(&self, page: &mut Page, Present { age_ms, stale, snapshot }: &Present) {
        page.family("snapshot_age_seconds", "gauge", "Since a batcher last reported its state.");
        page.sample("", &[], seconds(*age_ms as u64));
        page.family("snapshot_stale", "gauge", "1 if a batcher fell silent with work pending.");
        page.sample("", &[], u8::from(*stale));
        page.family("queue_depth", "gauge", "Tasks that are queued or running.");
        page.sample("", &[], snapshot.pending);

        page.family("requests_in_flight", "gauge", "Requests that are open.");
        for provider in &snapshot.providers {
            page.sample("", &[("provider", &provider.name)], provider.in_flight);
        }
        page.family("credits_available", "gauge", "What a provider's limits allow now.");
        for provider in &snapshot.providers {
            for (meter, balance) in &provider.credits {
                page.sample(
                    "",
                    &[("provider", &provider.name), ("meter", meter)],
                    balance.available,
                );
            }
        }
        // Only the configuration gives a company a budget, so these are few.
        let budgets: BTreeMap<_, _> = snapshot.budgets.iter().map(|b| (&b.company, b)).collect();
        page.family("budget_remaining_tokens", "gauge", "What is left of today's dailyTokens.");
        for (company, budget) in &budgets {
            let left = budget.daily_tokens.map(|tokens| tokens.saturating_sub(budget.used_today));
            left.inspect(|left| page.sample("", &[("company", company)], left));
        }
        page.family("budget_remaining_usd", "gauge", "What is left of today's dailyUsd.");
        for (company, budget) in &budgets {
            let left = budget
                .daily_usd
                .zip(budget.used_today_usd)
                .map(|(usd, used)| (usd - used).max(0.0));
            left.inspect(|left| page.sample("", &[("company", company)], left));
        }
    }
}

#[derive(Default)]
struct Page {
    text: String,
    /// The name of the family being written.
    name: String,
}

impl Page {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.name = format!("llm_batcher_{name}");
        let _ = writeln!(self.text, "# HELP {0} {help}\n# TYPE {0} {kind}", self.name);
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let escape =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let pairs = labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escape(text)));
        let pairs = pairs.collect::<Vec<_>>().join(",");
        let labels = if pairs.is_empty() { pairs } else { format!("{{{pairs}}}") };
        let _ = writeln!(self.text, "{}{suffix}{labels} {value}", self.name);
    }

    fn histogram(&mut self, labels: &[(&str, &str)], histogram: &Histogram) {
        let bucket =
            |power: u32| (seconds((1 << power) - 1).to_string(), histogram.below(1 << power));
        let buckets = BUCKET_POWERS.map(bucket).into_iter();
        for (bound, count) in buckets.chain([("+Inf".into(), histogram.count())]) {
            self.sample("_bucket", &[labels, &[("le", &bound)]].concat(), count);
        }
        self.sample("_sum", labels, seconds(histogram.sum()));
        self.sample("_count", labels, histogram.count());
    }
}

fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / SECOND as f64
}
