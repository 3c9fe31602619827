//! Makes a job of the rows of a file, or of documents.

use std::sync::Arc;

use llm_batcher_base::config::JobSettings;
use llm_batcher_core::internal::{
    Engine, Entry, Ownership, PromptSource, Reuse, Setup, Submission, Template, form,
};

use super::compare::Comparison;
use super::follow::{self, Following, INTERRUPTED};
use super::{Args, dry_run, earlier, fail_late};
use crate::commands::tell;
use crate::failure::Failure;
use crate::input::options::tidied;
use crate::input::recipe::Recipe;
use crate::input::sheet::Sheet;
use crate::input::{self, TEXT_ALONE, folder, misspelling};
use crate::results::findings::Findings;
use crate::results::output::Layout;
use crate::results::report::Report;

/// So many take long enough to read for silence to look like a hang.
const MANY_DOCUMENTS: usize = 100;

/// Returns the exit code.
pub async fn answer(engine: &Arc<Engine>, args: &Args, recipe: &Recipe) -> Result<u8, Failure> {
    let settings = tidied(recipe.settings.clone())?;
    let source = prompt_source(engine, args, recipe, &settings)?;
    let mut template = input::compile(engine, settings.company.as_deref(), &source).await?;
    let mut sheet = read_sheet(engine, args, &source, template.as_mut())?;
    let findings = Findings::new(&mut sheet, &settings, &args.expect)?;
    let entries = sheet.entries(args.rows.selection, &findings.scored_columns())?;
    sheet.table.warnings.iter().for_each(|warning| tell(format_args!("Warning: {warning}")));
    let recipe = &recipe.with_its_model(&engine.setup)?;
    let mut submission = Submission {
        ownership: Ownership::Foreground,
        boilerplate: source.boilerplate(),
        reuse: if args.fresh { Reuse::Remember } else { Reuse::Recall },
        ..Submission::new(settings.clone(), PromptSource::Prompts, "FILE", entries)
    };
    if args.dry_run {
        // It only measures the prompts.
        let forecast = match template {
            Some(template) => {
                template.forecast(submission).await?.map_err(|it| sheet.locate(it))?
            }
            None => engine.forecast(submission).await?,
        };
        args.save(recipe)?;
        return dry_run::print(&forecast, args.json).map(|()| 0);
    }
    if let Some(template) = &template {
        render(engine, template, &source, &mut submission.entries, &sheet).await?;
    }
    let layout = Layout {
        columns: Some(sheet.table.columns.clone()),
        sheet: sheet.table.sheet.clone(),
        fields: settings.schema.as_ref().map(form::fields).unwrap_or_default(),
        has_answerers: settings.mixes_plans() || has_fallback(&engine.setup, &settings),
        has_mistakes: !args.expect.is_empty(),
        has_review: args.review.is_some(),
    };
    let outputs = args
        .destinations()?
        .into_iter()
        .map(|it| it.begin(layout.clone()))
        .collect::<Result<_, _>>()?;
    let entries = &submission.entries;
    let repeats = input::repeats(entries);
    let comparison = args.audit.map(|count| Comparison {
        count,
        settings: settings.clone(),
        entries: entries.clone(),
    });
    let text = |entry: &Entry| entry.attachments.is_empty().then(|| entry.input.clone());
    let review = args.review.map(|most| (most, entries.iter().map(text).collect()));
    let report = Report {
        asked: recipe.entries(),
        columns: layout.added(true),
        warnings: sheet.table.warnings.clone(),
        ..Report::default()
    };

    let run = engine.check_run(submission)?;
    args.save(recipe)?;
    // Before the first request can leave.
    let interrupt = follow::interrupt();
    let Some(job) = earlier::submit_after_others(engine, run, &interrupt).await? else {
        return Ok(INTERRUPTED);
    };
    if let Some(group) = &settings.group {
        // Nothing more will come, so there is nothing to wait for.
        engine.close_window(input::company(settings.company.as_deref()), group.clone()).await?;
    }
    let finished = async {
        let following = Following {
            engine,
            job: &job,
            settings: &settings,
            repeats,
            review,
            findings,
            outputs,
            interrupt,
        };
        let report = following.finish(&mut sheet, report).await?;
        if args.json {
            crate::commands::print(serde_json::to_string(&report)?);
        }
        if let Some(comparison) = comparison.filter(|_| report.exit_code != INTERRUPTED) {
            tokio::select! {
                shown = comparison.show(engine, &job) => shown?,
                () = llm_batcher_mcp_kit::stop_requested() => {}
            }
        }
        Ok(report.exit_code)
    };
    Ok(finished.await.unwrap_or_else(fail_late))
}

fn has_fallback(setup: &Setup, settings: &JobSettings) -> bool {
    let provider =
        settings.provider.clone().or(setup.config.batching_for(settings.group.as_deref()).provider);
    setup.endpoints.get(provider.as_deref()).is_ok_and(|own| setup.fallbacks(own).next().is_some())
}

fn prompt_source(
    engine: &Engine,
    args: &Args,
    recipe: &Recipe,
    settings: &JobSettings,
) -> Result<PromptSource, Failure> {
    let vars = input::vars(recipe.vars.clone());
    match (recipe.template.clone(), folder::names_documents(&args.files)?) {
        (None, true) if !input::has_question(engine, settings) => {
            Err("documents need a question; give --system, --choices, --field or --template".into())
        }
        (source, true) => Ok(args.rows.sheet.files(source.unwrap_or(TEXT_ALONE.into()), vars)?),
        (Some(source), false) => Ok(PromptSource::Template { source, vars }),
        (None, false) => Ok(PromptSource::Prompts),
    }
}

/// On this thread, so that the prompts can take the memory that reading has freed.
fn read_sheet(
    engine: &Engine,
    args: &Args,
    source: &PromptSource,
    template: Option<&mut Template>,
) -> Result<Sheet, Failure> {
    let uses = template.as_ref().map(|template| template.uses.clone());
    let (mut sheet, columns) = match (source, template) {
        (PromptSource::Files { .. }, Some(template)) => {
            let (table, roots) =
                folder::list(&args.files, &args.output, source.encoding(), &engine.setup)?;
            template.roots = roots.into();
            (Sheet::of_files(table), vec!["text".into(), "path".into()])
        }
        _ => {
            let sheet = Sheet::read(engine, &args.files[0], uses.clone(), &args.rows.sheet)?;
            let columns = sheet.table.columns.names.clone();
            (sheet, columns)
        }
    };
    if let Some((source, uses)) = source.template().zip(uses) {
        misspelling::unused_item(source, &uses, &columns).map_or(Ok(()), Err)?;
        sheet.table.warnings.extend(misspelling::single_braces(source, &columns));
    }
    Ok(sheet)
}

/// Makes prompts of the `entries` of `sheet`.
async fn render(
    engine: &Engine,
    template: &Template,
    source: &PromptSource,
    entries: &mut [Entry],
    sheet: &Sheet,
) -> Result<(), Failure> {
    let is_of_documents = matches!(source, PromptSource::Files { .. });
    if is_of_documents && entries.len() >= MANY_DOCUMENTS {
        tell(format_args!("Reading {} files.", entries.len()));
    }
    // The size of a file of rows has been checked already.
    let most_bytes =
        if is_of_documents { engine.setup.config.limits.max_file_bytes.get() } else { usize::MAX };
    template.apply(entries, most_bytes).await.map_err(|flaw| sheet.locate(flaw))
}
