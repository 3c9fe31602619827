//! The same `run`, started again while the first is still going.

use llm_batcher_tests::*;

const ROWS: usize = 300;

fn start(rig: &Rig, more: &[&str]) -> Run {
    Run::start(rig.command(Program::Batcher).args(["run", "in.txt"]).args(more))
}

#[test]
fn runs_that_start_together_pay_for_each_row_once_and_all_have_every_answer() {
    for more in [&[][..], &["--fresh"], &["--tier", "batch"]] {
        let rig = Rig::new(|request| Reply::sound(request).after(ms(1_500)));
        rig.write("in.txt", prompts("row", ROWS).join("\n"));
        for run in [(); 3].map(|()| start(&rig, more)) {
            assert_answered(&run.finish().expect_code(0).json_lines(), &prompts("row", ROWS));
        }
        assert_eq!(rig.provider.texts().len(), ROWS, "{more:?}");
    }
}

#[test]
fn a_run_that_waits_takes_over_when_the_first_is_killed() {
    let (rig, gate) = Rig::gated();
    let rig = rig;
    rig.write("in.txt", prompts("row", 5).join("\n"));
    let first = start(&rig, &[]);
    rig.provider.request(0);
    let second = start(&rig, &[]);
    assert!(!within(ms(1_000), || rig.provider.count() > 1));
    process::signal(first.pid(), "KILL");
    rig.provider.request(1);
    gate.open();
    assert_answered(&second.finish().expect_code(0).json_lines(), &prompts("row", 5));
}
