//! What is known of a list's answers, in figures and in words.

use llm_batcher_base::job::{GuaranteeView, Savings};
use llm_batcher_base::terminal::printable;
use llm_batcher_base::terminal::{dollars, thousands};

use crate::policy::agreement::{Agreement, Checks};
use crate::policy::evidence::{Concern, Evidence};
use crate::policy::selector::{Answerer, Obstacle, Plan, Record};
use crate::policy::selector::{Goal, Reason, Rehearsal};
use crate::queue::selection::{Selection, Stage};
use crate::spec::Spec;

const FIELDS_NAMED: usize = 8;

/// All that bears on a list of tasks with `choices` or a `schema`.
pub struct Trust<'a> {
    pub checks: &'a Checks,
    /// Given if the tasks have the same instructions.
    pub evidence: Option<&'a Evidence>,
    /// Given if they are of one job, and that has a test of its own.
    pub selection: Option<&'a Selection>,
    /// The answers that that job was meant to have, and whether it has ended.
    pub job_answers: u32,
    pub has_ended: bool,
    /// That of their job, to name its models.
    pub spec: Option<&'a Spec>,
}

impl Trust<'_> {
    /// `None` if the answers have turned out to be all free text.
    pub fn agreement(&self) -> Option<Agreement> {
        if self.evidence.is_some_and(Evidence::compares_nothing) && self.checks.has_unchecked() {
            return None;
        }
        // Other jobs' checks forgive a model's own variation, and a job with a test has enough of its own.
        let shared = self.evidence.filter(|_| self.selection.is_none() && !self.model_varies());
        let mut agreement = self.checks.agreement(shared);
        if let Some(share) = self.proven_share().filter(|_| !self.forgives_variation()) {
            agreement.at_least = share;
        }
        Some(agreement)
    }

    pub fn guarantee(&self) -> Option<GuaranteeView> {
        let selection = self.selection.filter(|it| it.goal.is_guarantee)?;
        let cost = Savings::from(selection.cost);
        Some(GuaranteeView {
            target: selection.goal.share,
            status: match selection.stage {
                Stage::Testing => "testing",
                Stage::Certified => "certified",
                Stage::Alone(_) | Stage::Unchecked => "alone",
            }
            .into(),
            batch_size: selection.size,
            test_requests: cost.requests_total,
            test_tokens: cost.total_tokens,
            test_cost_usd: cost.estimated_cost_usd,
            message: self.sentence(),
        })
    }

    /// Why the job went alone, if its owner would not expect that.
    pub fn warning(&self) -> Option<String> {
        let Selection { goal, stage: Stage::Alone(reason), .. } = *self.selection? else {
            return None;
        };
        let is_news = match reason {
            Reason::Unbatched | Reason::NoSaving | Reason::Cut => false,
            Reason::TooSmall(_) | Reason::NothingToCompare => goal.is_guarantee,
            Reason::Disagreement => {
                goal.is_guarantee || self.evidence.is_none_or(|it| it.concern(Some(goal)).is_none())
            }
        };
        is_news.then(|| self.why_alone(goal, reason))
    }

    /// What is known, and what checking cost.
    pub fn sentence(&self) -> String {
        let Some(Agreement { checked, agreed, at_least }) = self.agreement() else {
            return "the answers are free text, so it is not known whether batching changed them"
                .into();
        };
        let tested = self.selection.map(|it| (it.goal, it.stage, it.size));
        let (fields, answerer) =
            (self.fields(), self.selection.map(|it| it.answerer).unwrap_or_default());
        let known = match tested {
            Some((_, Stage::Testing, _)) if matches!(answerer, Answerer::Cheaper(_)) => {
                "a random sample is testing a cheaper model".into()
            }
            Some((_, Stage::Testing, _)) if answerer == Answerer::Classifier => {
                "a classifier is learning from the answers so far".into()
            }
            Some((_, Stage::Testing, size)) => {
                format!("a random sample is testing batches of {size}")
            }
            Some((goal, Stage::Alone(reason), _)) if at_least == 1.0 || !self.has_ended => {
                self.why_alone(goal, reason)
            }
            Some((goal, Stage::Certified, _)) if !self.has_ended => format!(
                "with 95% confidence, at least {} of the whole job's answers will equal asking alone{fields}",
                percent(goal.share)
            ),
            _ if at_least == 1.0 && checked == 0 => "every answer was asked alone".into(),
            _ if at_least == 1.0 => format!("every answer equals asking alone{fields}"),
            Some((_, Stage::Certified, _)) if self.forgives_variation() => format!(
                "with 95% confidence, batching changed at most {} of the answers{fields}, beyond what the model \
                 varies by itself",
                percent(1.0 - self.proven_share().unwrap_or(0.0))
            ),
            _ if checked == 0 && at_least < 0.5 => {
                "it is not known whether batching changed answers".into()
            }
            // Too few to prove anything of these very answers.
            None => format!(
                "going by the checks under these instructions, at least {} of such answers equal asking alone{fields}, \
                 with 95% confidence",
                percent(at_least)
            ),
            Some(_) => format!(
                "with 95% confidence, at least {} of the answers equal asking alone{fields}",
                percent(at_least)
            ),
        };
        let mut details = vec![match checked {
            0 => "0 checked".into(),
            _ => format!("{} of {} checked answers agreed", thousands(agreed), thousands(checked)),
        }];
        if let Some(Selection { alone, cost, obstacles, .. }) = self.selection {
            details.extend(
                (*alone > 0).then(|| format!("{} rows went alone to keep that", thousands(*alone))),
            );
            details.extend((cost.requests > 0.0).then(|| cost_of_checking((*cost).into())));
            if let Some(spec) = self.spec {
                details.extend(obstacles.iter().map(|(plan, it)| why_not(*plan, it, spec)));
            }
        }
        format!("{known} ({})", details.join("; "))
    }

    fn why_alone(&self, goal: Goal, reason: Reason) -> String {
        // An earlier test, perhaps of another model, may have passed some batches.
        let tasks = if self.checks.has_unchecked() { "each further task" } else { "every task" };
        why_alone(tasks, goal, reason)
    }

    /// What the job's test has shown of these answers. It bounds a count, which may all lie among them.
    fn proven_share(&self) -> Option<f64> {
        let selection = self.selection.filter(|it| it.stage == Stage::Certified)?;
        let allowance = selection.goal.allowance(self.job_answers.saturating_sub(selection.lost));
        Some(self.checks.share_besides(allowance))
    }

    fn forgives_variation(&self) -> bool {
        self.model_varies() && self.selection.is_some_and(|it| !it.goal.is_guarantee)
    }

    fn model_varies(&self) -> bool {
        self.evidence.is_some_and(|evidence| evidence.consistency.has_contradicted_itself())
    }

    /// The fields that a claim covers, as in `` in `team` and `urgent` ``.
    fn fields(&self) -> String {
        let named = self
            .evidence
            .into_iter()
            .flat_map(Evidence::compared_fields)
            .filter(|it| !it.is_empty());
        let mut names: Vec<String> = named.map(|field| format!("`{field}`")).collect();
        if names.len() > FIELDS_NAMED {
            let others = names.drain(FIELDS_NAMED - 1..).count();
            names.push(format!("{others} other fields that are no free text"));
        }
        match names.split_last() {
            None => String::new(),
            Some((only, [])) => format!(" in {only}"),
            Some((last, others)) => format!(" in {} and {last}", others.join(", ")),
        }
    }
}

