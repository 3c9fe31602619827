//! What `run` makes of a job's answers, for an agent: scores, rows to review, and a file.

use std::path::PathBuf;
use std::sync::Arc;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::text::excerpt;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Entry, Query, Tally, TaskView, review};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::awaited::Role;
use super::origin::Origin;
use crate::failure::Failure;
use crate::input::{self, sheet::Sheet};
use crate::results::findings::{Findings, Notes};
use crate::results::output::{Destination, Layout, Output};
use crate::results::page::{self, Cursor};
use crate::results::report::Report;
use crate::results::score::Score;
use crate::rows::Row;

const PAGE: usize = 1_000;
/// Of confusions, of mistakes and of rows to review, in a result. A file has them all.
const MOST_SHOWN: usize = 30;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Wishes {
    /// Score the answers against these columns of `items_file`, each COLUMN or FIELD=COLUMN
    #[schemars(extend("x-bare-item" = true))]
    pub expect: Option<Vec<String>>,
    /// Mark so many rows that most deserve a look
    #[schemars(range(min = 1))]
    pub review: Option<usize>,
    /// Write the rows and answers to this new .xlsx, .csv or .jsonl under the roots, and return only counts
    pub output_file: Option<String>,
}

impl Wishes {
    pub fn columns(&self) -> &[String] {
        self.expect.as_deref().unwrap_or_default()
    }

    /// Checks that the `output_file` can be made, and names it in full: the process that writes it may have other roots.
    pub fn place_file(&mut self, engine: &Engine) -> Result<(), Error> {
        if let Some((file, _)) = self.destination(engine)?
            && let Some(path) = file.to_str()
        {
            self.output_file = Some(path.into());
        }
        Ok(())
    }

    /// The `output_file`, created. It is deleted again unless it is finished.
    fn destination(&self, engine: &Engine) -> Result<Option<(PathBuf, Destination)>, Error> {
        let unusable =
            |problem: String| Error::argument("output_file", format!("cannot be used: {problem}"));
        let Some(path) = &self.output_file else { return Ok(None) };
        let file = engine.setup.roots.new_file(path).map_err(unusable)?;
        let destination =
            Destination::creating(&file).map_err(|error| unusable(error.to_string()))?;
        Ok(Some((file, destination)))
    }

    fn or(&self, earlier: &Self) -> Self {
        Self {
            expect: self.expect.clone().or_else(|| earlier.expect.clone()),
            review: self.review.or(earlier.review),
            output_file: self.output_file.clone(),
        }
    }

    fn has_findings(&self) -> bool {
        self.expect.is_some() || self.review.is_some()
    }
}

pub fn needs_rows() -> Error {
    Error::argument(
        "expect",
        "needs the `job_id` of a job of an `items_file`, whose column it names",
    )
}

/// Carries out the `wishes` of a call about the tasks of `cursor`, and returns the fields for its result.
pub async fn make(
    engine: &Arc<Engine>,
    cursor: &Cursor,
    wishes: &Wishes,
    role: Role,
    warnings: &mut Vec<String>,
) -> Result<Map<String, Value>, Failure> {
    let is_wished = wishes.has_findings() || wishes.output_file.is_some();
    let whole_job = cursor
        .query
        .job
        .clone()
        .filter(|job| Query { company: None, ..cursor.query.clone() } == Query::job(job));
    // Later pages would only repeat it.
    let origin = match whole_job
        .as_ref()
        .filter(|_| is_wished || role != Role::Submitted && cursor.is_at_start())
    {
        Some(job) => engine.origin(job).await?.map(serde_json::from_value::<Origin>).transpose()?,
        None => None,
    };
    if origin.is_none() && wishes.expect.is_some() {
        return Err(needs_rows().into());
    }
    let wishes = origin.as_ref().map_or_else(|| wishes.clone(), |origin| wishes.or(&origin.wishes));
    if !wishes.has_findings() && wishes.output_file.is_none() {
        return Ok(Map::new());
    }
    let (reused, tally) =
        engine.list(cursor.query.clone(), |it| Ok((it.reused()?, it.tally()?))).await?;
    // A file is written once, so it is not spent on a job that goes on, unless only some of its tasks are wanted.
    let takes_part = role != Role::Submitted
        && wishes.output_file.is_some()
        && (tally.cap_reached.is_some() || cursor.status.is_some());
    if tally.pending() > 0 && !takes_part {
        let unfinished = "tasks are unfinished, so nothing is scored, marked or written yet; call get_results, with any `output_file`, and to write only the answers so far, `status` done";
        warnings.extend(is_wished.then(|| unfinished.into()));
        return Ok(Map::new());
    }
    let reread = async |origin: Origin| {
        input::blocking(engine, move |engine| Ok((origin.read_again(engine)?, origin))).await
    };
    let rows = match origin {
        Some(origin) => reread(origin)
            .await
            .map_err(|problem| {
                warnings.push(format!(
                    "{problem}; so the answers are neither scored nor put beside its columns"
                ))
            })
            .ok(),
        None => None,
    };
    let making = Making { cursor: cursor.clone(), wishes, tally };
    let Some(((sheet, entries), origin)) = rows else { return making.without_rows(engine).await };
    let tasks = page::read(engine, &mut cursor.query.clone().into(), usize::MAX, false).await?;
    let job_id = whole_job.unwrap_or_default();
    let report = Report {
        job_id: job_id.clone(),
        reused,
        asked: origin.asked.entries(),
        ..Report::default()
    };
    let beside_rows = move |engine: &Engine| {
        making.beside_rows(engine, sheet, &entries, &tasks, &origin.asked.settings, report)
    };
    let Made { fields, findings, mut doubts } = input::blocking(engine, beside_rows).await?;
    if !findings.scores.is_empty() {
        engine.set_scores(&job_id, findings.scores.iter().map(Score::result).collect()).await?;
    }
    doubts.retain(|doubt| !warnings.contains(doubt));
    warnings.append(&mut doubts);
    Ok(fields)
}

