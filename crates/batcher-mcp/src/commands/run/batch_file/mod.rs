//! Answers a file of OpenAI's Batch API, and writes that API's output.
//!
//! A line is planned as a call of `/v1` would be. But its job belongs to `run`, so it is stored whole, can wait at a
//! provider, and is remembered.

mod jobs;
mod lines;

use std::collections::BTreeMap;
use std::sync::Arc;

use jobs::Job;
use lines::Line;
pub use lines::{read, unknown_model};
use llm_batcher_base::config::JobSettings;
use llm_batcher_core::TaskError;
use llm_batcher_core::internal::{
    ApiCall, CheckedRun, Engine, Estimate, Finish, Forecast, Query, Reuse, Savings, Status,
    TaskView, Usage, digest, read_reply,
};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::follow::{self, CAP_REACHED, INTERRUPTED, SOME_FAILED};
use super::summary::spending;
use super::{Args, dry_run, earlier, fail_late, pause};
use crate::commands::{print, tell};
use crate::failure::Failure;
use crate::http::v1::Writer;
use crate::input::recipe::Recipe;
use crate::results::output::Destination;
use crate::results::page;
use crate::results::report::Report;

/// The bodies say all the rest.
const SETTINGS: [&str; 10] = [
    "model",
    "provider",
    "group",
    "company",
    "mode",
    "tier",
    "fallback_after_ms",
    "priority",
    "expires_in_ms",
    "max_cost_usd",
];

/// A job that has been checked, and its key once it is queued.
struct Part {
    key: String,
    call: Option<ApiCall>,
    lines: Vec<(usize, Writer)>,
}

/// Returns the exit code.
pub async fn answer(
    engine: &Arc<Engine>,
    args: &Args,
    recipe: &Recipe,
    mut lines: Vec<Line>,
) -> Result<u8, Failure> {
    let flags = [
        ("expect", !args.expect.is_empty()),
        ("review", args.review.is_some()),
        ("audit", args.audit.is_some()),
    ];
    let mut given = recipe
        .entries()
        .into_iter()
        .map(|(name, _)| name)
        .chain(flags.iter().filter(|it| it.1).map(|it| it.0.into()));
    if let Some(name) = given.find(|name| !SETTINGS.contains(&name.as_str())) {
        return Err(format!(
            "`{name}` does not go with a batch file, whose bodies say what is asked; leave it out"
        )
        .into());
    }
    let mut jobs = jobs::of(&mut lines, recipe, &engine.setup);
    if let (true, Some(Err(error))) = (jobs.is_empty(), lines.first().map(|line| &line.call)) {
        return Err(format!("no line of the batch file can be sent: {}", error.message).into());
    }
    for job in &mut jobs {
        job.submission.reuse = if args.fresh { Reuse::Remember } else { Reuse::Recall };
    }
    if args.dry_run {
        args.save(recipe)?;
        return forecast(engine, jobs, lines.len(), args.json).await;
    }
    let destinations = args.destinations()?;
    if !destinations.iter().all(Destination::takes_lines) {
        return Err(
            "a batch file is answered in JSON lines; end the name of --output in .jsonl".into()
        );
    }
    let (mut runs, mut parts) = (Vec::new(), Vec::new());
    for Job { submission, lines } in jobs {
        parts.push(Part { key: String::new(), call: submission.call.clone(), lines });
        runs.push(engine.check_run(submission)?);
    }
    args.save(recipe)?;

    let interrupt = follow::interrupt();
    let finished = async {
        if !send(engine, &mut parts, runs, &recipe.settings, &interrupt).await? {
            return Ok(INTERRUPTED);
        }
        let (replies, report) = collect(engine, &lines, parts).await?;
        for destination in destinations {
            destination.write_lines(
                lines.iter().zip(&replies).map(|(line, reply)| output_line(line, reply)),
            )?;
        }
        if args.json {
            print(json!(Report { asked: recipe.entries(), ..report.clone() }));
        }
        Ok(report.exit_code)
    };
    Ok(finished.await.unwrap_or_else(fail_late))
}

async fn forecast(
    engine: &Engine,
    jobs: Vec<Job>,
    lines: usize,
    as_json: bool,
) -> Result<u8, Failure> {
    let mut all = Vec::new();
    for job in jobs {
        all.push(engine.forecast(job.submission).await?);
    }
    let sum = all.into_iter().reduce(Forecast::plus).unwrap_or_default();
    let unreadable =
        Some(lines - sum.tasks + sum.unreadable.unwrap_or(0)).filter(|count| *count > 0);
    dry_run::print(&Forecast { tasks: lines, unreadable, ..sum }, as_json).map(|()| 0)
}

/// Queues the jobs, and returns when they have ended or are paused. False if Ctrl-C came before all were queued.
async fn send(
    engine: &Engine,
    parts: &mut [Part],
    runs: Vec<CheckedRun>,
    settings: &JobSettings,
    interrupt: &CancellationToken,
) -> Result<bool, Failure> {
    let follow = async |key: &str| {
        let has_ended = interrupt
            .run_until_cancelled(earlier::follow(engine, key))
            .await
            .transpose()?
            .is_some();
        if !has_ended {
            pause(engine).await;
            tell(earlier::how_to_go_on(engine, key).await?);
        }
        Ok::<_, Failure>(has_ended)
    };
    let mut spent_usd = 0.0;
    for (part, mut run) in parts.iter_mut().zip(runs) {
        run.lower_cap(spent_usd);
        let Some(key) = earlier::submit_after_others(engine, run, interrupt).await? else {
            pause(engine).await;
            return Ok(false);
        };
        let job = engine.job(&key, 0).await?;
        if let Some(tier) = settings.tier.filter(|tier| *tier != job.tier) {
            tell(format_args!(
                "Warning: {} of the lines cannot go whole at tier `{tier}`, and go at the standard price",
                job.total
            ));
        }
        // Jobs share a cap by taking turns.
        if settings.max_cost_usd.is_some() {
            if !follow(&key).await? {
                return Ok(false);
            }
            spent_usd += engine
                .job(&key, 0)
                .await?
                .savings
                .and_then(|it| it.estimated_cost_usd)
                .unwrap_or(0.0);
        }
        part.key = key;
    }
    for part in parts.iter().filter(|_| settings.max_cost_usd.is_none()) {
        if !follow(&part.key).await? {
            break;
        }
    }
    Ok(true)
}

