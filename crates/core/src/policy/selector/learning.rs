//! Chooses the rows that a classifier learns from, and those that it answers.
//!
//! The job's own model answers a random sample, and then in each round the rows of which the classifier is least sure.
//! Those answers are kept, so learning wastes nothing. It ends when the checks that the classifier's mistakes would need
//! cost less than asking the model.
//!
//! A job with a cheaper model and no `learn` goes through the same rounds, but only to find the rows that may have a
//! rare label. A promise about all the answers would let such a label vanish.

use std::collections::HashSet;
use std::ops::Range;

use llm_batcher_classifier::{Classifier, Corpus, Guess};

use super::mix::least;
use super::*;

/// One row in so many is in the first sample, within these bounds. As many again are held out, or up to a tenth
/// of a small job, since fewer cannot show that mistakes are rare.
const ROWS_FOR_A_SAMPLE: usize = 50;
const SAMPLE: (usize, usize) = (60, 500);
const ENOUGH_HELD_OUT: usize = 200;
/// A round adds a fifth to the examples.
const ROUND: usize = 5;
/// A label is rare below this share, and below a third of an even one.
const RARE: f64 = 0.1;
/// The random sample grows to a fifth of the job, until it holds so many rare rows that each kind should be among them.
const RARE_EXAMPLES: f64 = 30.0;
/// The hunt for a rare label ends with a round that adds less than this share to its rows.
const DRY_ROUND: f64 = 0.02;
/// Rounds may cost this share more than the job would without them, before each must pay for itself.
const FREE_SURCHARGE: f64 = 0.08;
/// So many held-out rows on which a batch and the classifier differ are asked alone at a time.
const DISPUTES: usize = 6;
/// The log-likelihood ratio of one standard deviation.
const CAREFUL: f64 = 0.5;
/// A classifier's mistakes take about so many more checks than a sound plan does, so it must spare that much.
const LEAST_SAVING: f64 = 40.0;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Learning {
    /// Otherwise it only looks for rare labels.
    may_answer: bool,
    stage: Stage,
    /// Rows that the model has answered, but that are no examples. They stay a random sample of the unanswered rows,
    /// as each leaves when it is as doubtful as those that go to the model.
    held_out: Vec<u32>,
    /// The rows that were sent: all, those drawn at random, and those of the last round.
    taught: usize,
    sampled: usize,
    last_round: usize,
    /// How often the model had given each label before the last round.
    counts: Vec<u32>,
    /// In lone requests: what the rounds have cost more than sending their rows later, and what the rest seemed to cost.
    surcharge: f64,
    estimate: Option<f64>,
    /// The held-out rows that are being asked alone; and of all such rows, those that the classifier had wrong.
    disputed: Vec<u32>,
    disputes: Record,
    /// Of the classifier's answers. It starts with what the held-out rows have shown.
    record: Record,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
enum Stage {
    #[default]
    New,
    /// These rows are to go to the model.
    Teach(Vec<u32>),
    /// The disputed rows are to be asked alone.
    Dispute,
    Train,
    Done,
}

/// A row that the job's own model has answered, or that has no answer.
#[derive(Debug, Clone)]
pub struct Text {
    pub index: u32,
    pub text: String,
    /// The model's, one for each field.
    pub labels: Option<Vec<usize>>,
}

/// What the classifier makes of a row that was no example.
#[derive(Debug, Clone)]
struct Prediction {
    index: u32,
    guesses: Vec<Guess>,
    /// The model's labels, if the row is held out.
    given: Option<Vec<usize>>,
}

impl Prediction {
    /// The chance that it is wrong, as the classifier sees that.
    fn doubt(&self) -> f64 {
        1.0 - self.guesses.iter().map(|guess| f64::from(guess.chance)).product::<f64>()
    }

    fn is_wrong(&self) -> bool {
        self.given.iter().flatten().zip(&self.guesses).any(|(given, guess)| *given != guess.label)
    }
}

impl Learning {
    pub fn new(may_answer: bool) -> Self {
        Self { may_answer, ..Self::default() }
    }

    /// The classifier as a plan, once it has answered.
    pub(super) fn trial(&self) -> Option<Trial> {
        let trial = Trial { record: self.record, ..Trial::new(Plan::CLASSIFIER, 0.0) };
        (self.record.checked > 0.0).then_some(trial)
    }

    pub(super) fn record_mut(&mut self) -> &mut Record {
        &mut self.record
    }

    pub(super) fn is_unused(&self) -> bool {
        self.may_answer && self.trial().is_none()
    }

    /// Batches err too, and would make a good classifier seem bad. So where it contradicts one on a `held_out` row, that
    /// is asked alone, for as long as the classifier wins half of these. Returns whether there are more to ask.
    fn dispute(&mut self, held_out: &[Prediction], rows: &[Row]) -> bool {
        let mut wrong: Vec<&Prediction> = held_out.iter().filter(|it| it.is_wrong()).collect();
        let won = held_out.iter().filter(|it| !it.is_wrong() && self.disputed.contains(&it.index));
        self.disputes.checked += self.disputed.len() as f64;
        self.disputes.changed += (self.disputed.len() - won.count()) as f64;
        self.disputed.clear();
        if self.may_answer && 2.0 * self.disputes.changed <= self.disputes.checked {
            let batched: HashSet<u32> = batched(rows).collect();
            wrong.retain(|it| batched.contains(&it.index));
            wrong.sort_by(|a, b| a.doubt().total_cmp(&b.doubt()));
            self.disputed.extend(wrong.iter().take(DISPUTES).map(|it| it.index));
        }
        !self.disputed.is_empty()
    }

    fn teach(&mut self, mut rows: Vec<u32>) {
        rows.sort_unstable();
        self.taught += rows.len();
        self.last_round = rows.len();
        self.stage = Stage::Teach(rows);
    }
}

/// The `rows` whose withheld answers came from a batch.
fn batched(rows: &[Row]) -> impl Iterator<Item = u32> {
    rows.iter().filter(|row| row.plan.is_some_and(|it| it.size > 1)).map(|row| row.index)
}

/// How many times as much a mistake weighs in each label. That is 1 unless the label is rare.
struct Rarity {
    weights: Vec<f64>,
    /// The share of the rows that have a rare label. It is 0 if a field has shown a single label.
    share: Option<f64>,
}

impl Rarity {
    /// By the model's `counts` of each label, and the classifier's guesses at the `open` rows.
    fn of(fields: &[Range<usize>], counts: &[u32], open: &[Prediction]) -> Self {
        let mut counts = counts.to_vec();
        for guess in open.iter().flat_map(|it| &it.guesses) {
            counts[guess.label] += 1;
        }
        let mut rarity = Self { weights: vec![1.0; counts.len()], share: None };
        for field in fields {
            let all = f64::from(counts[field.clone()].iter().sum::<u32>());
            let seen: Vec<usize> = field.clone().filter(|label| counts[*label] > 0).collect();
            let common = RARE.min(1.0 / (3 * seen.len()) as f64);
            if seen.len() < field.len().min(2) {
                rarity.share.get_or_insert(0.0);
            }
            for label in seen {
                let share = f64::from(counts[label]) / all;
                if share < common {
                    rarity.weights[label] = 3.0 * common / share;
                    *rarity.share.get_or_insert(0.0) += share;
                }
            }
        }
        rarity
    }

    fn is_rare(&self, label: usize) -> bool {
        self.weights[label] > 1.0
    }

    /// How much the model's answer is wanted. That is most where the classifier itself expects a rare label.
    fn urgency(&self, prediction: &Prediction) -> f64 {
        let of_field = |guess: &Guess| match self.is_rare(guess.label) {
            true => f64::INFINITY,
            false => self.weights[guess.second] * f64::from(guess.second_chance),
        };
        prediction.doubt() + prediction.guesses.iter().map(of_field).sum::<f64>()
    }
}

impl Selector {
    pub(super) fn wants_to_learn(&self, rows: &[Row]) -> bool {
        let (present, unsent) = (self.present(), unsent(rows).count());
        self.learning.as_ref().is_some_and(|learning| match learning.stage {
            Stage::New if present.plan.answerer.is_own() => {
                let spared = unsent.saturating_sub(3 * SAMPLE.0) as f64;
                learning.may_answer && spared * present.ratio > LEAST_SAVING
            }
            Stage::Done => false,
            _ => unsent > 0,
        })
    }

    /// The next step of learning, unless that is over.
    pub(super) fn learn(&mut self, rows: &[Row]) -> Option<Step> {
        if !self.wants_to_learn(rows) {
            return None;
        }
        // What a cheaper model answered in its screen may have a rare label too.
        let is_cheaper =
            |row: &&Row| row.plan.is_some_and(|it| matches!(it.answerer, Answerer::Cheaper(_)));
        let screened: Vec<u32> = rows.iter().filter(is_cheaper).map(|row| row.index).collect();
        if !screened.is_empty() {
            return Some(Step::Discard(self.present(), screened));
        }
        let (trial, mut rng) = (self.teacher(), self.rng());
        let teacher = trial.plan;
        let mut unsent: Vec<u32> = unsent(rows).map(|row| row.index).collect();
        let learning = self.learning.as_mut()?;
        self.alone_from = u32::MAX;
        if learning.stage == Stage::New {
            let half = (rows.len() / ROWS_FOR_A_SAMPLE).clamp(SAMPLE.0, SAMPLE.1);
            let held_out = if learning.may_answer {
                half.max((rows.len() / 10).min(ENOUGH_HELD_OUT))
            } else {
                0
            };
            // The rows of the probes were drawn at random too.
            let probed =
                rows.iter().filter(|row| row.plan.is_some_and(|it| it.answerer.is_own())).count();
            let mut sample = unsent.clone();
            rng.shuffle(&mut sample);
            sample.truncate(
                (half.saturating_sub(probed) + held_out).next_multiple_of(teacher.size as usize),
            );
            learning.held_out = sample.iter().copied().take(held_out).collect();
            learning.sampled = probed + sample.len();
            learning.teach(sample);
        }
        let carrier = unsent[0];
        let disputed: Vec<u32> =
            batched(rows).filter(|it| learning.disputed.contains(it)).collect();
        let plan = match &learning.stage {
            Stage::Dispute if !disputed.is_empty() => return Some(Step::Discard(trial, disputed)),
            Stage::Dispute => {
                unsent.retain(|index| learning.disputed.contains(index));
                Some(Plan::ALONE)
            }
            Stage::Teach(wanted) => {
                unsent.retain(|index| wanted.binary_search(index).is_ok());
                Some(teacher)
            }
            _ => None,
        };
        if let Some(plan) = plan.filter(|_| !unsent.is_empty()) {
            return Some(Step::Send(plan, unsent));
        }
        learning.stage = Stage::Train;
        Some(Step::Send(Plan::CLASSIFIER, vec![carrier]))
    }

    /// The job's own model, in batches unless those plainly change more answers than may differ.
    fn teacher(&self) -> Trial {
        let own = self.plans.iter().copied().find(|it| it.plan.answerer.is_own());
        let is_fit = |it: &Trial| {
            it.ratio < self.alone().ratio && it.record.lowest(HOPEFUL) <= 1.0 - self.goal.share
        };
        let teacher = own.filter(is_fit).unwrap_or(self.alone());
        // Rounds go at the full price, or each could take a day.
        Trial { ratio: teacher.ratio / (1.0 - self.discount), ..teacher }
    }

    /// Trains the classifier on `texts`, which takes a while, and plans the next round. If there is none, returns the
    /// rows that the classifier answers, with their labels.
    pub fn train(
        &mut self,
        rows: &[Row],
        fields: &[Range<usize>],
        texts: &[Text],
    ) -> Vec<(u32, Vec<usize>)> {
        let held_out: HashSet<u32> =
            self.learning.iter().flat_map(|it| it.held_out.clone()).collect();
        let mut counts = vec![0; fields.last().map_or(0, |field| field.end)];
        let (mut examples, mut others) = (Vec::new(), Vec::new());
        for (at, text) in texts.iter().enumerate() {
            text.labels.iter().flatten().for_each(|label| counts[*label] += 1);
            match &text.labels {
                Some(labels) if !held_out.contains(&text.index) => {
                    examples.push((at, labels.clone()))
                }
                _ => others.push(at),
            }
        }
        let corpus = Corpus::new(texts.iter().map(|it| it.text.as_str()));
        let classifier = Classifier::train(&corpus, fields, &examples);
        let predict = |at: usize| Prediction {
            index: texts[at].index,
            guesses: classifier.guess(at),
            given: texts[at].labels.clone(),
        };
        let predictions = others.into_iter().map(predict).collect();
        drop(classifier);
        let answer =
            |it: Prediction| (it.index, it.guesses.iter().map(|guess| guess.label).collect());
        self.assess(rows, fields, counts, predictions).into_iter().map(answer).collect()
    }

    /// Takes in a round's `predictions`, and the model's `counts` of each label. Returns those that are to be answers.
    fn assess(
        &mut self,
        rows: &[Row],
        fields: &[Range<usize>],
        counts: Vec<u32>,
        mut predictions: Vec<Prediction>,
    ) -> Vec<Prediction> {
        let (teacher, present) = (self.teacher(), self.present());
        let mix = self.mix(rows, self.goal.allowance(self.answers), |it| it.record.rate());
        self.rng().shuffle(&mut predictions);
        let Some(learning) = self.learning.as_mut() else { return Vec::new() };
        let (mut held_out, mut open): (Vec<_>, Vec<_>) =
            predictions.into_iter().partition(|it| it.given.is_some());
        let rarity = Rarity::of(fields, &counts, &open);
        let round =
            (learning.taught / ROUND).max(SAMPLE.0).next_multiple_of(teacher.plan.size as usize);
        let indexes = |some: &[Prediction]| some.iter().map(|it| it.index).collect::<Vec<u32>>();
        // There are too few examples of a rare label to hold any out.
        held_out.retain(|it| !it.given.iter().flatten().any(|label| rarity.is_rare(*label)));
        learning.held_out = indexes(&held_out);

        if learning.dispute(&held_out, rows) {
            learning.stage = Stage::Dispute;
            return Vec::new();
        }
        let is_blind =
            rarity.share.is_some_and(|share| share * (learning.sampled as f64) < RARE_EXAMPLES);
        if is_blind && learning.sampled < open.len() / 4 {
            open.truncate(round.max(learning.sampled / 2));
            learning.sampled += open.len();
            learning.teach(indexes(&open));
            return Vec::new();
        }

        open.sort_by(|a, b| rarity.urgency(b).total_cmp(&rarity.urgency(a)));
        let before = std::mem::replace(&mut learning.counts, counts.clone());
        let has_grown = |label: usize| {
            let found = counts[label].saturating_sub(before.get(label).copied().unwrap_or(0));
            before.is_empty()
                || found > 1 && f64::from(found) > DRY_ROUND * f64::from(counts[label])
        };
        let is_hunting = (0..counts.len()).any(|label| rarity.is_rare(label) && has_grown(label));
        let suspects = open.partition_point(|it| rarity.urgency(it).is_infinite());

        let errors = Errors::new(&open, &held_out, &rarity);
        let cost = |asked: usize| {
            // Too hopeful a rate costs far more in checks than too careful a one does in rows.
            let mix = mix
                .with_answers((open.len() - asked) as f64, errors.after(asked).bound(1.0, CAREFUL));
            mix.cheapest(present.ratio, present.record.rate(), present.plan.size).1
        };
        let options =
            (0..=50).rev().map(|step| open.len() * step / 50).map(|asked| (asked, cost(asked)));
        let (asked, estimate) =
            least(options.take(if learning.may_answer { usize::MAX } else { 1 }));

        let unaided = cost(open.len());
        let surcharge = (teacher.ratio - unaided / open.len().max(1) as f64).max(0.0);
        let last_surcharge = surcharge * learning.last_round as f64;
        learning.surcharge += last_surcharge;
        let has_paid = learning.estimate.replace(estimate).is_some_and(|before| {
            asked < open.len() && estimate + teacher.ratio * (learning.last_round as f64) < before
        });
        let is_hopeless = asked == open.len() && 2 * learning.taught > open.len();
        let is_affordable =
            last_surcharge == 0.0 || learning.surcharge < FREE_SURCHARGE * unaided || has_paid;
        let is_learning = learning.may_answer && asked > 0 && is_affordable && !is_hopeless;

        let wanted = match () {
            () if is_hunting => round.max(suspects),
            () if is_learning => {
                round.min(asked.next_multiple_of(teacher.plan.size as usize)).max(suspects)
            }
            () => suspects,
        };
        if let Some(last) = open[..wanted.min(open.len())].last() {
            held_out.retain(|it| rarity.urgency(it) < rarity.urgency(last));
            learning.held_out = indexes(&held_out);
            learning.teach(indexes(&open[..wanted.min(open.len())]));
            return Vec::new();
        }
        learning.stage = Stage::Done;
        if asked < open.len() {
            learning.record = errors.after(asked).capped(EARLIER_CHECKS);
        } else if learning.may_answer {
            self.obstacles.push((Plan::CLASSIFIER, Obstacle::Unsure(learning.taught as u32)));
        }
        open.split_off(asked)
    }
}

/// How often the classifier errs, by how many of the most urgent rows it is spared.
struct Errors {
    /// For each unanswered row, the most urgent first: its urgency, and the sum of the doubts from it on.
    open: Vec<(f64, f64)>,
    /// For each held-out row: its urgency, and whether the classifier was wrong.
    held_out: Vec<(f64, bool)>,
    /// The mistakes for each that the classifier expects.
    calibration: f64,
}

impl Errors {
    fn new(open: &[Prediction], held_out: &[Prediction], rarity: &Rarity) -> Self {
        let mut doubts: f64 = open.iter().map(Prediction::doubt).sum();
        let from_here = |it: &Prediction| {
            doubts -= it.doubt();
            (rarity.urgency(it), doubts + it.doubt())
        };
        let wrong = held_out.iter().filter(|it| it.is_wrong()).count() as f64;
        Self {
            open: open.iter().map(from_here).collect(),
            held_out: held_out.iter().map(|it| (rarity.urgency(it), it.is_wrong())).collect(),
            calibration: (1.0 + wrong)
                / (1.0 + held_out.iter().map(Prediction::doubt).sum::<f64>()),
        }
    }

    /// The record to expect once the model has been `asked` so many rows. Few held-out rows are wrong, so their count is
    /// blended with the classifier's own doubts.
    fn after(&self, asked: usize) -> Record {
        let Some(&(urgency, doubts)) = self.open.get(asked) else { return Record::default() };
        let alike = || self.held_out.iter().filter(|it| it.0 <= urgency);
        let (checked, wrong) = (alike().count() as f64, alike().filter(|it| it.1).count() as f64);
        let expected = self.calibration * doubts / (self.open.len() - asked) as f64;
        let rate = (0.5 + wrong + 0.5 * checked * expected) / (1.0 + 1.5 * checked);
        Record { checked: 1.0, changed: rate }.scaled(1.0 + 1.5 * checked)
    }
}
