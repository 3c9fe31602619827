//! What `run` does for someone with a sheet and no code: fields, tries, scores and reuse.

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn answering(answer: Value) -> Rig {
    Rig::new(move |request| Reply::each(request, |_| answer.to_string()))
}

#[test]
fn each_field_gets_a_column_after_the_present_ones() {
    let answer =
        json!({"team": "bug", "tags": ["a", "b"], "stars": 4, "urgent": true, "summary": "=1+1"});
    let rig = answering(answer).config(json!({"roots": ["."]}));
    rig.write("in.csv", "prompt,team\nIt crashes,mine\n");
    let fields = ["team=bug,idea", "tags:many=a,b", "stars:number", "urgent:yes-no", "summary"];
    let flags = fields.iter().flat_map(|field| ["--field", field]);
    rig.run_rows(&["in.csv", "-o", "out.csv"].into_iter().chain(flags).collect::<Vec<_>>())
        .expect_code(0);

    let host = rig.batcher();
    let list = host.call("submit_prompts", json!({"prompts": ["It crashes"], "fields": fields}));
    host.call("get_results", json!({"job_id": list["job_id"], "output_file": "tool.csv"}));
    for (file, first, team) in
        [("out.csv", "prompt,team", "team_2"), ("tool.csv", "id,label", "team")]
    {
        let written = rig.read(file);
        let lines: Vec<&str> = written.trim_start_matches('\u{feff}').lines().collect();
        assert_eq!(
            lines[0],
            format!("{first},answer,status,error,{team},tags,stars,urgent,summary")
        );
        assert!(lines[1].ends_with(",done,,bug,\"a, b\",4,true,'=1+1"), "{written}");
    }
}