fn cost_of_checking(cost: Savings) -> String {
    let usd = cost.estimated_cost_usd.map_or(String::new(), |usd| format!(", or {}", dollars(usd)));
    let plural = if cost.requests_total == 1 { "" } else { "s" };
    format!(
        "checking cost {} request{plural} and about {} tokens{usd}",
        thousands(cost.requests_total),
        thousands(cost.total_tokens)
    )
}

fn why_alone(tasks: &str, goal: Goal, reason: Reason) -> String {
    let share = percent(goal.share);
    let why = match reason {
        Reason::Cut => return "the job was stopped before its test had ended".into(),
        Reason::Unbatched => "it would have been without checks".into(),
        Reason::NoSaving => {
            "the instructions that they share are too short or too cheap for batches to cost less"
                .into()
        }
        Reason::TooSmall(checks) => format!(
            "the job is too small for batches to pay for the {checks} or more checks that would show {share} of \
             the answers to be the same"
        ),
        Reason::Disagreement => format!(
            "no batch size could be shown to keep {share} of the answers; a stronger model or a temperature of 0 \
             may pass"
        ),
        Reason::NothingToCompare => "the answers are free text and cannot be compared".into(),
    };
    format!("{tasks} is asked alone, as {why}")
}

fn why_not(plan: Plan, obstacle: &Obstacle, spec: &Spec) -> String {
    let name = printable(spec.name_of(plan.answerer), 60);
    let subject = match plan.answerer {
        Answerer::Classifier => "the classifier".into(),
        Answerer::Own => format!("a batch size of {}", plan.size),
        Answerer::Cheaper(_) if plan.size <= spec.max_tasks => format!("model `{name}`"),
        Answerer::Cheaper(_) => format!("model `{name}` in batches of {}", plan.size),
    };
    match obstacle {
        Obstacle::SmallSaving => {
            format!("{subject} was not tried, as it could not save what its checks would cost")
        }
        Obstacle::Differs(Record { checked, changed }) => {
            format!(
                "{subject} was given up, as it differed too often: in about {changed:.0} of {checked:.0} checks"
            )
        }
        Obstacle::TooLarge => {
            format!("{subject} was given up, as such batches were refused or not answered in form")
        }
        Obstacle::Unsure(examples) => {
            format!(
                "{subject} was given up after {} examples, as it was sure of too few rows to pay for checking them",
                thousands(*examples)
            )
        }
        Obstacle::Failed(cause) => format!("{subject} was given up, as it failed: {cause}"),
    }
}

