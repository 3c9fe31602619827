//! The selector against simulated models. With `--nocapture` they print the figures of `docs/benchmarks.md`.

use super::*;

const FLOOR: Goal = Goal { share: 0.9, is_guarantee: false };
const GUARANTEE: Goal = Goal { share: 0.95, is_guarantee: true };

/// Which batched answers are changed.
#[derive(Debug, Clone, Copy)]
enum Spread {
    Evenly,
    WholeBatches,
    LatePlaces,
    LastRows,
    /// In proportion to the batch's size.
    BySize,
}

const SPREADS: [Spread; 5] =
    [Spread::Evenly, Spread::WholeBatches, Spread::LatePlaces, Spread::LastRows, Spread::BySize];

#[derive(Debug, Clone, Copy)]
struct Model {
    /// The share of answers that batches of ten change.
    harm: f64,
    spread: Spread,
    /// The share of answers that it gets wrong by chance, alone or not.
    noise: f64,
}

impl Model {
    fn even(harm: f64) -> Self {
        Self { harm, spread: Spread::Evenly, noise: 0.0 }
    }
}

/// Of a row that is not answered yet.
#[derive(Clone, Copy)]
struct Batched {
    answer: u8,
    is_harmed: bool,
}

struct Job {
    model: Model,
    goal: Goal,
    rng: Rng,
    consistency: Consistency,
    open: Vec<bool>,
    batched: Vec<Option<Batched>>,
    findings: Vec<Option<Finding>>,
    /// In lone requests.
    cost: f64,
    rounds: u32,
    /// Answers that stood unchecked, and those of them that batching had changed.
    unchecked: u32,
    harmed: u32,
}

/// Short rows under 500 tokens of instructions.
fn ratio(size: usize) -> f64 {
    0.14 + 0.9 / size as f64
}

impl Job {
    fn run(rows: usize, goal: Goal, model: Model, earlier: Record, seed: u64) -> Self {
        let mut job = Self {
            model,
            goal,
            rng: Rng::with_seed(seed),
            consistency: Consistency::default(),
            open: vec![true; rows],
            batched: vec![None; rows],
            findings: vec![None; rows],
            cost: 0.0,
            rounds: 0,
            unchecked: 0,
            harmed: 0,
        };
        let plan = |(size, record)| Plan { size, ratio: ratio(size as usize), record };
        let plans = [(10, earlier), (5, Record::default()), (2, Record::default())].map(plan);
        let mut selector = Selector::new(goal, rows as u32, plans.into(), Reason::Unbatched, !seed);
        loop {
            let row = |index: usize| Row {
                index: index as u32,
                weight: 1,
                is_batched: job.batched[index].is_some(),
            };
            let open: Vec<Row> = (0..rows).filter(|index| job.open[*index]).map(row).collect();
            match selector.next(&open, 0, |index| job.findings[index as usize]) {
                Step::Batch(some) => job.batch(&some, selector.size()),
                Step::Check(some) => {
                    job.rounds += 1;
                    some.into_iter().for_each(|index| job.check(index as usize));
                }
                Step::Discard(_) => job.batched.fill(None),
                Step::Release { alone_from } => {
                    return job.finish(&open, alone_from, selector.size());
                }
                Step::GiveUp(_) | Step::StopChecking => return job.finish(&open, 0, 1),
            }
        }
    }

    /// The right one of four answers is 0.
    fn lone_answer(&mut self) -> u8 {
        if self.rng.f64() < self.model.noise { self.rng.u8(1..4) } else { 0 }
    }

    fn batch(&mut self, rows: &[u32], size: u32) {
        let (harm, all) = (self.model.harm, self.open.len() as f64);
        for batch in rows.chunks(size as usize) {
            let (size, is_struck) = (batch.len() as f64, self.rng.f64() < harm);
            self.cost += size * ratio(batch.len());
            for (place, &index) in batch.iter().enumerate() {
                let is_harmed = match self.model.spread {
                    Spread::Evenly => self.rng.f64() < harm,
                    Spread::WholeBatches => is_struck,
                    Spread::LatePlaces => (place as f64 + self.rng.f64()) / size > 1.0 - harm,
                    Spread::LastRows => f64::from(index) >= (1.0 - harm) * all,
                    Spread::BySize => self.rng.f64() < harm * size / 10.0,
                };
                let answer = if is_harmed { self.rng.u8(1..4) } else { self.lone_answer() };
                self.batched[index as usize] = Some(Batched { answer, is_harmed });
            }
        }
    }

    fn check(&mut self, index: usize) {
        let (batched, first) = (self.batched[index].take().unwrap().answer, self.lone_answer());
        let asks_twice =
            first != batched && !self.goal.is_guarantee && self.consistency.asks_twice();
        let second = if asks_twice { self.lone_answer() } else { first };
        self.cost += if asks_twice { 2.0 } else { 1.0 };
        if second != first {
            self.consistency.note_contradiction();
        }
        self.open[index] = false;
        self.findings[index] = Some(match second {
            _ if first == batched => Finding::Agreed,
            second if second == first => Finding::Overturned,
            second if second == batched => Finding::Upheld,
            _ => Finding::Inconsistent,
        });
    }