/// A task's ID and the body of its reply, or why there is none.
type Reply = Result<(String, Value), TaskError>;

/// The reply to each of the `lines`, and the summary, which is also told.
async fn collect(
    engine: &Engine,
    lines: &[Line],
    parts: Vec<Part>,
) -> Result<(Vec<Reply>, Report), Failure> {
    let unsent = |line: &Line| line.call.as_ref().map(|_| Default::default()).map_err(Clone::clone);
    let mut replies: Vec<Reply> = lines.iter().map(unsent).collect();
    let bad_lines = replies.iter().filter(|reply| reply.is_err()).count() as u64;
    let mut report = Report {
        total: lines.len() as u64,
        counts: BTreeMap::from([(Status::Failed, bad_lines)]),
        ..Report::default()
    };
    let (mut savings, mut cap, mut trusts) = (Vec::new(), None, Vec::new());
    for Part { key, call, lines } in parts {
        let query = Query::job(&key);
        let (reused, tally) =
            engine.list(query.clone(), |it| Ok((it.reused()?, it.tally()?))).await?;
        for (task, (at, writer)) in
            page::read(engine, &mut query.into(), usize::MAX, false).await?.into_iter().zip(lines)
        {
            *report.counts.entry(task.status).or_default() += 1;
            replies[at] = reply(task, call.as_ref(), writer);
        }
        report.reused += reused;
        report.warnings.extend(tally.warnings);
        report.plans.extend(tally.plans);
        savings.extend(tally.savings);
        trusts.extend(tally.trust);
        cap = cap.or(tally.cap_reached);
    }
    report.counts.retain(|_, count| *count > 0);
    report.savings = savings.into_iter().reduce(Savings::plus).unwrap_or_default();
    report.trust = (!trusts.is_empty()).then(|| trusts.join(". "));
    report.first_error = replies
        .iter()
        .filter_map(|reply| reply.as_ref().err())
        .find(|it| it.code != UNFINISHED)
        .cloned();
    let count = |status| report.counts.get(&status).copied().unwrap_or(0);
    let (done, pending) = (count(Status::Done), count(Status::Queued) + count(Status::Running));

    tell(format_args!(
        "{done} of {} done, {} from an earlier run, {} failed.",
        report.total,
        report.reused,
        count(Status::Failed)
    ));
    spending(&report.savings, &report.plans).iter().for_each(tell);
    trusts.iter().for_each(|trust| tell(format_args!("Audit: {trust}.")));
    report.warnings.iter().for_each(|warning| tell(format_args!("Warning: {warning}")));
    report.first_error.iter().for_each(|error| tell(format_args!("First failure: {error}")));
    cap.iter().for_each(|_| tell(follow::at_cap("paused short of --max-cost", pending)));
    report.exit_code = match pending {
        0 if done == report.total => 0,
        0 => SOME_FAILED,
        _ if cap.is_some() => CAP_REACHED,
        _ => INTERRUPTED,
    };
    Ok((replies, report))
}

/// OpenAI's code for a line that its batch did not come to.
const UNFINISHED: &str = "batch_cancelled";

fn reply(task: TaskView, call: Option<&ApiCall>, mut writer: Writer) -> Reply {
    let Some(answer) = task.answer else {
        let code = if task.status == Status::Expired { "batch_expired" } else { UNFINISHED };
        return Err(task.error.unwrap_or_else(|| {
            TaskError::new(code, "it has no answer yet; run the same command again".into())
        }));
    };
    writer.name(&task.id);
    if let Some(model) = task.answered_by {
        writer.credit(model);
    }
    let body = if let Some(ApiCall::Raw(raw)) = call {
        let (frames, used) = read_reply(raw.api, &answer);
        writer.count(used);
        frames.into_iter().map(|frame| writer.frame(frame)).collect::<String>()
            + &writer.close(String::new(), Finish::Stop)
    } else {
        // The store has only the sum of its share.
        let output = Estimate::of(&answer).total().min(task.tokens).round();
        writer.count(Usage { input: task.tokens.round() - output, output, ..Usage::default() });
        writer.close(answer, if task.is_cut_off { Finish::Length } else { Finish::Stop })
    };
    let body = serde_json::from_str(&body).map_err(|error| {
        TaskError::new(
            "provider_error",
            format!("its reply is not JSON ({error}); run it with --fresh"),
        )
    })?;
    Ok((task.id, body))
}

fn output_line(line: &Line, reply: &Reply) -> Value {
    let id =
        format!("batch_req_{}", digest([&*line.custom_id.to_string(), &line.number.to_string()]));
    let response = reply
        .as_ref()
        .ok()
        .map(|(task, body)| json!({"status_code": 200, "request_id": task, "body": body}));
    json!({"id": id, "custom_id": line.custom_id, "response": response, "error": reply.as_ref().err()})
}
