//! The metrics as a table for a terminal.

use llm_batcher_base::terminal::{self, dollars, printable, table, thousands};
use llm_batcher_base::time::spell;

use crate::metrics::{Metrics, Summary};

/// A heading, and how to fill a cell.
type Column = (&'static str, fn(&Metrics) -> Option<String>);

const COLUMNS: [Column; 20] = [
    ("Tasks", |m| Some(thousands(m.task_count))),
    ("Batched", |m| Some(thousands(m.batched_prompts_total))),
    ("Success", |m| (m.task_count > 0).then(|| format!("{}%", m.success_rate.0))),
    ("Expired", |m| m.tasks_expired.map(thousands)),
    ("Avg time", |m| (m.task_count > 0).then(|| spell(m.avg_duration_ms))),
    ("Requests", |m| Some(thousands(m.requests_total))),
    ("Avoided", |m| Some(thousands(m.requests_saved))),
    ("Tokens", |m| Some(thousands(m.total_tokens))),
    ("Unreported", |m| m.unreported_tokens.map(thousands)),
    ("Tokens saved", |m| Some(thousands(m.tokens_saved_via_batching))),
    ("Agreement", |m| {
        let percent = (m.audit_agreement?.0 * 1e4).round() / 1e2;
        Some(format!("{percent}% of {} checked", thousands(m.audit_checked?)))
    }),
    ("Cost", |m| m.estimated_cost_usd.map(|usd| dollars(usd.0))),
    ("Cost saved", |m| m.estimated_savings_usd.map(|usd| dollars(usd.0))),
    ("Tier saved", |m| m.tier_savings_usd.map(|usd| dollars(usd.0))),
    ("By cheaper", |m| m.cheaper_tasks.map(thousands)),
    ("Cheaper saved", |m| m.cheaper_savings_usd.map(|usd| dollars(usd.0))),
    ("By classifier", |m| m.classifier_tasks.map(thousands)),
    ("Classifier saved", |m| {
        let tokens =
            m.tokens_saved_via_classifier.map(|tokens| format!("{} tokens", thousands(tokens)));
        m.classifier_savings_usd.map(|usd| dollars(usd.0)).or(tokens)
    }),
    ("Deduplicated", |m| m.deduplicated_tasks.map(thousands)),
    ("Dedupe saved", |m| {
        let tokens =
            m.tokens_saved_via_dedupe.map(|tokens| format!("{} tokens", thousands(tokens)));
        m.dedupe_savings_usd.map(|usd| dollars(usd.0)).or(tokens)
    }),
];

pub fn render(summary: &Summary) -> String {
    if summary.companies.is_empty() {
        return "Nothing is recorded yet, or not for that --company, --group and --timeframe. Run \
                batcher-mcp with the same --data-dir.\n"
            .into();
    }
    let companies =
        summary.companies.iter().map(|one| (Some(printable(&one.company, 60)), &one.metrics));
    let total = (summary.companies.len() > 1).then(|| (Some("Total".to_owned()), &summary.total));
    let (names, rows): (Vec<_>, Vec<&Metrics>) = companies.chain(total).unzip();
    let names = terminal::Column { heading: "Company", cells: names, is_figure: false };
    let column = |(heading, cell): Column| terminal::Column {
        heading,
        cells: rows.iter().map(|row| cell(row)).collect(),
        is_figure: true,
    };
    let mut text = table([names].into_iter().chain(COLUMNS.map(column)));
    if let Some(job) = &summary.job {
        text +=
            &format!("\n\nJob {}: {}.", printable(&job.job_id, 60), printable(&job.outcome(), 200));
        text.extend(job.plans.iter().map(|plan| format!("\n  {plan}.")));
        text.extend(
            job.failures.iter().map(|it| format!("\n{}.", printable(&it.to_string(), 700))),
        );
    }
    text += "\n\nSavings are estimates, against sending each task alone.\n";
    if summary.total.total_tokens > 0 && summary.total.estimated_cost_usd.is_none() {
        text += "Money is left out of any sum that includes a model without a `price`.\n";
    }
    text
}
