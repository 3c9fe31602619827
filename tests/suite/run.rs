//! `batcher-mcp run`: a file in, its answers out.

use llm_batcher_tests::*;
use serde_json::{Value, json};

#[track_caller]
fn assert_reads(name: &str, content: impl AsRef<[u8]>, prompts: &[&str]) {
    let rig = Rig::sound();
    rig.write(name, content);
    assert_answered(&rig.run_rows(&[name]).expect_code(0).json_lines(), prompts);
}

#[test]
fn a_text_file_is_answered_in_order_and_its_savings_are_recorded() {
    let rig = Rig::new(|request| Reply::sound(request).after(ms(fastrand::u64(0..50))));
    let prompts = prompts("question", 125);
    rig.write("in.txt", prompts.join("\n"));
    let output = rig.run_rows(&["in.txt", "--system", "Be brief."]).expect_code(0);

    assert_answered(&output.json_lines(), &prompts);
    assert_mentions(&output.stderr, &["125", "13 requests", "tokens"]);
    assert_eq!(rig.provider.count(), 13);
    assert_mentions(&rig.provider.request(0).system, &["Be brief."]);
    let report = rig.run(Program::Monitor, &["report", "--json"]).expect_code(0);
    let metrics: Value = serde_json::from_str(&report.stdout).unwrap();
    assert_eq!(metrics["total"]["batched_prompts_total"], 125);
}

#[test]
fn text_is_read_as_people_save_it() {
    let utf16: Vec<u8> =
        "\u{feff}café\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in ["\u{feff}café\r\n\r\nb\r\n".as_bytes(), b"caf\xe9\nb", &utf16] {
        assert_reads("in.txt", bytes, &["café", "b"]);
    }
}

