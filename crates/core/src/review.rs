//! Which rows of a job most deserve a person's eye. It takes no request.

use std::collections::{HashMap, HashSet};

use llm_batcher_base::config::JobSettings;
use llm_batcher_classifier::{Corpus, Example, fits};

use crate::consolidation::constraint::Constraint;
use crate::consolidation::labels::Labels;
use crate::operations::listing::TaskView;
use crate::operations::training::both_ends;
use crate::policy::selector::Finding;
use crate::queue::task::{Status, Task};

/// What was odd about the way that a task got its answer. The weightiest comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    Differed,
    Unconfirmed,
    Invalid,
}

impl Doubt {
    pub(crate) fn of(task: &Task) -> Option<Self> {
        match task.check.map(|check| check.finding) {
            Some(Finding::Overturned | Finding::Upheld | Finding::Inconsistent) => {
                Some(Self::Differed)
            }
            Some(Finding::Failed) => Some(Self::Unconfirmed),
            Some(Finding::Misplaced) => Some(Self::Invalid),
            _ => task.history.troubles.was_invalid.then_some(Self::Invalid),
        }
    }

    fn reason(self) -> &'static str {
        match self {
            Self::Differed => "its answers differed when it was asked again",
            Self::Unconfirmed => "its answer could not be checked",
            Self::Invalid => "its first answer was doubted",
        }
    }
}

/// The reasons to look at up to `most` of `tasks`, by their places. `texts` has each one's text, unless that says nothing.
pub fn review(
    settings: &JobSettings,
    tasks: &[TaskView],
    texts: &[Option<String>],
    most: usize,
) -> HashMap<usize, String> {
    let failed = tasks.iter().enumerate().filter(|(_, task)| task.status == Status::Failed);
    let mut marks: HashMap<usize, String> =
        failed.take(most).map(|(at, _)| (at, "it failed".into())).collect();
    let done = tasks.iter().enumerate().filter(|(_, task)| task.status == Status::Done);
    let mut doubted: Vec<(Doubt, usize)> =
        done.filter_map(|(at, task)| Some((task.doubt?, at))).collect();
    doubted.sort();
    let doubted = doubted.into_iter().map(|(doubt, at)| (at, doubt.reason().into()));
    for (at, reason) in doubted.chain(misfits(settings, tasks, texts)) {
        if marks.len() >= most {
            break;
        }
        marks.entry(at).or_insert(reason);
    }
    marks
}

/// The tasks that have labels, from the one whose text is least like others with its label.
fn misfits(
    settings: &JobSettings,
    tasks: &[TaskView],
    texts: &[Option<String>],
) -> Vec<(usize, String)> {
    let constraint = Constraint::new(settings.choices.as_deref(), settings.schema.as_ref());
    let labels = constraint.as_ref().map(Labels::of).unwrap_or_default();
    let labelled = |(at, (task, text)): (usize, (&TaskView, &Option<String>))| {
        let own = labels.read(task.answer.as_ref()?).filter(|own| !own.is_empty())?;
        Some((at, both_ends(text.clone()?), own))
    };
    let rows: Vec<(usize, String, Vec<usize>)> =
        tasks.iter().zip(texts).enumerate().filter_map(labelled).collect();
    let corpus = Corpus::new(rows.iter().map(|(_, text, _)| text.as_str()));
    let examples: Vec<Example> = rows.iter().map(|(.., own)| own.clone()).enumerate().collect();
    let mut fits: Vec<_> =
        rows.iter().map(|(at, ..)| *at).zip(fits(&corpus, &labels.fields, &examples)).collect();
    fits.sort_by(|(_, a), (_, b)| a.margin.total_cmp(&b.margin));
    let given: HashSet<usize> = rows.iter().flat_map(|(.., own)| own).copied().collect();
    let reason = |margin: f32, rival: usize| match labels.spell(rival) {
        _ if !given.contains(&rival) => {
            "its text is among the least like others with its label".into()
        }
        label if margin < 0.0 => format!("its text is more like those labelled {label}"),
        label => format!("its text is also like those labelled {label}"),
    };
    fits.into_iter().map(|(at, fit)| (at, reason(fit.margin, fit.rival))).collect()
}
