//! The selector against simulated models. With `--nocapture` they print the figures of `docs/benchmarks.md`.

use super::simulation::{Job, Model, SPREADS, Setting, Spread};
use super::*;

const FLOOR: Goal = Goal { share: 0.9, is_guarantee: false };
const GUARANTEE: Goal = Goal { share: 0.95, is_guarantee: true };

fn jobs(count: u64, rows: usize, goal: Goal, model: Model) -> impl Iterator<Item = Job> {
    let setting = Setting::new(rows, goal, model);
    (0..count).map(move |seed| Job::run(&setting, seed))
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
                        let is_missed = |job: &Job| job.harmed() > goal.allowance(rows as u32);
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
            assert!(
                harm < 0.5 || jobs.iter().all(|job| job.harmed() == 0),
                "{goal:?}, harm {harm}"
            );
            before = mean;
        }
    }
}

#[test]
fn nine_harmed_jobs_in_ten_lose_no_more_than_their_probes() {
    // Twenty batches, or two, and the second opinions on what differed.
    for (rows, most) in [(2_000, 1.045), (80, 1.12)] {
        for harm in [0.25, 0.3, 0.4] {
            let dear = jobs(20, rows, FLOOR, Model::even(harm)).filter(|job| job.bill() > most);
            assert!(dear.count() <= 2, "{rows} rows, harm {harm}");
        }
    }
}

#[test]
fn a_small_job_does_not_spend_its_allowance_on_batches_that_are_seen_to_go_wrong() {
    let model = Model { harm: 0.33, spread: Spread::WholeBatches, noise: 0.0 };
    let harmed: u32 = jobs(300, 60, FLOOR, model).map(|job| job.harmed()).sum();
    assert!(harmed < 150, "{harmed}");
}

#[test]
fn a_model_that_disagrees_with_itself_is_still_batched_by_default() {
    let model = Model { noise: 0.1, ..Model::even(0.0) };
    let unchecked: u32 = jobs(20, 2_000, FLOOR, model).map(|job| job.unchecked()).sum();
    assert!(unchecked / 20 > 1_500, "{unchecked}");
}

#[test]
fn earlier_evidence_spares_checks_but_is_no_proof() {
    let after = |checked, harm, seed| {
        let mut setting = Setting::new(1_000, FLOOR, Model::even(harm));
        setting.options.plans[0].record = Record { checked, changed: 0.0 };
        Job::run(&setting, seed)
    };
    assert!(after(400.0, 0.0, 0).unchecked() >= 10 + after(0.0, 0.0, 0).unchecked());
    assert!((0..20).all(|seed| after(400.0, 0.4, seed).harmed() == 0));
}

/// Rows of three labels, and a fourth that only the `last` share of them has. Texts name their label, but for a share that
/// is `misleading`. The cheaper model misses the fourth label, and errs at its own `rate`.
fn with_every_plan(rows: usize, last: f64, misleading: f64, rate: f64, model: Model) -> Setting {
    let mut rng = Rng::with_seed(rows as u64);
    let truth: Vec<usize> = (0..rows)
        .map(|row| if row as f64 >= (1.0 - last) * rows as f64 { 3 } else { row % 3 })
        .collect();
    let mut or_other =
        |label: usize, rate: f64| if rng.f64() < rate { (label + 1) % 3 } else { label };
    let cheaper = truth.iter().map(|label| or_other(*label % 3, rate)).collect();
    let text = |(row, label): (usize, &usize)| {
        format!(
            "{} w{}",
            ["refund", "parcel", "password", "lawyer"][or_other(*label, misleading)],
            row % 17
        )
    };
    let texts = truth.iter().enumerate().map(text).collect();
    Setting { truth, texts, ..Setting::new(rows, GUARANTEE, model) }
        .with_learning()
        .with_cheaper(cheaper)
}

#[test]
fn the_guarantee_holds_with_every_plan_in_play_and_a_label_only_in_the_last_rows() {
    let (rows, count) = (2_000, count_for(10_000));
    let (mut all, mut missed, mut mixed, mut found) = (0, 0, 0, 0.0);
    for last in [0.02, 0.06] {
        for (misleading, rate) in
            [(0.0, 0.3), (0.03, 0.0), (0.06, 0.3), (0.06, 0.05), (0.3, 0.0), (0.3, 0.05)]
        {
            for (harm, spread) in
                [(0.0, Spread::Evenly), (0.03, Spread::WholeBatches), (0.008, Spread::BySize)]
            {
                let setting = with_every_plan(
                    rows,
                    last,
                    misleading,
                    rate,
                    Model { harm, spread, noise: 0.0 },
                );
                for job in (0..count).map(|seed| Job::run(&setting, seed + 1_000 * all / count)) {
                    missed += u64::from(job.harmed() > GUARANTEE.allowance(rows as u32));
                    mixed += u64::from(job.count(|it| !it.plan.answerer.is_own()) > 200);
                    found += job.found(3);
                }
                all += count;
            }
        }
    }
    println!(
        "{missed} of {all} missed, {mixed} mixed, {:.3} of the last label found",
        found / all as f64
    );
    assert!(
        20 * missed <= all && 5 * mixed > all && found > 0.9 * all as f64,
        "{missed}, {mixed}, {found}"
    );
}

#[test]
fn larger_batches_are_taken_where_they_pay_and_left_where_they_harm() {
    let bill = |harm, spread| {
        jobs(5, 5_000, GUARANTEE, Model { harm, spread, noise: 0.0 })
            .map(|job| job.bill())
            .sum::<f64>()
            / 5.0
    };
    assert!(bill(0.0, Spread::Evenly) < 0.17 && bill(0.02, Spread::BySize) < 0.45);
}

#[test]
fn a_cheaper_model_that_differs_too_often_costs_little_and_is_named() {
    let plain = Setting::new(8_000, GUARANTEE, Model::even(0.0));
    let mut setting =
        plain.clone().with_cheaper((0..8_000).map(|row| usize::from(row % 8 == 0)).collect());
    setting.options.learning = None;
    let jobs: Vec<Job> = (0..5).map(|seed| Job::run(&setting, seed)).collect();
    assert!(jobs.iter().map(Job::bill).sum::<f64>() / 5.0 < 1.1 * Job::run(&plain, 0).bill());
    assert!(jobs.iter().all(|job| matches!(job.obstacles[..], [.., (_, Obstacle::Differs(_))])));
}

#[test]
fn a_classifier_is_not_blamed_for_the_mistakes_of_batches() {
    let truth: Vec<usize> = (0..3_000).map(|row| row % 3).collect();
    let text = |row: usize| format!("{} w{}", ["refund", "parcel", "password"][row % 3], row % 17);
    let setting = Setting {
        truth,
        texts: (0..3_000).map(text).collect(),
        labels: 3,
        ..Setting::new(3_000, GUARANTEE, Model::even(0.07))
    };
    let bills = (0..8).map(|seed| Job::run(&setting.clone().with_learning(), seed).bill());
    let bill = bills.sum::<f64>() / 8.0;
    assert!(bill < 0.2, "{bill}");
}