#[test]
fn json_rows_give_their_prompt_column() {
    assert_reads(
        "in.jsonl",
        "{\"prompt\": \"a\\nb\", \"n\": 1}\n\n{\"prompt\": \"c\"}\n",
        &["a\nb", "c"],
    );
    assert_reads("in.json", r#"[{"prompt": "a"}, {"prompt": "b"}]"#, &["a", "b"]);
}

#[test]
fn tables_are_read_as_people_save_them() {
    assert_reads("in.csv", "id,prompt\n1,\"a, \"\"b\"\"\nc\"\n2,007\n", &["a, \"b\"\nc", "007"]);
    assert_reads("in.csv", "Tickets;\n;\nID; Prompt \n1;a, b\n;\n2;c\n", &["a, b", "c"]);
    assert_reads("in.tsv", "id\tPROMPT\n1\ta, b\n2\tc\n", &["a, b", "c"]);
}

#[test]
fn a_table_is_written_back_with_its_answers_and_no_formula() {
    let rig = Rig::new(|request| Reply::each(request, |text| text.replace("sum", "=SUM(A1)")));
    rig.write("in.csv", "id,prompt\n007,plain\n008,sum\n");
    rig.run_rows(&["in.csv", "--output", "out.csv"]).expect_code(0);

    let table = rig.read("out.csv");
    let rows: Vec<&str> = table.trim_start_matches('\u{feff}').lines().collect();
    assert_eq!(rows[..2], ["id,prompt,answer,status,error", "007,plain,plain,done,"]);
    let answer = rows[2].split(',').nth(2).unwrap().trim_matches('"');
    assert!(answer.ends_with("=SUM(A1)") && !answer.starts_with('='), "{table}");
}

#[test]
fn submission_options_are_flags() {
    let rig = Rig::new(|request| Reply::each(request, |_| "Yes.".into()));
    rig.write("in.txt", "a\nb\n");
    let flags = ["in.txt", "--choices", "yes,no", "--mode", "separate", "--max-tokens", "9"];
    assert_eq!(column(&rig.run_rows(&flags).expect_code(0).json_lines(), "answer"), ["yes", "yes"]);
    assert_eq!((rig.provider.count(), rig.provider.request(0).max_tokens()), (2, Some(9)));
}

#[test]
fn a_failed_task_makes_the_exit_code_1_and_only_it_is_paid_for_again() {
    let rig = Rig::new(|request| match request.prompt == "b" && request.number < 3 {
        true => Reply::error(401, "denied", "No."),
        false => Reply::sound(request),
    });
    let rig = rig.batching(json!({"mode": "separate"}));
    rig.write("in.txt", "a\nb\nc\n");
    let lines = rig.run_rows(&["in.txt"]).expect_code(1).json_lines();
    assert_eq!(column(&lines, "status"), ["done", "failed", "done"]);

    assert_answered(&rig.run_rows(&["in.txt"]).expect_code(0).json_lines(), &["a", "b", "c"]);
    assert_eq!(rig.provider.texts()[3..], ["b"]);
}

#[test]
fn the_same_command_again_is_free_unless_it_is_fresh() {
    let rig = Rig::sound();
    rig.write("in.txt", "a\nb\n");
    for (args, requests) in [(&["in.txt"][..], 1), (&["in.txt"], 1), (&["in.txt", "--fresh"], 2)] {
        assert_answered(&rig.run_rows(args).expect_code(0).json_lines(), &["a", "b"]);
        assert_eq!(rig.provider.count(), requests, "{args:?}");
    }
    rig.write("in.txt", "a\nchanged\n");
    assert_answered(&rig.run_rows(&["in.txt"]).expect_code(0).json_lines(), &["a", "changed"]);
}

/// Runs five rows one at a time, with Ctrl-C during the first. Returns what `run` then says.
#[cfg(unix)]
pub fn interrupt_at_first_row(rig: Rig) -> (Rig, String) {
    let rig =
        rig.batching(json!({"mode": "separate"})).provider_config(json!({"maxConcurrent": 1}));
    rig.write("rows.txt", prompts("row", 5).join("\n"));
    let run = Run::start(rig.command(Program::Batcher).args(["run", "rows.txt"]));
    rig.provider.request(0);
    process::signal(run.pid(), "INT");
    (rig, run.finish().expect_code(130).stderr)
}

#[cfg(unix)]
#[test]
fn the_summary_of_an_interrupted_run_counts_replies_that_came_late() {
    for delay in [1_500, 2_500] {
        let rig = Rig::new(move |request| Reply::sound(request).after(ms(delay)));
        let (rig, summary) = interrupt_at_first_row(rig);
        let done =
            &rig.monitor().call("aggregate_company_metrics", json!({}))["total"]["task_count"];
        assert_mentions(&summary, &[&format!("{done} of 5 done")]);
    }
}

#[cfg(unix)]
#[test]
fn an_interrupted_run_writes_what_it_has_and_resumes() {
    let rig = Rig::new(|request| match request.number {
        1 => Reply::sound(request).behind(&Gate::default()),
        _ => Reply::sound(request),
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let prompts = prompts("question", 30);
    rig.write("in.txt", prompts.join("\n"));
    let running = Run::start(rig.command(Program::Batcher).args(["run", "in.txt"]));
    rig.provider.request(1);
    process::signal(running.pid(), "INT");
    assert_answered(&running.finish().expect_code(130).json_lines()[..10], &prompts[..10]);

    // The job is paused, so a host that is opened meanwhile spends nothing on it.
    let host = rig.batcher();
    assert_eq!(host.call("get_status", json!({}))["queues"][0]["paused"], 20);
    assert_eq!(rig.provider.count(), 2);
    drop(host);

    assert_answered(&rig.run_rows(&["in.txt"]).expect_code(0).json_lines(), &prompts);
    assert_eq!(rig.provider.texts()[20..], prompts[10..]);
}

#[test]
fn bad_input_exits_2_and_sends_nothing() {
    let rig = Rig::sound();
    for (name, content, words) in [
        ("empty.txt", "\n\n", &["empty.txt"][..]),
        ("in.jsonl", "\n{oops\n", &["in.jsonl", "line 2"]),
        ("in.csv", "id,text\n1,a\n", &["prompt", "--template"]),
        ("binary.txt", "PK\u{3}\u{4}\0\0\0\0", &["binary.txt", "UTF-8"]),
    ] {
        rig.write(name, content);
        let output = rig.run_rows(&[name]).expect_code(2);
        assert_mentions(&output.stderr, words);
        assert_eq!(output.stdout, "");
    }
    assert_mentions(&rig.run_rows(&["absent.txt"]).expect_code(2).stderr, &["absent.txt"]);

    rig.write("good.txt", "a\n");
    let unwritable = rig.run_rows(&["good.txt", "--output", "good.txt/out.csv"]).expect_code(2);
    assert_mentions(&unwritable.stderr, &["out.csv"]);
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn the_same_command_started_twice_is_refused_before_it_pays() {
    let (rig, gate) = Rig::gated();
    rig.write("rows.txt", prompts("row", 10).join("\n"));
    let command = ["run", "rows.txt", "-o", "out.jsonl"];
    let first = Run::start(rig.command(Program::Batcher).args(command));
    rig.provider.request(0);
    assert_mentions(&rig.run(Program::Batcher, &command).expect_code(2).stderr, &["another run"]);
    gate.open();
    first.finish().expect_code(0);
    assert_eq!((rig.read("out.jsonl").lines().count(), rig.provider.count()), (10, 1));
}
