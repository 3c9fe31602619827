//! Whole jobs against simulated models.

use super::*;

const TARGET: f64 = 0.95;

/// Which answers of a batch of these tasks differ from asking alone.
type Harm = fn(batch: &[TaskId], job: usize, rng: &mut Rng) -> Vec<bool>;

struct Outcome {
    guarantee: Guarantee,
    wrong: usize,
    requests: usize,
}

fn run(count: usize, harm: Harm, seed: u64) -> Outcome {
    let plans = sizes(10).map(|size| Plan { size, ratio: 1.0 / f64::from(size) }).collect();
    let mut guarantee = Guarantee::new(TARGET, count as u32, count as u32, plans, seed);
    let new = |id| Unanswered { id, asked_as: id, is_batched: false };
    let mut tasks: Vec<Unanswered> = (0..count as TaskId).map(new).collect();
    let (mut rng, mut differs, mut requests) = (Rng::with_seed(!seed), vec![false; count], 0);
    let place = |tasks: &[Unanswered], id| tasks.binary_search_by_key(&id, |it| it.id).unwrap();
    loop {
        let step = guarantee.next(&tasks);
        let sent = match &step {
            Step::Batch(ids) => ids.clone(),
            Step::Release => tasks.iter().filter(|it| !it.is_batched).map(|it| it.id).collect(),
            _ => Vec::new(),
        };
        for batch in sent.chunks(guarantee.size as usize) {
            requests += 1;
            for (id, is_harmed) in batch.iter().zip(harm(batch, count, &mut rng)) {
                differs[*id as usize] = is_harmed && batch.len() > 1;
                let at = place(&tasks, *id);
                tasks[at].is_batched = true;
            }
        }
        match step {
            Step::Batch(_) => {}
            Step::Discard => tasks.iter_mut().for_each(|task| task.is_batched = false),
            Step::Check(ids) => {
                requests += ids.len();
                for id in ids {
                    guarantee.observe(id, true, Some(!std::mem::take(&mut differs[id as usize])));
                    tasks.remove(place(&tasks, id));
                }
            }
            Step::Release => {
                let wrong = differs.iter().filter(|differs| **differs).count();
                return Outcome { guarantee, wrong, requests };
            }
        }
    }
}

fn evenly(batch: &[TaskId], rate: f64, rng: &mut Rng) -> Vec<bool> {
    batch.iter().map(|_| rng.f64() < rate).collect()
}

/// Each is just too much, which is when a test is most easily fooled.
const HARMS: [(&str, Harm); 5] = [
    ("evenly", |batch, _, rng| evenly(batch, 0.062, rng)),
    ("in the last rows", |batch, job, _| {
        batch.iter().map(|id| *id as f64 >= 0.941 * job as f64).collect()
    }),
    ("above five", |batch, _, rng| evenly(batch, if batch.len() > 5 { 0.062 } else { 0.0 }, rng)),
    ("in whole batches", |batch, _, rng| vec![rng.f64() < 0.062; batch.len()]),
    ("in a batch's last place", |batch, _, rng| {
        let is_harmed = rng.f64() < 0.062 * batch.len() as f64;
        (1..=batch.len()).map(|place| is_harmed && place == batch.len()).collect()
    }),
];

#[test]
fn it_is_broken_in_at_most_one_job_of_twenty_wherever_the_harm_lies() {
    for (name, harm) in HARMS {
        let is_broken = |seed: &u64| {
            let count = [400, 1_000, 2_000][*seed as usize % 3];
            run(count, harm, *seed).wrong as f64 > (1.0 - TARGET) * count as f64
        };
        let broken = (0..1_000).filter(is_broken).count();
        println!("harm {name}: broken in {broken} of 1,000");
        assert!(broken <= 50, "harm {name}: broken in {broken} of 1,000");
    }
}

#[test]
fn a_sound_model_is_certified_with_few_checks() {
    let Outcome { guarantee, requests, .. } =
        run(3_000, |batch, _, rng| evenly(batch, 0.0, rng), 1);
    assert_eq!((guarantee.stage, guarantee.size), (Stage::Certified, 10));
    assert!(requests <= 415, "{requests}");
}

#[test]
fn a_model_that_seldom_differs_is_nearly_always_certified() {
    let size = |seed| run(2_000, |batch, _, rng| evenly(batch, 0.01, rng), seed).guarantee.size;
    let certified = (0..100).filter(|seed| size(*seed) == 10).count();
    assert!(certified >= 95, "{certified}");
}

#[test]
fn the_largest_size_that_passes_is_taken_and_otherwise_tasks_go_alone() {
    fn above<const SIZE: usize>(batch: &[TaskId], _: usize, rng: &mut Rng) -> Vec<bool> {
        evenly(batch, if batch.len() > SIZE { 0.4 } else { 0.0 }, rng)
    }
    let outcomes = [above::<5>, above::<4>, above::<2>, above::<1>].map(|harm| run(2_000, harm, 1));
    assert_eq!(
        outcomes.each_ref().map(|it| (it.guarantee.size, it.wrong)),
        [(5, 0), (3, 0), (2, 0), (1, 0)]
    );
    assert_eq!(outcomes[3].guarantee.stage, Stage::Alone(Reason::Disagreement));
    assert!(outcomes[3].requests < 2_100, "{}", outcomes[3].requests);
}

#[test]
fn a_small_job_goes_alone_untested() {
    for count in [1, 2, 60] {
        let Outcome { guarantee, requests, .. } = run(count, HARMS[0].1, 1);
        assert!(matches!(guarantee.stage, Stage::Alone(Reason::TooSmall(_))) && requests == count);
    }
}
