//! Jobs, written out for a terminal.

use llm_batcher_base::job::{BatchProgress, Example, JobState, JobSummary};
use llm_batcher_base::terminal::{Column, dollars, printable, table, thousands};
use llm_batcher_base::time::{now, spell};
use llm_batcher_core::internal::DEFAULT_COMPANY;

use crate::commands::run::summary;

/// A heading, whether it is a figure's, and how to fill a cell.
type Field = (&'static str, bool, fn(&JobSummary) -> Option<String>);

const FIELDS: [Field; 13] = [
    ("Job", false, |job| Some(job.job_id.clone())),
    ("Started", true, |job| Some(format!("{} ago", spell(now() - job.submitted_at)))),
    ("Company", false, |job| (job.company != DEFAULT_COMPANY).then(|| printable(&job.company, 30))),
    ("Group", false, |job| job.group.as_ref().map(|group| printable(group, 30))),
    ("State", false, |job| Some(state(job).into())),
    ("Tasks", false, |job| Some(job.outcome())),
    ("Tokens", true, |job| job.savings.map(|it| thousands(it.total_tokens))),
    ("Cost", true, |job| job.savings?.estimated_cost_usd.map(dollars)),
    ("Saved", true, |job| {
        let savings = job.savings?;
        let tokens = || format!("{} tokens", thousands(savings.tokens_saved_via_batching));
        (savings.total_tokens > 0)
            .then(|| savings.estimated_savings_usd.map_or_else(tokens, dollars))
    }),
    ("Tier saved", true, |job| job.savings?.tier_savings_usd.map(dollars)),
    ("At provider", true, |job| {
        let sum = |figure: fn(&BatchProgress) -> u64| {
            thousands(job.provider_batches.iter().map(figure).sum::<u64>())
        };
        let (finished, all) = (sum(|it| it.finished), sum(|it| it.requests));
        (!job.provider_batches.is_empty()).then(|| format!("{finished} of {all} requests"))
    }),
    ("Audit", true, |job| {
        let audit = job.audit.filter(|audit| audit.checked > 0)?;
        Some(format!("{} of {}", audit.agreed, audit.checked))
    }),
    ("Score", true, |job| {
        let scores = job.scores.iter().map(|score| format!("{} of {}", score.right, score.scored));
        Some(scores.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    }),
];

pub fn list(jobs: &[JobSummary]) -> String {
    if jobs.is_empty() {
        return "No such jobs. Single prompts and SDK calls that went well show only with --all."
            .into();
    }
    let column = |(heading, is_figure, cell): Field| Column {
        heading,
        is_figure,
        cells: jobs.iter().map(cell).collect(),
    };
    let hint = jobs
        .iter()
        .find(|job| !job.failures.is_empty())
        .map(|job| format!("\n\nTo see why tasks failed: batcher-mcp jobs show {}", job.job_id));
    table(FIELDS.map(column)) + &hint.unwrap_or_default()
}

pub fn show(job: &JobSummary) -> String {
    let id = &job.job_id;
    let group = job.group.as_ref().map(|group| format!(", group {}", printable(group, 60)));
    let mut lines = vec![
        format!(
            "Job {id}, of company {}{}, started {} ago and is {}.",
            printable(&job.company, 60),
            group.unwrap_or_default(),
            spell(now() - job.submitted_at),
            state(job)
        ),
        format!("Of {}: {}.", tasks(job.total as usize), job.outcome()),
    ];
    lines.extend(
        job.waiting_reason
            .iter()
            .filter(|_| job.provider_batches.is_empty())
            .map(|reason| format!("The next is waiting: {}.", printable(reason, 700))),
    );
    lines.extend(job.provider_batches.iter().map(|it| {
        format!("For {}, {}.", tasks(it.tasks as usize), printable(&it.to_string(), 700))
    }));
    lines.extend(job.savings.iter().flat_map(|savings| summary::spending(savings, &job.plans)));
    let heading =
        job.guarantee.as_ref().map_or("Audit".into(), |it| format!("Guarantee of {}", it.target));
    lines.extend(job.trust.iter().map(|trust| format!("{heading}: {}.", printable(trust, 2_000))));
    lines.extend(summary::rarest_labels(&job.labels, usize::MAX));
    for score in &job.scores {
        let column = printable(&score.column, 60);
        lines.push(format!("Score against `{column}`: {} of {} right.", score.right, score.scored));
    }
    for failures in &job.failures {
        lines.push(format!("\n{failures}"));
        lines.extend(failures.examples.iter().map(example));
    }
    if job.state == JobState::Paused && !job.cap_reached {
        lines.push(format!("\nTo go on: batcher-mcp jobs resume {id}"));
    } else if job.count("failed") > 0 && job.state != JobState::Paused {
        lines.push(format!(
            "\nOnce that is mended, to ask only the failed tasks again: batcher-mcp jobs retry {id}"
        ));
    }
    lines.join("\n")
}

fn example(Example { id, label, prompt, message }: &Example) -> String {
    let label = label.as_ref().map(|label| format!(" (label {})", printable(label, 60)));
    let prompt = prompt.as_ref().map(|prompt| format!(": {}", printable(prompt, 200)));
    format!(
        "  {id}{}{}\n    {}",
        label.unwrap_or_default(),
        prompt.unwrap_or_default(),
        printable(message, 700)
    )
}

fn state(job: &JobSummary) -> &'static str {
    match job.state {
        JobState::Running => "running",
        JobState::Paused => "paused",
        JobState::Finished => "finished",
    }
}

pub fn tasks(count: usize) -> String {
    summary::counted(count as i64, "task")
}
