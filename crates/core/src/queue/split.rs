//! Sums over the answers of a job that mixes plans: by who gave them, and by their labels.

use std::collections::BTreeMap;

use derive_more::AddAssign;
use llm_batcher_base::event;
use llm_batcher_base::job::{LabelFigures, PlanFigures, Savings};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::task::Task;
use crate::cost::bill::{Bill, rounded};
use crate::policy::selector::{Answerer, Record};
use crate::spec::Spec;

/// A list must leave room for its tasks.
const LABELS_SHOWN: usize = 30;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Split {
    /// The fields that hold labels; none if the answer itself is one. `None` if there are no labels.
    fields: Option<Vec<String>>,
    /// The tasks that the job's own model answered alone.
    alone: u64,
    others: BTreeMap<Answerer, PlanSums>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    fallbacks: BTreeMap<u8, PlanSums>,
    labels: BTreeMap<String, LabelSums>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, AddAssign)]
struct PlanSums {
    tasks: u64,
    bill: Bill,
    /// Its answers that were checked. They count as asked alone.
    checked: u64,
}

/// Tasks, those that the job's own model answered, and those for which a check overturned another's answer. A tuple,
/// since hundreds are stored with each change to the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, AddAssign)]
struct LabelSums(u64, u64, u64);

impl Split {
    pub fn of(spec: &Spec) -> Option<Self> {
        let fields = spec.trains().then(|| spec.labels.names.clone());
        spec.has_answerers().then(|| Self { fields, ..Self::default() })
    }

    pub fn count(&mut self, task: &Task, answer: &str) {
        if let Some(place) = task.serving() {
            return *self.fallbacks.entry(place).or_default() +=
                PlanSums { tasks: 1, bill: task.bill, checked: 0 };
        }
        let check = task.check.filter(|check| check.agreed().is_some());
        if let Some(check) = check {
            self.others.entry(check.plan.answerer).or_default().checked += 1;
        }
        if task.plan().is_alone() || check.is_some() {
            self.alone += 1;
        } else {
            *self.others.entry(task.answerer).or_default() +=
                PlanSums { tasks: 1, bill: task.bill, checked: 0 };
        }
        let was_missed =
            check.is_some_and(|check| !check.plan.answerer.is_own() && !check.confirms());
        let sums = LabelSums(1, task.answerer.is_own().into(), was_missed.into());
        for label in self.labels_of(answer) {
            *self.labels.entry(label).or_default() += sums;
        }
    }

    /// As in `billing`, or `urgent=true`.
    fn labels_of(&self, answer: &str) -> Vec<String> {
        match self.fields.as_deref() {
            None => Vec::new(),
            Some([]) => vec![answer.into()],
            Some(fields) => {
                let answer: Value = serde_json::from_str(answer).unwrap_or_default();
                let spell =
                    |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
                fields.iter().map(|field| format!("{field}={}", spell(&answer[field]))).collect()
            }
        }
    }

    pub fn add(&mut self, more: Self) {
        self.alone += more.alone;
        for (answerer, sums) in more.others {
            *self.others.entry(answerer).or_default() += sums;
        }
        for (place, sums) in more.fallbacks {
            *self.fallbacks.entry(place).or_default() += sums;
        }
        for (label, sums) in more.labels {
            *self.labels.entry(label).or_default() += sums;
        }
    }

    /// The parts of a job's whole `bill`. Asking alone bears what no other plan's answers do, such as the checks.
    pub fn plans(&self, spec: &Spec, bill: Bill) -> Vec<PlanFigures> {
        if self.fallbacks.is_empty() && !spec.search.mixes_plans() {
            return Vec::new();
        }
        let is_priced = Savings::from(bill).estimated_cost_usd.is_some();
        let figures = |answerer: Answerer, method: &str, PlanSums { tasks, bill, .. }: PlanSums| {
            PlanFigures {
                answered_by: spec.name_of(answerer).into(),
                method: method.into(),
                tasks,
                total_tokens: bill.tokens.round() as i64,
                tokens_saved: (bill.tokens_saved + bill.classifier_tokens).round() as i64,
                estimated_cost_usd: is_priced.then(|| rounded(bill.usd)),
                estimated_savings_usd: is_priced.then(|| rounded(bill.usd_saved)),
            }
        };
        let rest = self
            .others
            .values()
            .chain(self.fallbacks.values())
            .fold(bill, |rest, it| rest - it.bill);
        let others =
            self.others.iter().filter(|(_, sums)| sums.tasks > 0).map(|(answerer, sums)| {
                let method = match answerer {
                    Answerer::Own => "batched",
                    Answerer::Classifier => "classifier",
                    Answerer::Cheaper(_) => "cheaper",
                };
                figures(*answerer, method, *sums)
            });
        let alone =
            figures(Answerer::Own, "alone", PlanSums { tasks: self.alone, bill: rest, checked: 0 });
        let fallbacks = self.fallbacks.iter().map(|(place, sums)| PlanFigures {
            answered_by: spec
                .fallback(Some(*place))
                .map(|it| it.destination.model_name.clone())
                .unwrap_or_default(),
            ..figures(Answerer::Own, "fallback", *sums)
        });
        [alone].into_iter().chain(others).chain(fallbacks).collect()
    }

    /// The rarest first. Each answerer's checks are a random sample of its answers, and speak for no other's.
    pub fn labels(&self) -> Vec<LabelFigures> {
        let others =
            || self.others.iter().filter(|(answerer, _)| !answerer.is_own()).map(|(_, sums)| sums);
        let figures = |(label, &LabelSums(tasks, by_own_model, missed)): (&String, &LabelSums)| {
            let at_most = |sums: &PlanSums| {
                Record { checked: sums.checked as f64, changed: missed as f64 }.at_most()
                    * sums.tasks as f64
            };
            let missed_at_most = others().map(at_most).sum::<f64>().ceil() as u64;
            LabelFigures {
                label: label.clone(),
                tasks,
                by_own_model,
                missed_in_checks: missed,
                missed_at_most,
            }
        };
        let mut labels: Vec<LabelFigures> = self.labels.iter().map(figures).collect();
        labels.sort_by_key(|label| label.tasks);
        labels.truncate(LABELS_SHOWN);
        labels
    }
}

/// What the monitor is told of a task that another than its job's own model has answered.
pub fn share_of(task: &Task) -> event::PlanShare {
    event::PlanShare {
        tasks: 1,
        tokens_saved: task.bill.classifier_tokens,
        savings_usd: task.bill.usd_saved,
    }
}
