//! `run` on a file of OpenAI's Batch API.

use llm_batcher_tests::*;
use serde_json::{Value, json};

pub fn line(id: &str, prompt: &str, more: Value) -> String {
    let messages =
        json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]);
    let mut body = json!({"model": "scripted", "messages": messages, "temperature": 0});
    merge(&mut body, more);
    format!(
        "{}\n",
        json!({"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body})
    )
}

pub fn lines(count: usize) -> String {
    prompts("q", count).iter().map(|prompt| line(prompt, prompt, json!({}))).collect()
}

fn choice(line: &Value) -> &Value {
    &line["response"]["body"]["choices"][0]
}

#[test]
fn like_lines_are_merged_the_rest_go_whole_and_none_is_paid_for_twice() {
    for (kind, tier) in [
        ("openai", "standard"),
        ("openai", "batch"),
        ("anthropic", "standard"),
        ("anthropic", "batch"),
    ] {
        let rig =
            Rig::sound().provider_config(json!({"kind": kind, "price": {"input": 1, "output": 1}}));
        let alone = [
            line("stop", "one", json!({"stop": ["END"], "max_tokens": 77})),
            line("warm", "two", json!({"temperature": 1})),
        ];
        rig.write("in.jsonl", lines(100) + &alone.concat());
        let run = || {
            let summary = rig
                .run_rows(&["in.jsonl", "--tier", tier, "-o", "out.jsonl", "--json"])
                .expect_code(0)
                .json_document();
            (
                summary,
                rig.read("out.jsonl")
                    .lines()
                    .map(|it| serde_json::from_str(it).unwrap())
                    .collect::<Vec<Value>>(),
            )
        };
        let (summary, output) = run();
        let asked = [prompts("q", 100), vec!["one".into(), "two".into()]].concat();
        assert_eq!(output.len(), 102);
        for (line, prompt) in output.iter().zip(&asked) {
            assert_eq!(choice(line)["message"]["content"], answer_to(prompt), "{line}");
            assert!(line["error"].is_null() && line["response"]["status_code"] == 200);
        }
        assert_eq!(column(&output[99..], "custom_id"), [&asked[99], "stop", "warm"]);
        let requests = rig.provider.requests();
        assert_eq!(requests.len(), 12);
        assert!(
            requests.iter().all(
                |it| it.is_batched() == (tier == "batch") && it.system.starts_with("Be brief.")
            )
        );
        assert_eq!(requests.iter().find(|it| it.prompt == "one").unwrap().max_tokens(), Some(77));

        let tokens = rig.provider.tokens() as f64;
        assert_near(
            &summary["savings"]["estimated_cost_usd"],
            tokens / if tier == "batch" { 2e6 } else { 1e6 },
            0.001,
        );
        let told: u64 = output
            .iter()
            .map(|it| it["response"]["body"]["usage"]["total_tokens"].as_u64().unwrap())
            .sum();
        assert_near(&told.into(), tokens, 0.02);

        let (summary, again) = run();
        assert!(summary["reused"] == 102 && rig.provider.count() == 12);
        assert!(again.iter().map(choice).eq(output.iter().map(choice)));
    }
}

#[test]
fn a_bad_line_fails_alone() {
    let rig = Rig::new(|request| match request.body.get("logit_bias") {
        Some(_) => Reply::error(400, "invalid_value", "No such token."),
        None => Reply::sound(request),
    });
    let bad = [
        ("{not json\n".into(), "invalid_json_line"),
        (line("a", "x", json!({"stream": true})), "streaming_unsupported"),
        (line("a", "x", json!({})), "duplicate_custom_id"),
        (line("b", "x", json!({"model": "unheard-of"})), "model_not_found"),
        (line("c", "x", json!({})).replace("chat/completions", "images"), "invalid_url"),
        (line("d", "x", json!({"messages": "x"})), "invalid_request"),
        (line("e", &"x".repeat(2 << 20), json!({})), "too_large"),
        (line("f", "x", json!({"logit_bias": {"1": 1}})), "provider_error"),
    ];
    rig.write(
        "in.jsonl",
        bad[0].0.clone() + &lines(3) + &bad[1..].iter().map(|it| &*it.0).collect::<String>(),
    );
    let mut output = rig.run_rows(&["in.jsonl"]).expect_code(1).json_lines();
    assert!(output.drain(1..4).all(|line| line["error"].is_null()));
    let codes: Vec<_> = output.iter().map(|line| line["error"]["code"].as_str().unwrap()).collect();
    assert_eq!(codes, bad.map(|(_, code)| code));
    assert_mentions(
        &rig.run_rows(&["in.jsonl", "--choices", "a,b"]).expect_code(2).stderr,
        &["`choices`", "batch file"],
    );
}

#[test]
fn the_files_model_is_asked_and_a_reply_that_was_cut_off_says_so() {
    let rig = Rig::new(|_| Reply::text("Once upon").ending(Ending::Length));
    let more = json!({"model": "gpt-other", "max_tokens": 2});
    rig.write("in.jsonl", line("a", "one", more.clone()) + &line("b", "two", more));
    assert_eq!(rig.run_rows(&["in.jsonl", "--dry-run"]).expect_code(0).json_document()["tasks"], 2);
    for _ in 0..2 {
        for line in rig.run_rows(&["in.jsonl"]).expect_code(0).json_lines() {
            assert_eq!(
                (&choice(&line)["finish_reason"], &choice(&line)["message"]["content"]),
                (&json!("length"), &json!("Once upon"))
            );
        }
    }
    assert!(rig.provider.requests().iter().all(|request| request.body["model"] == "gpt-other"));
}

#[test]
fn one_cap_holds_for_whole_lines_and_for_many_sets_and_each_run_gets_further() {
    let rig = Rig::new(|request| {
        Reply::sound(request).usage(Usage { input: request.input_tokens(), output: 10 })
    });
    let rig = rig.provider_config(json!({"price": {"input": 1, "output": 100}}));
    let whole =
        |number: usize| line(&number.to_string(), "q", json!({"stop": "END", "max_tokens": 10}));
    let paired = |number: usize| {
        line(&number.to_string(), "q", json!({"seed": number / 2, "max_tokens": 10}))
    };
    rig.write("in.jsonl", (0..20).map(whole).chain((20..40).map(paired)).collect::<String>());
    let mut done = 0;
    while done < 40 {
        let summary = rig
            .run_rows(&["in.jsonl", "--max-cost", "0.008", "--json", "-o", "out.jsonl"])
            .json_document();
        assert!(
            rig.provider.take_requests().len() <= 8
                && summary["counts"]["done"].as_u64() > Some(done),
            "{summary}"
        );
        done = summary["counts"]["done"].as_u64().unwrap();
        assert_eq!(summary["exit_code"], if done < 40 { 3 } else { 0 });
    }
}

#[test]
fn a_translated_line_is_asked_again_when_its_cap_changes() {
    let rig = Rig::sound().provider_config(json!({"kind": "anthropic"}));
    for cap in [16, 500] {
        rig.write("in.jsonl", line("a", "q", json!({"max_tokens": cap})));
        rig.run_rows(&["in.jsonl"]).expect_code(0);
        assert_eq!(rig.provider.take_requests()[0].max_tokens(), Some(cap));
    }
}

#[cfg(unix)]
#[test]
fn an_interrupted_file_goes_on_where_it_was() {
    let never = Gate::default();
    let rig = Rig::new(move |request| {
        if request.number == 1 {
            Reply::sound(request).behind(&never)
        } else {
            Reply::sound(request)
        }
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    rig.write("in.jsonl", lines(30));
    let run = Run::start(rig.command(Program::Batcher).args(["run", "in.jsonl"]));
    until("the second request has come", || rig.provider.count() == 2);
    process::signal(run.pid(), "INT");
    assert_eq!(run.finish().expect_code(130).json_lines()[29]["error"]["code"], "batch_cancelled");
    assert_mentions(
        &rig.run_rows(&["in.jsonl"]).expect_code(0).stderr,
        &["30 of 30 done, 10 from an earlier run"],
    );
}