struct Making {
    cursor: Cursor,
    wishes: Wishes,
    tally: Tally,
}

struct Made {
    fields: Map<String, Value>,
    findings: Findings,
    doubts: Vec<String>,
}

/// The part of a result that is made here.
struct Found {
    file: Option<(PathBuf, Output)>,
    written: usize,
    mistakes: Vec<Value>,
    review: Vec<Value>,
}

impl Making {
    fn begin(&self, engine: &Engine, sheet: Option<&Sheet>) -> Result<Found, Failure> {
        let layout = Layout {
            columns: sheet.map(|sheet| sheet.table.columns.clone()),
            sheet: sheet.and_then(|sheet| sheet.table.sheet.clone()),
            fields: self.tally.fields.clone(),
            has_answerers: self.tally.has_answerers,
            has_mistakes: sheet.is_some() && self.wishes.expect.is_some(),
            has_review: self.wishes.review.is_some(),
        };
        let begin = |(file, destination): (PathBuf, Destination)| {
            destination.begin(layout).map(|output| (file, output))
        };
        let file = self.wishes.destination(engine)?.map(begin).transpose()?;
        Ok(Found { file, written: 0, mistakes: Vec::new(), review: Vec::new() })
    }

    fn beside_rows(
        self,
        engine: &Engine,
        mut sheet: Sheet,
        entries: &[Entry],
        tasks: &[TaskView],
        settings: &JobSettings,
        report: Report,
    ) -> Result<Made, Failure> {
        // The submission has told of those.
        sheet.table.warnings.clear();
        let mut findings = Findings::new(&mut sheet, settings, self.wishes.columns())?;
        if let Some(most) = self.wishes.review {
            let texts: Vec<_> = entries.iter().map(|entry| Some(entry.input.clone())).collect();
            findings.marks = review(settings, tasks, &texts, most);
        }
        let mut found = self.begin(engine, Some(&sheet))?;
        for ((task, row), is_repeat) in tasks.iter().zip(sheet.rows()).zip(input::repeats(entries))
        {
            let row = row?;
            let notes = findings.add(&row, task, settings.dedupe && is_repeat);
            if self.cursor.admits(task) {
                found.add(task, Some(&row), &notes)?;
            }
        }
        let report = report.with(&self.tally, &findings);
        let fields = found.finish(Some((&report, &findings)))?;
        Ok(Made { fields, findings, doubts: sheet.table.warnings })
    }

    /// Without texts, a review knows only how each answer came.
    async fn without_rows(mut self, engine: &Engine) -> Result<Map<String, Value>, Failure> {
        let mut found = self.begin(engine, None)?;
        // A review compares all the tasks.
        let most = if self.wishes.review.is_some() { usize::MAX } else { PAGE };
        loop {
            let tasks = page::read(engine, &mut self.cursor, most, false).await?;
            let mut marks =
                review(&JobSettings::default(), &tasks, &[], self.wishes.review.unwrap_or(0));
            for (at, task) in tasks.iter().enumerate() {
                found.add(task, None, &Notes { mistake: None, review: marks.remove(&at) })?;
            }
            if tasks.len() < most {
                return tokio::task::spawn_blocking(|| found.finish(None)).await?;
            }
        }
    }
}

impl Found {
    fn add(&mut self, task: &TaskView, row: Option<&Row>, notes: &Notes) -> Result<(), Failure> {
        self.file.iter_mut().try_for_each(|(_, output)| output.write(task, row, notes))?;
        self.written += 1;
        for (list, reason) in
            [(&mut self.mistakes, &notes.mistake), (&mut self.review, &notes.review)]
        {
            let [answer, label] =
                [&task.answer, &task.label].map(|it| it.as_ref().map(|it| excerpt(it, 100)));
            let shown = |reason: &String| json!({"id": task.id, "label": label, "answer": answer, "reason": excerpt(reason, 100)});
            list.extend(reason.as_ref().filter(|_| list.len() < MOST_SHOWN).map(shown));
        }
        Ok(())
    }

    fn finish(self, summary: Option<(&Report, &Findings)>) -> Result<Map<String, Value>, Failure> {
        let mut scores = summary.map(|(report, _)| report.scores.clone()).unwrap_or_default();
        scores.iter_mut().for_each(|score| score.confusions.truncate(MOST_SHOWN));
        let lists = [
            ("scores", json!(scores)),
            ("mistakes", self.mistakes.into()),
            ("review", self.review.into()),
        ];
        let mut fields: Map<String, Value> = lists
            .into_iter()
            .filter(|(_, list)| *list != json!([]))
            .map(|(name, list)| (name.into(), list))
            .collect();
        if let Some((file, output)) = self.file {
            output.finish(summary)?;
            fields.insert("written".into(), self.written.into());
            fields.insert("output_file".into(), file.display().to_string().into());
        }
        Ok(fields)
    }
}
