//! What has been learnt of a model under one set of instructions, and the audits that teach it.

use llm_batcher_base::snapshot::Warning;
use llm_batcher_base::time::{DAY, Millis};
use serde::{Deserialize, Serialize};

use super::settle::{Ending, Fate};
use super::tx::{Json, Result, Tx};
use super::{Lease, Leased, Settlement, Spec, TaskId};
use crate::policy::audit::{Audit, Finding};
use crate::policy::packing::Layout;
use crate::policy::retry::Setback;
use crate::policy::sizing::Sizing;
use crate::task::TaskError;

/// What is not used for this long is forgotten, since a model's name can outlive the model.
const MEMORY: Millis = 30 * DAY;
/// Warnings show in the status for this long after their instructions were last used.
const NEWS: Millis = DAY;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Habit {
    pub sizing: Sizing,
    pub audit: Audit,
    /// The provider rejected an enforced schema.
    pub rejects_schema: bool,
    /// A lone answer was invalid, so lone requests have their schema enforced too.
    pub needs_schema: bool,
}

impl Habit {
    pub fn batch_limit(&self, spec: &Spec) -> u32 {
        let audited = if spec.audits { self.audit.limit() } else { u32::MAX };
        self.sizing.limit(spec.max_tasks).min(audited)
    }

    /// The output to allow a task whose caller did not say.
    pub fn allowance(&self, spec: &Spec) -> u32 {
        self.sizing.output().map_or(spec.allowance(), |tokens| (1.5 * tokens + 16.0) as u32)
    }

    pub fn warning(&self, spec: &Spec) -> Option<String> {
        let warning = self
            .audit
            .warning()
            .filter(|_| spec.audits)
            .or_else(|| self.sizing.warning(spec.max_tasks));
        warning.map(|warning| format!("provider `{}`: {warning}", spec.provider))
    }
}

/// What a reply showed about enforced schemas.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SchemaLesson {
    /// A lone answer needs one.
    Needed,
    /// This one was rejected.
    Rejected,
    /// The model takes none at all.
    Unsupported,
}

/// A task that has its batched answer, and is being asked again alone.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Hearing {
    batched: String,
    batch_size: u32,
    first_lone: Option<String>,
}

/// What has been learnt that bears on a forecast.
#[derive(Debug, Clone, Copy)]
pub struct Prospects {
    pub batch_limit: u32,
    pub allowance: u32,
    pub answer: Option<f64>,
    /// The job would start with a trial batch.
    pub trial: bool,
}

