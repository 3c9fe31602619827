//! Prints a forecast: in sentences on a terminal, and as JSON for a program.

use std::io::IsTerminal;

use llm_batcher_base::terminal::dollars;
use llm_batcher_core::internal::{DedupeSavings, Forecast};

use super::compare::indented;
use super::summary::{amount, counted, money_saved};
use crate::commands;
use crate::failure::Failure;

pub fn print(forecast: &Forecast, as_json: bool) -> Result<(), Failure> {
    let is_read = !as_json && std::io::stdout().is_terminal();
    commands::print(if is_read {
        lines(forecast).join("\n")
    } else {
        serde_json::to_string(forecast)?
    });
    Ok(())
}

fn lines(forecast: &Forecast) -> Vec<String> {
    let unasked = [
        (forecast.already_done, "answered by an earlier run"),
        (forecast.skipped.unwrap_or(0), "skipped as empty"),
        (forecast.too_large, "too large to send"),
        (forecast.unreadable.unwrap_or(0), "unreadable"),
    ];
    let unasked = unasked
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, why)| format!(", {count} {why}"));
    let tokens = match forecast.tokens_range {
        Some([least, most]) => format!("{least} to {most}"),
        None => format!("about {}", forecast.tokens),
    };
    let cost = match (forecast.estimated_cost_range_usd, forecast.estimated_cost_usd) {
        (Some([least, most]), _) => format!("{} to {}", dollars(least), dollars(most)),
        (None, Some(usd)) => format!("about {}", dollars(usd)),
        (None, None) if forecast.requests == 0 => "nothing".into(),
        (None, None) => "not known; give the provider a `price`".into(),
    };
    let saved = forecast.tokens_saved_via_batching;
    let verb = if saved < 0 { "costs" } else { "saves" };
    let money = money_saved(forecast.estimated_savings_usd);
    let dedupe = |verb: &str, it: DedupeSavings| {
        let saving = amount(it.tokens_saved_via_dedupe, it.dedupe_savings_usd);
        format!(
            "Repeats:   {}; --dedupe {verb} about {saving}",
            counted(it.deduplicated_tasks, "row")
        )
    };
    let mut lines = vec![
        format!("Rows:      {}{}", forecast.tasks, unasked.collect::<String>()),
        format!("Requests:  {}", forecast.requests),
        format!("Tokens:    {tokens}"),
        format!("Cost:      {cost}"),
        format!(
            "Batching:  {verb} about {} tokens{money} against asking one at a time",
            saved.abs()
        ),
    ];
    let tiers: Vec<_> = forecast
        .cost_by_tier_usd
        .iter()
        .map(|(tier, usd)| format!("{tier} {}", dollars(*usd)))
        .collect();
    lines.extend((tiers.len() > 1).then(|| format!("By --tier: {}", tiers.join(", "))));
    lines.extend(forecast.dedupe.map(|it| dedupe("saves", it)));
    lines.extend(forecast.dedupe_would_save.map(|it| dedupe("would save", it)));
    lines.extend(forecast.audit.as_ref().map(|plan| format!("Audit:     {plan}")));
    lines.extend(forecast.guarantee.as_ref().map(|plan| format!("Guarantee: {plan}")));
    lines.extend(forecast.consolidate.as_ref().map(|choice| format!("Time:      {choice}")));
    lines.extend(forecast.hint.as_ref().map(|hint| format!("Hint:      {hint}")));
    lines.push(format!("Prompt:    {}", indented(&forecast.prompt)));
    lines.push("\nNothing was sent.".into());
    let guess =
        "The range is that of the answers' length; after a try with --sample 20, that is known.";
    lines.extend(
        forecast.tokens_range.filter(|_| forecast.guarantee.is_none()).map(|_| guess.into()),
    );
    lines
}
