//! Jobs that a selector runs against simulated models.

use super::*;

/// Which batched answers are changed.
#[derive(Debug, Clone, Copy)]
pub enum Spread {
    Evenly,
    WholeBatches,
    LatePlaces,
    LastRows,
    /// In proportion to the batch's size.
    BySize,
}

pub const SPREADS: [Spread; 5] =
    [Spread::Evenly, Spread::WholeBatches, Spread::LatePlaces, Spread::LastRows, Spread::BySize];

#[derive(Debug, Clone, Copy)]
pub struct Model {
    /// The share of answers that batches of ten change.
    pub harm: f64,
    pub spread: Spread,
    /// The share of answers that it gets wrong by chance, alone or not.
    pub noise: f64,
}

impl Model {
    pub fn even(harm: f64) -> Self {
        Self { harm, spread: Spread::Evenly, noise: 0.0 }
    }
}

/// A job's rows, and who may answer them.
#[derive(Clone)]
pub struct Setting {
    pub goal: Goal,
    pub model: Model,
    pub options: Options,
    /// The right label of each row, of so many; and the cheaper model's, if there is one.
    pub truth: Vec<usize>,
    pub labels: usize,
    pub cheaper: Vec<usize>,
    pub texts: Vec<String>,
}

/// Short rows under 500 tokens of instructions. A cheaper model has a fifth of the price.
pub fn trial(answerer: Answerer, size: u32) -> Trial {
    let price = if answerer.is_own() { 1.0 } else { 0.2 };
    Trial::new(Plan { answerer, size }, price * (0.12 + 1.1 / f64::from(size)))
}

impl Setting {
    pub fn new(rows: usize, goal: Goal, model: Model) -> Self {
        let own = |size| trial(Answerer::Own, size);
        let larger = if goal.is_guarantee { [20, 50, 100].map(own).into() } else { Vec::new() };
        let options = Options {
            plans: [10, 5, 2].map(own).into(),
            challengers: larger,
            ..Options::default()
        };
        Self {
            goal,
            model,
            options,
            truth: vec![0; rows],
            labels: 4,
            cheaper: Vec::new(),
            texts: Vec::new(),
        }
    }

    pub fn with_cheaper(mut self, labels: Vec<usize>) -> Self {
        self.options.challengers.extend([10, 100].map(|size| trial(Answerer::Cheaper(0), size)));
        self.options.learning.get_or_insert(Learning::new(false));
        Self { cheaper: labels, ..self }
    }

    pub fn with_learning(mut self) -> Self {
        self.options.learning = Some(Learning::new(true));
        self
    }
}

#[derive(Clone, Copy)]
pub struct Answer {
    pub label: usize,
    pub plan: Plan,
    /// Its plan has made it differ.
    is_harmed: bool,
}

pub struct Job {
    setting: Setting,
    rng: Rng,
    consistency: Consistency,
    pub answers: Vec<Option<Answer>>,
    checks: Vec<Option<Check>>,
    /// In lone requests.
    cost: f64,
    pub rounds: u32,
    pub obstacles: Vec<(Plan, Obstacle)>,
}

impl Job {
    pub fn run(setting: &Setting, seed: u64) -> Self {
        let (rows, options) = (setting.truth.len(), setting.options.clone());
        let mut selector =
            Selector::new(setting.goal, rows as u32, options, Reason::Unbatched, !seed);
        let mut job = Self {
            setting: setting.clone(),
            rng: Rng::with_seed(seed),
            consistency: Consistency::default(),
            answers: vec![None; rows],
            checks: vec![None; rows],
            cost: 0.0,
            rounds: 0,
            obstacles: Vec::new(),
        };
        loop {
            let row = |(index, answer): (u32, &Option<Answer>)| Row {
                index,
                weight: 1,
                plan: answer.map(|it| it.plan),
            };
            let open = (0..).zip(&job.answers).map(row).filter(|row| row.plan != Some(Plan::ALONE));
            let open: Vec<Row> = open.collect();
            let (plan, alone_from) =
                match selector.next(&open, 0, |index| job.checks[index as usize]) {
                    Step::Release { plan, alone_from } => (plan, alone_from),
                    Step::GiveUp(_) | Step::StopChecking => {
                        job.discard(&open.iter().map(|row| row.index).collect::<Vec<_>>());
                        (Plan::ALONE, 0)
                    }
                    step => {
                        job.take(step, &mut selector, &open);
                        continue;
                    }
                };
            let unsent = (0..rows as u32).filter(|index| job.answers[*index as usize].is_none());
            let (planned, alone): (Vec<u32>, Vec<u32>) =
                unsent.partition(|index| *index < alone_from);
            job.send(plan, &planned);
            job.send(Plan::ALONE, &alone);
            return Self { obstacles: selector.obstacles(), ..job };
        }
    }