    fn finish(mut self, open: &[Row], alone_from: u32, size: u32) -> Self {
        let unsent = open.iter().filter(|row| !row.is_batched).map(|row| row.index);
        let (batched, alone): (Vec<u32>, Vec<u32>) = unsent.partition(|index| *index < alone_from);
        self.batch(&batched, size);
        self.cost += alone.len() as f64;
        for batched in self.batched.iter().flatten() {
            self.unchecked += 1;
            self.harmed += u32::from(batched.is_harmed);
        }
        self
    }

    fn bill(&self) -> f64 {
        self.cost / self.open.len() as f64
    }
}

fn jobs(count: u64, rows: usize, goal: Goal, model: Model) -> impl Iterator<Item = Job> {
    (0..count).map(move |seed| Job::run(rows, goal, model, Record::default(), seed))
}

/// SELECTOR_JOBS runs more of them.
fn count_for(rows: usize) -> u64 {
    let wanted = std::env::var("SELECTOR_JOBS").map(|count| count.parse().unwrap());
    wanted.unwrap_or((10_000 / rows as u64).clamp(1, 60))
}

#[test]
fn each_goal_is_missed_in_at_most_one_job_of_twenty() {
    for goal in [FLOOR, GUARANTEE] {
        for rows in [50, 300, 2_000, 20_000] {
            let (count, mut all, mut worst) = (count_for(rows), (0, 0), 0);
            for spread in SPREADS {
                for noise in [0.0, 0.04] {
                    for harm in [0.06, 0.11, 0.14, 0.2] {
                        let is_missed = |job: &Job| job.harmed > goal.allowance(rows as u32);
                        let model = Model { harm, spread, noise };
                        let missed = jobs(count, rows, goal, model).filter(is_missed).count();
                        // Three standard deviations above the risk, since there are many cases.
                        let expected = RISK * count as f64;
                        assert!(
                            missed as f64 <= 1.0 + expected + 3.0 * expected.sqrt(),
                            "{model:?}: {missed}"
                        );
                        all = (all.0 + missed as u64, all.1 + count);
                        worst = worst.max(missed);
                    }
                }
            }
            println!("{goal:?}, {rows} rows: {all:?} missed, at worst {worst} of {count}");
            assert!(all.0 * 20 <= all.1, "{goal:?}, {rows} rows: {all:?}");
        }
    }
}

#[test]
fn nearly_right_models_cost_well_under_asking_alone() {
    for (goal, most_mean, most) in [(FLOOR, 0.47, 0.95), (GUARANTEE, 0.7, 1.03)] {
        let harms = [0.02, 0.03, 0.03, 0.04, 0.05, 0.07, 0.09, 0.11, 0.12, 0.14];
        let of_harm = |harm| jobs(count_for(2_000), 2_000, goal, Model::even(harm));
        let bills: Vec<f64> = harms.into_iter().flat_map(of_harm).map(|job| job.bill()).collect();
        let mean = bills.iter().sum::<f64>() / bills.len() as f64;
        // Chance can make a plan look harmful enough to be condemned.
        let dear = bills.iter().filter(|bill| **bill > most).count();
        println!("{goal:?}: mean {mean:.3}, and {dear} of {} above {most}", bills.len());
        assert!(mean <= most_mean && 200 * dear <= bills.len(), "{goal:?}: {mean}, {dear}");
    }
}

#[test]
fn the_cost_rises_with_the_harm_and_passes_asking_alone_only_by_the_probes() {
    for goal in [FLOOR, GUARANTEE] {
        let mut before = 0.0;
        for harm in [0.0, 0.02, 0.05, 0.08, 0.11, 0.14, 0.17, 0.2, 0.25, 0.3, 0.5, 1.0] {
            let jobs: Vec<Job> = jobs(count_for(2_000), 2_000, goal, Model::even(harm)).collect();
            let mean = jobs.iter().map(Job::bill).sum::<f64>() / jobs.len() as f64;
            let rounds = jobs.iter().map(|job| job.rounds).max().unwrap();
            println!("{goal:?}, harm {harm}: {mean:.3} in up to {rounds} rounds");
            assert!((before - 0.07..1.1).contains(&mean), "{goal:?}, harm {harm}: {mean}");
            assert!(harm < 0.5 || jobs.iter().all(|job| job.harmed == 0), "{goal:?}, harm {harm}");
            before = mean;
        }
    }
}

#[test]
fn a_model_that_disagrees_with_itself_is_still_batched_by_default() {
    let model = Model { noise: 0.1, ..Model::even(0.0) };
    let unchecked: u32 = jobs(20, 2_000, FLOOR, model).map(|job| job.unchecked).sum();
    assert!(unchecked / 20 > 1_500, "{unchecked}");
}

#[test]
fn earlier_evidence_spares_checks_but_is_no_proof() {
    let clean = Record { checked: 400.0, changed: 0.0 };
    let checks = |earlier| 1_000 - Job::run(1_000, FLOOR, Model::even(0.0), earlier, 0).unchecked;
    assert!(checks(clean) + 10 <= checks(Record::default()));
    assert!((0..20).all(|seed| Job::run(1_000, FLOOR, Model::even(0.4), clean, seed).harmed == 0));
}