impl Tx<'_> {
    pub fn prospects(&self, spec: &Spec, tasks: u32) -> Result<Prospects> {
        let habit = self.habit(&spec.habit)?;
        Ok(Prospects {
            batch_limit: habit.batch_limit(spec),
            allowance: habit.allowance(spec),
            answer: habit.sizing.output(),
            trial: habit.audit.demands_trial(tasks),
        })
    }

    pub(super) fn habit(&self, key: &str) -> Result<Habit> {
        let stored: Option<Json<Habit>> =
            self.value("SELECT body FROM habits WHERE key = ?", [key])?;
        Ok(stored.map(|Json(habit)| habit).unwrap_or_default())
    }

    /// Whether a request of this `layout` is to have its schema enforced.
    pub(super) fn enforces(&self, spec: &Spec, habit: &Habit, layout: Layout) -> Result<bool> {
        let wanted = layout == Layout::Envelope || habit.needs_schema;
        Ok(wanted
            && spec.answer_schema.is_some()
            && !habit.rejects_schema
            && !self.habit(&spec.model)?.rejects_schema)
    }

    /// Whether a batch of `lane` must wait for the outcome of one that went before.
    pub(super) fn awaits_evidence(
        &self,
        spec: &Spec,
        habit: &Habit,
        lane: i64,
        on_trial: bool,
    ) -> Result<bool> {
        if !on_trial && !habit.sizing.is_wary() {
            return Ok(false);
        }
        // Audits that are ready are not waited for: they could be behind this very batch.
        let sql = "SELECT EXISTS (SELECT 1 FROM requests WHERE habit = ?1) OR ?2 AND EXISTS (
            SELECT 1 FROM tasks WHERE lane = ?3 AND hearing IS NOT NULL AND state IN ('running', 'delayed'))";
        Ok(self.value(sql, (&spec.habit, on_trial, lane))? == Some(true))
    }

    /// Lets `habit` learn from a request's reply.
    pub(super) fn learn(
        &self,
        habit: &mut Habit,
        lease: &Lease,
        settlement: &Settlement,
    ) -> Result<()> {
        let spec = &lease.batch.spec;
        match settlement.schema_lesson {
            Some(SchemaLesson::Needed) => habit.needs_schema = true,
            Some(SchemaLesson::Rejected) => habit.rejects_schema = true,
            Some(SchemaLesson::Unsupported) => {
                self.save_habit(
                    &spec.model,
                    &Habit { rejects_schema: true, ..Habit::default() },
                    "",
                    None,
                )?;
            }
            None => {}
        }
        let count = |kind: fn(&Result<String, Setback>) -> bool| {
            settlement.verdicts.iter().filter(|verdict| kind(verdict)).count() as u32
        };
        let (tasks, answered) = (lease.tasks.len() as u32, count(Result::is_ok));
        let cut_off = count(|verdict| matches!(verdict, Err(Setback::CutOff(_))));
        let failed = cut_off + count(|verdict| matches!(verdict, Err(Setback::Doubt(_))));
        // Outages and refusals say nothing of the model.
        if answered + failed < tasks || lease.layout == Layout::Multiplexed {
            return Ok(());
        }
        habit.sizing.observe(tasks, failed, spec.max_tasks);
        if let Some(used) = settlement.used.filter(|_| failed == 0 || cut_off > 0 && answered > 0) {
            habit.sizing.observe_output(used.output / f64::from(answered));
        }
        Ok(())
    }

    pub(super) fn save_habit(
        &self,
        key: &str,
        habit: &Habit,
        company: &str,
        warning: Option<String>,
    ) -> Result<()> {
        // Most requests teach nothing, and then nothing is written.
        self.run(
            "INSERT INTO habits VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
             SET body = ?2, company = ?3, warning = ?4, used_at = ?5
             WHERE body != ?2 OR warning IS NOT ?4 OR used_at < ?5 - 60000",
            (key, Json(habit), company, warning, self.now),
        )
        .map(drop)
    }

    pub(super) fn forget_old_habits(&self) -> Result<()> {
        self.run("DELETE FROM habits WHERE used_at < ?", [self.now - MEMORY]).map(drop)
    }

    pub(super) fn warnings(&self, company: Option<&str>) -> Result<Vec<Warning>> {
        let sql = "SELECT DISTINCT company, warning FROM habits
                   WHERE used_at > ? AND warning IS NOT NULL AND company = coalesce(?, company) LIMIT 20";
        Ok(self
            .all(sql, (self.now - NEWS, company))?
            .into_iter()
            .map(|(company, message)| Warning { company, message })
            .collect())
    }

    /// Takes a valid answer: as the task's, as one to audit, or as evidence in its audit.
    pub(super) fn accept(
        &self,
        lease: &Lease,
        task: &Leased,
        answer: &str,
        habit: &mut Habit,
    ) -> Result<Fate> {
        let (spec, size) = (&lease.batch.spec, lease.tasks.len() as u32);
        let Some(hearing) = &task.hearing else {
            if lease.layout == Layout::Envelope
                && spec.audits
                && habit.audit.samples(size, lease.on_trial, spec.audit_every)
            {
                // The audit must ask the same question, not a template rendered anew.
                self.run("UPDATE inputs SET text = ? WHERE task = ?", (&task.input, task.id))?;
                return self.ask_alone(
                    task.id,
                    &Hearing { batched: answer.into(), batch_size: size, first_lone: None },
                );
            }
            return self.end(task.id, Ending::Done(answer)).map(|()| Fate::Done(answer.into()));
        };
        let (finding, stands, batch_size) = match &hearing.first_lone {
            None if spec.constraint.agree(&hearing.batched, answer) => {
                (Finding::Agreed, &hearing.batched, hearing.batch_size)
            }
            None => {
                return self.ask_alone(
                    task.id,
                    &Hearing { first_lone: Some(answer.into()), ..hearing.clone() },
                );
            }
            Some(first) if spec.constraint.agree(first, answer) => (Finding::Overturned, first, 1),
            Some(_) => (Finding::Inconsistent, &hearing.batched, hearing.batch_size),
        };
        habit.audit.record(finding, hearing.batch_size, spec.min_agreement);
        self.close_hearing(task.id, stands, batch_size, Some(finding != Finding::Overturned))
    }

    /// Ends a task that will not be asked again. If only its audit failed, its batched answer is
    /// not lost, unless a lone answer or the audits of others have spoken against it.
    pub(super) fn give_up(
        &self,
        task: TaskId,
        error: TaskError,
        spec: &Spec,
        habit: &mut Habit,
    ) -> Result<Fate> {
        let hearing: Option<Json<Hearing>> =
            self.value("SELECT hearing FROM tasks WHERE id = ?", [task])?;
        let Some(Json(hearing)) = hearing.filter(|Json(hearing)| {
            hearing.first_lone.is_none() && hearing.batch_size <= habit.audit.limit()
        }) else {
            return self.end(task, Ending::Failed(error)).map(|()| Fate::Over);
        };
        // It counts towards the trial, which could otherwise never end.
        habit.audit.record(Finding::Agreed, hearing.batch_size, spec.min_agreement);
        self.close_hearing(task, &hearing.batched, hearing.batch_size, None)
    }

    fn ask_alone(&self, task: TaskId, hearing: &Hearing) -> Result<Fate> {
        self.run(
            "UPDATE tasks SET hearing = ?, batch_limit = 1, expires_at = NULL WHERE id = ?",
            (Json(hearing), task),
        )?;
        self.put_back(task).map(|()| Fate::Audited)
    }

    fn close_hearing(
        &self,
        task: TaskId,
        answer: &str,
        batch_size: u32,
        stood: Option<bool>,
    ) -> Result<Fate> {
        self.run("UPDATE tasks SET batch_size = ? WHERE id = ?", (batch_size, task))?;
        self.end(task, Ending::Done(answer))?;
        self.ended.borrow_mut().last_mut().into_iter().for_each(|ended| ended.stood = stood);
        Ok(Fate::Done(answer.into()))
    }
}