    fn take(&mut self, step: Step, selector: &mut Selector, open: &[Row]) {
        match step {
            Step::Send(Plan::CLASSIFIER, _) => self.train(selector, open),
            Step::Send(plan, rows) => self.send(plan, &rows),
            Step::Check(rows) => {
                self.rounds += 1;
                rows.into_iter().for_each(|index| self.check(index as usize));
            }
            Step::Discard(_, rows) => self.discard(&rows),
            _ => unreachable!(),
        }
    }

    fn discard(&mut self, rows: &[u32]) {
        rows.iter().for_each(|index| self.answers[*index as usize] = None);
    }

    fn train(&mut self, selector: &mut Selector, open: &[Row]) {
        let text = |(index, answer): (u32, &Option<Answer>)| {
            let text = self.setting.texts[index as usize].clone();
            let labels = answer.map(|it| vec![it.label]);
            answer.is_none_or(|it| it.plan.answerer.is_own()).then_some(Text {
                index,
                text,
                labels,
            })
        };
        let texts: Vec<Text> = (0..).zip(&self.answers).filter_map(text).collect();
        for (index, labels) in
            selector.train(open, std::slice::from_ref(&(0..self.setting.labels)), &texts)
        {
            let is_harmed = labels[0] != self.setting.truth[index as usize];
            self.answers[index as usize] =
                Some(Answer { label: labels[0], plan: Plan::CLASSIFIER, is_harmed });
        }
    }

    fn other_than(&mut self, label: usize) -> usize {
        (label + self.rng.usize(1..self.setting.labels)) % self.setting.labels
    }

    fn lone_label(&mut self, index: usize) -> usize {
        let right = self.setting.truth[index];
        if self.rng.f64() < self.setting.model.noise { self.other_than(right) } else { right }
    }

    fn send(&mut self, plan: Plan, rows: &[u32]) {
        let (Model { harm, spread, .. }, all) = (self.setting.model, self.answers.len() as f64);
        for batch in rows.chunks(plan.size as usize) {
            let plan = Plan { size: batch.len() as u32, ..plan };
            let (size, is_struck) = (batch.len() as f64, self.rng.f64() < harm);
            self.cost +=
                if plan.is_alone() { 1.0 } else { size * trial(plan.answerer, plan.size).ratio };
            for (place, index) in batch.iter().map(|index| *index as usize).enumerate() {
                let is_changed = match spread {
                    _ if batch.len() == 1 => false,
                    Spread::Evenly => self.rng.f64() < harm,
                    Spread::WholeBatches => is_struck,
                    Spread::LatePlaces => (place as f64 + self.rng.f64()) / size > 1.0 - harm,
                    Spread::LastRows => index as f64 >= (1.0 - harm) * all,
                    Spread::BySize => self.rng.f64() < harm * size / 10.0,
                };
                let right = self.setting.truth[index];
                let (label, is_harmed) = match plan.answerer {
                    _ if is_changed => (self.other_than(right), true),
                    Answerer::Own => (self.lone_label(index), false),
                    _ => (self.setting.cheaper[index], self.setting.cheaper[index] != right),
                };
                self.answers[index] = Some(Answer { label, plan, is_harmed });
            }
        }
    }

    fn check(&mut self, index: usize) {
        let (Answer { label, plan, .. }, first) =
            (self.answers[index].unwrap(), self.lone_label(index));
        let asks_twice =
            first != label && !self.setting.goal.is_guarantee && self.consistency.asks_twice();
        let second = if asks_twice { self.lone_label(index) } else { first };
        self.cost += if asks_twice { 2.0 } else { 1.0 };
        if second != first {
            self.consistency.note_contradiction();
        }
        let finding = match second {
            _ if first == label => Finding::Agreed,
            second if second == first => Finding::Overturned,
            second if second == label => Finding::Upheld,
            _ => Finding::Inconsistent,
        };
        self.checks[index] = Some(Check { finding, plan });
        self.answers[index] = Some(Answer { label: first, plan: Plan::ALONE, is_harmed: false });
    }

    pub fn bill(&self) -> f64 {
        self.cost / self.answers.len() as f64
    }

    pub fn count(&self, is: impl Fn(&Answer) -> bool) -> u32 {
        self.answers.iter().flatten().filter(|it| is(it)).count() as u32
    }

    pub fn unchecked(&self) -> u32 {
        self.count(|it| !it.plan.is_alone())
    }

    pub fn harmed(&self) -> u32 {
        self.count(|it| it.is_harmed)
    }

    /// The share of the rows of this `label` that have it.
    pub fn found(&self, label: usize) -> f64 {
        let rows =
            || self.setting.truth.iter().zip(&self.answers).filter(|(right, _)| **right == label);
        rows().filter(|(_, it)| it.is_some_and(|it| it.label == label)).count() as f64
            / rows().count() as f64
    }
}
