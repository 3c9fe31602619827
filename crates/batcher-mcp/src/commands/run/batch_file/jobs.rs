//! Makes jobs of a batch file's lines: one of each set that could share a prompt in a group, and one of all the rest.

use std::cmp::Reverse;
use std::collections::HashMap;

use axum::http::HeaderMap;
use llm_batcher_base::config::JobSettings;
use llm_batcher_core::internal::{ApiCall, Entry, Ownership, Setup, Submission};
use llm_batcher_core::{Mode, TaskError};
use serde_json::json;

use super::lines::{Line, of_line};
use crate::http::v1::models::{self, Target};
use crate::http::v1::{ApiError, Plan, Writer};
use crate::input::recipe::Recipe;

/// Each job has a batch of its own at the provider, so the lines of smaller sets go whole.
const MOST_MERGED_JOBS: usize = 50;

pub struct Job {
    pub submission: Submission,
    /// For each of its tasks, the place of its line and the writer of its reply.
    pub lines: Vec<(usize, Writer)>,
}

/// A line that cannot be planned gets its error.
pub fn of(lines: &mut [Line], recipe: &Recipe, setup: &Setup) -> Vec<Job> {
    let all: Vec<usize> = (0..lines.len()).collect();
    let mut jobs = gather(lines, &all, recipe, setup, recipe.settings.mode != Some(Mode::Separate));
    let most_bytes = setup.config.limits.max_prompt_bytes.get();
    let is_worth_merging = |Job { submission, .. }: &Job| {
        let Some(ApiCall::Text(context)) = &submission.call else { return false };
        let shared =
            context.history.iter().map(|turn| &turn.content).chain(&submission.settings.system);
        submission.entries.len() > 1 && shared.map(String::len).sum::<usize>() <= most_bytes
    };
    jobs.sort_by_key(|job| (!is_worth_merging(job), Reverse(job.lines.len())));
    let merged = jobs.iter().take(MOST_MERGED_JOBS).take_while(|job| is_worth_merging(job)).count();
    let mut rest: Vec<usize> =
        jobs.drain(merged..).flat_map(|job| job.lines).map(|(at, _)| at).collect();
    rest.sort_unstable();
    jobs.extend(gather(lines, &rest, recipe, setup, false));

    for Job { submission, .. } in &mut jobs {
        let (own, given) = (&submission.settings, &recipe.settings);
        submission.ownership = Ownership::Foreground;
        submission.settings = JobSettings {
            system: own.system.clone(),
            schema: own.schema.clone(),
            provider: own.provider.clone(),
            group: own.group.clone(),
            mode: own
                .mode
                .or(given.mode)
                .or(setup.config.batching_for(own.group.as_deref()).mode)
                .or(Some(Mode::Consolidate)),

            ..given.clone()
        };
    }
    jobs
}

/// Puts the lines at these `places` that differ only in their last message, or only in their raw body, into one job.
fn gather(
    lines: &mut [Line],
    places: &[usize],
    recipe: &Recipe,
    setup: &Setup,
    may_merge: bool,
) -> Vec<Job> {
    let (mut jobs, mut by_key): (Vec<Job>, HashMap<String, usize>) = Default::default();
    for &at in places {
        let Plan { mut submission, writer, .. } = match plan(&lines[at], recipe, setup, may_merge) {
            Ok(plan) => plan,
            Err(error) => {
                lines[at].call = Err(error);
                continue;
            }
        };
        // A stored task has one input, which only a text leaves the same for every provider.
        let is_text = |it: &Submission| matches!(it.call, Some(ApiCall::Text(_)));
        let has_text = is_text(&submission);
        submission.at_fallbacks.retain(|it| has_text && is_text(it));
        let (label, max_tokens) =
            (lines[at].custom_id.as_str().map(String::from), submission.settings.max_tokens.take());
        let entry = Entry { label, max_tokens, ..submission.entries.remove(0) };
        let place = *by_key
            .entry(json!([submission.settings, submission.call]).to_string())
            .or_insert(jobs.len());
        if place == jobs.len() {
            jobs.push(Job { submission, lines: Vec::new() });
        }
        jobs[place].submission.entries.push(entry);
        jobs[place].lines.push((at, writer));
    }
    jobs
}

fn plan(line: &Line, recipe: &Recipe, setup: &Setup, may_merge: bool) -> Result<Plan, TaskError> {
    let call = line.call.as_ref().map_err(Clone::clone)?;
    let plan = |may_merge| {
        let (mut request, JobSettings { provider, group, .. }) =
            (call.request()?, &recipe.settings);
        let mut target = match provider.is_some() || recipe.model.is_some() {
            true => {
                let provider =
                    provider.clone().or(setup.config.batching_for(group.as_deref()).provider);
                let endpoint = setup.endpoints.get(provider.as_deref())?;
                request.model.clone_from(&endpoint.model);
                Target { endpoint, group: None }
            }
            false => models::find(setup, &request.model)?,
        };
        target.group = group.clone().or(target.group);
        // The provider could not store a merged line by itself.
        let may_merge = may_merge && !request.asks_for_storing();
        Plan::with_fallbacks(setup, request, &HeaderMap::new(), target, may_merge)
    };
    // Going whole, it fails alone.
    let is_too_long = |plan: &Plan| {
        plan.submission.entries[0].input.len() > setup.config.limits.max_prompt_bytes.get()
    };
    let planned = plan(may_merge)
        .and_then(|first| if may_merge && is_too_long(&first) { plan(false) } else { Ok(first) });
    planned.map_err(|error: ApiError| of_line(line.number, error))
}