#[test]
fn a_wrapped_schema_checks_answers_and_a_sketch_of_one_is_refused() {
    let schema = json!({"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]});
    let wrapped = json!({"name": "review", "strict": true, "schema": schema});
    for (stars, code, status) in [(json!(4), 0, "done"), (json!("four"), 1, "failed")] {
        let rig = answering(json!({"stars": stars}));
        rig.write("in.txt", "a");
        rig.run_rows(&["in.txt", "--schema", &wrapped.to_string(), "-o", "out.csv"])
            .expect_code(code);
        assert!(rig.read("out.csv").contains("error,stars\r\n"));
        assert_eq!(
            rig.batcher().call("submit_prompt", json!({"prompt": "a", "schema": wrapped}))["status"],
            status
        );
    }
    let rig = Rig::sound();
    rig.write("in.txt", "a");
    let refused =
        rig.run_rows(&["in.txt", "--schema", r#"{"stars": "int"}"#]).expect_code(2).stderr;
    let refusal =
        rig.batcher().refusal("submit_prompt", json!({"prompt": "a", "schema": {"stars": "int"}}));
    [refused, refusal]
        .iter()
        .for_each(|message| assert_mentions(message, &["stars", "properties", "--field"]));
}

#[test]
fn choices_may_be_quoted_or_negative() {
    for (choices, answer, is_valid) in [
        ("\"Food, drink\",Travel", "Food, drink", true),
        ("Travel, \"Food, drink\"", "Food", false),
        ("-1,0,1", "-1", true),
    ] {
        let rig = Rig::new(move |request| Reply::each(request, |_| answer.into()));
        rig.write("in.txt", "a");
        let lines = rig.run_rows(&["in.txt", "--choices", choices]).json_lines();
        assert_eq!(column(&lines, "answer"), [if is_valid { answer } else { "" }]);
    }
}

#[test]
fn a_try_takes_some_rows_and_the_full_run_reuses_them() {
    let (rig, prompts) = (Rig::sound(), prompts("row", 100));
    rig.write("in.txt", prompts.join("\n"));
    let labels = |flags: &[&str]| -> Vec<usize> {
        let lines = rig.run_rows(&[&["in.txt"], flags].concat()).expect_code(0).json_lines();
        let rows: Vec<usize> =
            column(&lines, "label").iter().map(|it| it.parse().unwrap()).collect();
        assert_answered(&lines, &rows.iter().map(|row| &prompts[row - 1]).collect::<Vec<_>>());
        rows
    };
    assert_eq!(labels(&["--limit", "3"]), [1, 2, 3]);
    let (few, more) = (labels(&["--sample", "10"]), labels(&["--sample", "20"]));
    assert!(few.len() == 10 && few[9] > 50 && few.iter().all(|row| more.contains(row)), "{few:?}");
    assert_ne!(labels(&["--sample", "10", "--seed", "2"]), few);
    assert_eq!((labels(&[]).len(), rig.provider.texts().len()), (100, 100));
    let list = rig.batcher().call("submit_prompts", json!({"prompts": prompts, "sample": 10}));
    assert_eq!(column(tasks(&list), "label"), few.iter().map(usize::to_string).collect::<Vec<_>>());
}

#[test]
fn another_model_or_temperature_is_asked_again_and_does_not_take_the_configured_price() {
    let mut rig = Rig::sound().provider_config(json!({"price": {"input": 1, "output": 5}}));
    rig.write("in.txt", "a");
    for (temperature, flags, requests) in [
        (None, &[][..], 1),
        (None, &["--model", "scripted"], 1),
        (None, &["--model", "other"], 2),
        (Some(1.0), &[], 3),
        (Some(0.0), &[], 4),
        (Some(1.0), &[], 4),
    ] {
        rig = rig.provider_config(json!({"temperature": temperature}));
        let before = rig.provider.count();
        let output = rig.run_rows(&[&["in.txt"], flags].concat()).expect_code(0);
        assert_eq!(rig.provider.count(), requests, "{temperature:?} {flags:?}");
        assert_eq!(output.stderr.contains('$'), requests > before && flags.is_empty());
    }
    assert_eq!(rig.provider.request(1).body["model"], "other");
}

#[test]
fn more_room_for_one_row_that_was_cut_off_pays_for_only_that_row() {
    let rig =
        Rig::new(|request| match request.prompt == "long" && request.max_tokens() < Some(100) {
            true => Reply::text("It is").ending(Ending::Length),
            false => Reply::sound(request),
        });
    rig.write("in.txt", "a\nlong\nb");
    rig.run_rows(&["in.txt", "--mode", "separate", "--max-tokens", "20"]).expect_code(1);
    rig.provider.take_requests();
    rig.run_rows(&["in.txt", "--mode", "separate", "--max-tokens", "200"]).expect_code(0);
    assert_eq!(rig.provider.texts(), ["long"]);
}

#[test]
fn a_dry_run_gives_a_range_until_answers_have_been_seen() {
    let workload = Workload::Schema(200);
    let (rig, vendor) = workload.rig(Wire::OpenAi, Tokenizer::Length);
    let job = workload.arguments(400);
    rig.write("in.json", job["prompts"].to_string());
    let schema = job["schema"].to_string();
    let flags = ["in.json", "--system", job["system"].as_str().unwrap(), "--schema", &schema];
    let with = |more: &[&str]| {
        rig.run_rows(&[&flags, more].concat()).expect_code(0).json_lines().remove(0)
    };
    let range = with(&["--dry-run"])["estimated_cost_range_usd"].take();
    with(&["--sample", "20"]);
    assert_eq!(with(&["--dry-run"])["estimated_cost_range_usd"], Value::Null);
    with(&[]);
    let [least, most] = [0, 1].map(|at| range[at].as_f64().unwrap());
    assert!(
        0.8 * least < vendor.usd() && vendor.usd() < most && most < 2.0 * least,
        "{range} {}",
        vendor.usd()
    );
}

#[test]
fn expect_scores_against_the_users_labels() {
    let rig = Rig::new(|request| {
        Reply::each(request, |text| {
            let team = text.split(' ').next().unwrap();
            if request.system.contains("JSON") {
                json!({"team": team, "why": "x"}).to_string()
            } else {
                team.into()
            }
        })
    });
    let rig = rig.provider_config(json!({"price": {"input": 1, "output": 5}}));
    let rows = [("bug", " BUG "), ("idea", "Idea"), ("idea", "bug"), ("bug", ""), ("", "bug")];
    let row = |(at, (said, label)): (usize, &(&str, &str))| match *said {
        "" => format!(",{label},{at}\n"),
        said => format!("{said} {at},{label},{at}\n"),
    };
    rig.write(
        "in.csv",
        format!(
            "prompt,Truth,id\n{}",
            rows.iter().cycle().take(25).enumerate().map(row).collect::<String>()
        ),
    );
    for form in [&["--choices", "bug,idea"][..], &["--field", "team=bug,idea", "--field", "why"]] {
        for cost in ["Cost for 1,000 rows: about $", "going by earlier runs"] {
            let output =
                rig.run_rows(&[&["in.csv", "--expect", "truth"], form].concat()).expect_code(0);
            assert_mentions(
                &output.stderr,
                &["10 of 15 right", "41.7% to 84.8%", "5 labelled `bug` got `idea`", cost],
            );
        }
    }
    let sampled =
        rig.run_rows(&["in.csv", "--choices", "bug,idea", "--expect", "truth", "--sample", "15"]);
    assert_mentions(&sampled.stderr, &["15 of 15 done", "10 of 15 right"]);
    assert_mentions(
        &rig.run_rows(&["in.csv", "--expect", "trth"]).expect_code(2).stderr,
        &["`Truth`"],
    );
    let unclear = rig.run_rows(&["in.csv", "--expect", "truth", "--field", "a", "--field", "b"]);
    assert_mentions(&unclear.expect_code(2).stderr, &["a=truth"]);
}

#[test]
fn neither_a_label_nor_an_answer_commands_the_terminal_or_reorders_a_line() {
    let rig = Rig::new(|request| Reply::each(request, |_| "a\u{202e}b\x1b[2J".into()));
    rig.write("in.csv", "prompt,truth\nfirst\u{2066},c\u{202e}d\nsecond,e");
    for flags in [&["--expect", "truth"][..], &["--audit", "2", "--fresh"]] {
        let output = rig.run_rows(&[&["in.csv", "--output", "out.jsonl"], flags].concat());
        let shown = output.expect_code(0).stderr;
        assert!(!shown.contains(['\u{202e}', '\u{2066}', '\x1b']), "{shown:?}");
        assert_mentions(&shown, &[r"\u{20"]);
    }
}

#[test]
fn progress_says_that_the_first_reply_is_awaited() {
    let rig = Rig::new(|request| Reply::sound(request).after(ms(6_000)));
    rig.write("in.txt", "a");
    assert_mentions(
        &rig.run_rows(&["in.txt"]).expect_code(0).stderr,
        &["0/1, waiting for the model's first reply"],
    );
}
