//! What `run` says when it ends: what was done, what it cost, and how far it can be trusted.

use llm_batcher_base::job::{LabelFigures, PlanFigures};
use llm_batcher_base::terminal::dollars;
use llm_batcher_core::internal::{Savings, Status, Tally};

const LABELS_SHOWN: usize = 5;

pub struct Summary<'a> {
    pub tally: &'a Tally,
    pub total: u64,
    /// Rows that an earlier run had answered.
    pub reused: u64,
    /// Rows that were asked although an earlier row has the same prompt.
    pub repeats: u64,
}

impl Summary<'_> {
    pub fn lines(&self) -> Vec<String> {
        let tally = self.tally;
        let mut lines = vec![self.outcome()];
        if let Some(savings) = &tally.savings {
            lines.extend(spending(savings, &tally.plans));
            lines.extend(self.dedupe(savings));
        }
        let heading = if tally.guarantee.is_some() { "Guarantee" } else { "Audit" };
        lines.extend(tally.trust.as_ref().map(|trust| format!("{heading}: {trust}.")));
        lines.extend(rarest_labels(&tally.labels, LABELS_SHOWN));
        let is_new = |warning: &&String| tally.trust.iter().all(|trust| !trust.contains(*warning));
        let warnings = tally.warnings.iter().filter(is_new);
        lines.extend(warnings.map(|warning| format!("Warning: {warning}")));
        lines
    }

    /// `usual_usd` is what such a row costs without checks.
    pub fn cost_of_thousand(&self, usual_usd: Option<f64>) -> String {
        let asked = (self.tally.count(Status::Done) + self.tally.count(Status::Failed))
            .saturating_sub(self.reused);
        let spent = self.tally.savings.filter(|savings| asked > 0 && savings.total_tokens > 0);
        let of_thousand = |figure: f64| 1_000.0 * figure / asked as f64;
        let cost = match (spent, usual_usd) {
            // A try bears the whole test, and the writing of the cache.
            (Some(Savings { estimated_cost_usd: Some(usd), .. }), Some(usual))
                if usd > 1.25 * usual * asked as f64 =>
            {
                let (usd, usual) = (dollars(of_thousand(usd)), dollars(1_000.0 * usual));
                format!("about {usd} at this run's rate, and {usual} without audits and retries")
            }
            (Some(Savings { estimated_cost_usd: Some(usd), .. }), _) => {
                format!("about {}", dollars(of_thousand(usd)))
            }
            (Some(spent), _) => format!(
                "about {:.0} tokens; for dollars, give the provider a `price`",
                of_thousand(spent.total_tokens as f64)
            ),
            (None, Some(usd)) => format!("about {}, going by earlier runs", dollars(1_000.0 * usd)),
            (None, None) => "not known, as no row was asked; --fresh asks them again".into(),
        };
        format!("Cost for 1,000 rows: {cost}.")
    }

    fn outcome(&self) -> String {
        let others = [
            ("from an earlier run", self.reused),
            ("skipped as empty", self.tally.count(Status::Skipped)),
            ("failed", self.tally.count(Status::Failed)),
            ("expired", self.tally.count(Status::Expired)),
            ("cancelled", self.tally.count(Status::Cancelled)),
        ];
        let others = others.iter().filter(|(_, count)| *count > 0);
        let others: String = others.map(|(what, count)| format!(", {count} {what}")).collect();
        format!("{} of {} done{others}.", self.tally.count(Status::Done), self.total)
    }

    fn dedupe(&self, savings: &Savings) -> Option<String> {
        if let Some(dedupe) = savings.dedupe {
            return Some(format!(
                "--dedupe answered {} from equal ones, and saved about {}.",
                counted(dedupe.deduplicated_tasks, "row"),
                amount(dedupe.tokens_saved_via_dedupe, dedupe.dedupe_savings_usd)
            ));
        }
        let share = self.repeats as f64 / (self.total - self.tally.count(Status::Skipped)) as f64;
        (self.repeats > 0).then(|| {
            let tokens = (share * savings.total_tokens as f64).round() as i64;
            format!(
                "{} had the same prompt as an earlier one; --dedupe would save about {}.",
                counted(self.repeats as i64, "row"),
                amount(tokens, savings.estimated_cost_usd.map(|usd| share * usd))
            )
        })
    }
}

/// So many of a job's `labels` at `most`, if it has mixed plans.
pub fn rarest_labels(labels: &[LabelFigures], most: usize) -> impl Iterator<Item = String> {
    let heading = labels.first().map(|_| "Rows by label, the rarest first:".into());
    heading.into_iter().chain(labels.iter().take(most).map(|label| format!("  {label}.")))
}

pub fn spending(savings: &Savings, plans: &[PlanFigures]) -> Vec<String> {
    let cost =
        savings.estimated_cost_usd.map_or(String::new(), |usd| format!(", about {}", dollars(usd)));
    let money = money_saved(savings.estimated_savings_usd);
    let (avoided, tokens) = (savings.requests_saved, savings.tokens_saved_via_batching);
    let tokens = tokens + savings.tokens_saved_via_classifier.unwrap_or(0);
    let saver = if plans.is_empty() { "batching" } else { "the job" };
    let verb = |saved: i64| if saved < 0 { "cost" } else { "saved" };
    let mut lines = vec![
        format!(
            "Used {} and about {} tokens{cost}.",
            counted(savings.requests_total, "request"),
            savings.total_tokens
        ),
        format!(
            "Against asking one at a time, {saver} {} {} and {} about {} tokens{money}.",
            verb(avoided),
            counted(avoided.abs(), "request"),
            verb(tokens),
            tokens.abs(),
        ),
    ];
    lines.extend(plans.iter().map(|plan| format!("  {plan}.")));
    lines.extend(
        savings
            .tier_savings_usd
            .map(|usd| format!("The cheaper tier saved about {} besides.", dollars(usd))),
    );
    lines
}

pub fn counted(count: i64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// It has words of its own, since batching can save tokens and still cost money.
pub fn money_saved(usd: Option<f64>) -> String {
    match usd {
        Some(usd) if usd < 0.0 => format!(" (a bill {} higher)", dollars(-usd)),
        Some(usd) if usd > 0.0 => format!(" (a bill {} lower)", dollars(usd)),
        _ => String::new(),
    }
}

pub fn amount(tokens: i64, usd: Option<f64>) -> String {
    format!("{tokens} tokens{}", usd.map_or(String::new(), |usd| format!(" ({})", dollars(usd))))
}