/// What a dry run expects of a test. `has_range`: cheaper plans are to be tried.
pub fn assumption(goal: Goal, test: &Rehearsal, has_range: bool) -> String {
    let outcome = match test.rate {
        0.0 => "all agree".into(),
        rate => format!("{:.0}% differ, as earlier checks did", 100.0 * rate),
    };
    let expected = match test.reason {
        Some(reason) => why_alone("every task", goal, reason),
        None => format!(
            "these figures include {} checks and batches of {}, and hold if {outcome}; the more differ, the nearer the \
             cost comes to asking alone",
            test.checks, test.plan.size
        ),
    };
    let range =
        ". The range goes from all going well with every cheaper plan to none of them passing";
    expected + if has_range { range } else { "" }
}

/// What a large job of labels might cost with a classifier: this `share` of asking `alone`.
pub fn hint(share: f64, alone: Savings) -> String {
    let cost = match alone.estimated_cost_usd {
        Some(usd) => dollars(share * usd),
        None => format!("{} tokens", thousands((share * alone.total_tokens as f64) as i64)),
    };
    format!(
        "with `guarantee` 0.95, `learn` lets a classifier answer the easy rows and `cheaper` tries a cheaper model. If \
         the labels are easy to tell apart, such a job may then cost as little as {cost}, or {:.0}% of asking alone",
        (100.0 * share).ceil()
    )
}

pub fn concern(concern: Concern) -> String {
    match concern {
        Concern::ChecksFail(count) => format!(
            "the last {count} audits failed, as asking alone brought no answer, so batched answers are going \
             unchecked; try a few tasks in mode `separate` to see why"
        ),
        Concern::Misplaced(record) => format!(
            "{:.0} of {:.0} batched answers seemed to belong to another task of their batch and were asked again, so \
             tasks with these instructions now go alone. A stronger model would batch better",
            record.changed, record.checked
        ),
        Concern::Condemned { record, limit } => {
            let now = match limit {
                1 => "tasks with these instructions now go alone".into(),
                _ => format!("batches with these instructions now hold at most {limit}"),
            };
            format!(
                "the audit found that batching changes answers: {:.0} of {:.0} differed from asking alone, so {now}. \
                 Unchecked answers of larger batches are not reused, and those that were given out may be wrong. A \
                 stronger model would batch better",
                record.changed, record.checked
            )
        }
    }
}

fn percent(share: f64) -> String {
    format!("{}%", (share * 1e6).round() / 1e4)
}
