//! What is flushed to disk, and when, as the program's system calls show.

use std::process::Command;

use llm_batcher_tests::*;
use serde_json::json;

const FLUSH: &str = "batcher.db-wal>)";

/// The batcher, with its flushes, renames and writes noted in the file `trace`.
fn traced(rig: &Rig, args: &[&str]) -> Command {
    let script = "exec strace -f -y -s 200 -o trace -e trace=fsync,fdatasync,/^rename,write,writev,sendto \"$@\"";
    process::through_shell(script, rig.command(Program::Batcher).args(args))
}

/// Whether `trace` has these `marks` in this order.
#[track_caller]
fn assert_in_order(trace: &str, marks: &[&str]) {
    marks.iter().fold(trace, |rest, mark| {
        rest.split_once(mark).unwrap_or_else(|| panic!("no {mark} in its place among {marks:?}")).1
    });
}

/// The part of the trace from `start` to `end`, with a flush of the store spelt the same whether or not it was interleaved.
fn between(rig: &Rig, start: &str, end: &str) -> String {
    let trace =
        eventually("it is traced", || Some(rig.read("trace")).filter(|it| it.contains(end)));
    trace
        .split_once(start)
        .unwrap()
        .1
        .split_once(end)
        .unwrap()
        .0
        .replace("-wal> <unfinished", "-wal>)")
}

#[test]
#[ignore = "needs strace"]
fn a_queued_task_is_flushed_before_it_is_acknowledged_and_an_answered_call_is_not() {
    let rig = Rig::sound().on_sqlite();
    let host = Host::connect(&mut traced(&rig, &[]));
    for label in ["first", "answered"] {
        host.call("submit_prompt", json!({"prompt": "a", "label": label}));
    }
    host.call("submit_prompt", json!({"prompt": "b", "group": "g", "label": "waiting"}));
    assert!(!between(&rig, "first", "answered").contains(FLUSH));
    assert!(between(&rig, "answered", "waiting").contains(FLUSH));

    let many: Vec<_> = (0..100)
        .map(|n| host.start("submit_prompt", json!({"prompt": "c", "group": format!("g{n}")})))
        .collect();
    many.into_iter().for_each(|call| drop(host.finish(call)));
    host.call("submit_prompt", json!({"prompt": "d", "label": "last one"}));
    assert!(between(&rig, "waiting", "last one").matches(FLUSH).count() < 50);
}

#[test]
#[ignore = "needs strace"]
fn the_store_is_flushed_before_a_batch_is_created_or_deleted_and_the_output_before_it_is_renamed() {
    let rig = Rig::sound().on_sqlite();
    rig.write("in.txt", "a\nb");
    Run::start(&mut traced(&rig, &["run", "in.txt", "--tier", "batch", "-o", "out.csv"]))
        .finish()
        .expect_code(0);
    assert!(between(&rig, "POST /v1/files", "POST /v1/batches").contains(FLUSH));
    assert!(between(&rig, "/content", "DELETE /v1/files").contains(FLUSH));
    let (trace, is_of_output) = (rig.read("trace"), |line: &&str| line.contains("out.csv.part"));
    let calls: String = trace.lines().filter(is_of_output).collect();
    assert_in_order(&calls, &["write(", "fsync(", "rename"]);
}
