//! What models write in place of well-formed responses, and what is believed of it.

use llm_batcher_tests::*;
use serde_json::json;

/// In place of an answer: the task must be sent again.
const RETRIED: &str = "(retried)";

/// Submits one batch, with a task for each of `expected`, and checks what became of each.
#[track_caller]
fn judge(rig: Rig, expected: &[&str]) {
    let prompts = prompts("question", expected.len());
    let list = rig.batcher().call("submit_prompts", json!({"prompts": prompts}));
    let resent = rig.provider.texts().split_off(expected.len());
    let verdicts: Vec<&str> = (column(tasks(&list), "answer").into_iter().zip(&prompts))
        .map(|(answer, prompt)| if answer == answer_to(prompt) { RETRIED } else { answer })
        .collect();
    assert_eq!(verdicts, expected, "{list}");
    assert_eq!(resent.len(), expected.iter().filter(|verdict| **verdict == RETRIED).count());
    let sizes = rig.provider.batch_sizes();
    assert!(sizes[1..].iter().all(|size| *size < sizes[0]), "retries are smaller: {sizes:?}");
}

/// A rig whose first reply is `pattern`, with `$0`, `$1`, … for the tasks' IDs.
fn says(pattern: &str) -> Rig {
    says_then(pattern, Ending::Stop)
}

fn says_then(pattern: &str, ending: Ending) -> Rig {
    let pattern = pattern.to_owned();
    Rig::first(move |request| Reply::text(request.with_ids(&pattern)).ending(ending))
}

/// Closed responses for the first tasks.
fn closed(answers: &[&str]) -> String {
    let response = |(n, answer)| format!("<response id=\"${n}\">{answer}</response>\n");
    answers.iter().enumerate().map(response).collect()
}

#[test]
fn closing_tag_inside_an_answer_is_retried() {
    judge(says(&closed(&["End it with </response> like so.", "ok"])), &[RETRIED, "ok"]);
}

#[test]
fn code_and_markup_are_raw_text() {
    let answers = ["x<3 && m[k[0]]>1", "HashMap<K, Vec<V>>", "R&D", "<i>so</i>", "<responses/>"];
    judge(says(&closed(&answers)), &answers);
}

#[test]
fn entities_are_not_decoded() {
    let answers = ["Write &amp; in HTML", "&lt;p&gt; &#10; <![CDATA[x]]>"];
    judge(says(&closed(&answers)), &answers);
}

#[test]
fn chatter_and_fences_around_the_responses_are_ignored() {
    let reply = format!("Sure!\n```xml\n{}```\nAnything else?", closed(&["4", "5"]));
    judge(says(&reply), &["4", "5"]);
}

#[test]
fn a_reply_without_tags_answers_nobody() {
    judge(says("Both are positive."), &[RETRIED, RETRIED]);
}

#[test]
fn a_model_that_never_writes_tags_ends_up_asked_alone() {
    let rig = Rig::new(|request| match request.is_lone() {
        true => Reply::sound(request),
        false => Reply::text("They are all positive."),
    });
    let prompts = prompts("question", 10);
    let list = rig.batcher().call("submit_prompts", json!({"prompts": prompts}));
    assert_answered(tasks(&list), &prompts);
    assert!(rig.provider.texts().len() <= 40);
}

#[test]
fn extra_attributes_either_quote_and_outer_white_space_are_harmless() {
    let reply = "<response encoding=\"utf-8\" id='$0'>\nhi\n\n there </response>\
                 <response  id = \"$1\" lang='en' >ho</response>";
    judge(says(reply), &["hi\n\n there", "ho"]);
}

#[test]
fn responses_are_matched_by_id_not_by_place() {
    let reply = r#"<response id="$1">b</response><response id="made-up">x</response>
                   <response id="$0">a</response>"#;
    judge(says(reply), &["a", "b"]);
}

#[test]
fn responses_inside_reasoning_are_not_answers() {
    for tag in ["think", "thinking", "thought"] {
        let answers = ["9", "use <think> like so</think>"];
        judge(
            says(&format!("<{tag}>try {}</{tag}>{}", closed(&["7"]), closed(&answers))),
            &answers,
        );
    }
}

#[test]
fn reasoning_without_an_opening_tag_is_skipped() {
    let reply = format!("maybe {} no</think>{}", closed(&["7"]), closed(&["9", "b"]));
    judge(says(&reply).provider_config(json!({"startsInReasoning": true})), &["9", "b"]);

    // Without the setting, the draft is either recognised or doubted.
    let list = says(&reply).batcher().call("submit_prompts", json!({"prompts": ["a", "b"]}));
    assert!(["9", &answer_to("a")].contains(&column(tasks(&list), "answer")[0]), "{list}");
}

#[test]
fn a_lone_reply_loses_its_leading_reasoning_and_nothing_else() {
    let answer = "Close it with </response> & <b>go</b>.";
    judge(says(&format!("<think>Let me see.</think>\n{answer}\n")), &[answer]);
}

#[test]
fn tags_split_across_deltas_are_joined() {
    let rig = Rig::first(|request| {
        let text = request.with_ids(&closed(&["hi", "a < b"]));
        text.chars().fold(Reply::model(), Reply::then_text)
    });
    judge(rig, &["hi", "a < b"]);
}

#[test]
fn a_wrong_closing_tag_does_not_swallow_the_next_answer() {
    let reply = "<response id=\"$0\">red</task>\n<response id=\"$1\">blue</response>";
    judge(says(reply), &[RETRIED, "blue"]);
}

#[test]
fn a_mangled_last_closing_tag_costs_only_its_own_answer() {
    for ending in [Ending::Stop, Ending::Length] {
        let reply = closed(&["1"]) + r#"<response id="$1">2</resp"#;
        judge(says_then(&reply, ending), &["1", RETRIED]);
    }
}

#[test]
fn answers_shifted_by_one_are_all_distrusted() {
    judge(says(&closed(&["Je suis rentré.", "Salut."])), &[RETRIED; 3]);
}

#[test]
fn answers_under_the_models_own_numbers_answer_nobody() {
    let reply: String = (1..=3).map(|n| format!("<response id=\"{n}\">Lima</response>")).collect();
    judge(says(&reply), &[RETRIED; 4]);
}

#[test]
fn a_model_that_stops_after_its_first_response_is_distrusted() {
    judge(says(&closed(&["Negative"])), &[RETRIED; 4]);
}

#[test]
fn an_empty_duplicate_gives_way_to_the_answer() {
    judge(says(&(closed(&[""]) + &closed(&["Hola", "Adiós"]))), &["Hola", "Adiós"]);
}

#[test]
fn duplicates_are_doubted_only_when_they_differ() {
    let reply = closed(&["same", "one"]) + &closed(&["same", "two", "last"]);
    judge(says(&reply), &["same", RETRIED, "last"]);
}

#[test]
fn an_empty_answer_is_retried() {
    judge(says(&closed(&["a", " \n", "c"])), &["a", RETRIED, "c"]);
}

#[test]
fn a_skipped_task_is_retried_and_the_rest_are_kept() {
    judge(says(r#"<response id="$1">Enregistrer</response>"#), &[RETRIED, "Enregistrer"]);
}

#[test]
fn responses_that_are_never_closed_are_retried() {
    let reply = "<response id=\"$0\">tea\n<response id=\"$1\">May\n<response id=\"$2\">Oslo";
    judge(says(reply), &[RETRIED; 3]);
    judge(says(r#"<response id="$0">He drank tea. Answer: no"#), &[RETRIED; 3]);
}

#[test]
fn all_answers_in_the_first_response_are_distrusted() {
    judge(
        says(&closed(&["tea. Question: When? Answer: May. Question: Where? Oslo."])),
        &[RETRIED; 3],
    );
}

#[test]
fn a_runaway_answer_cut_off_by_the_cap_is_retried() {
    let reply = closed(&["tea"]) + "<response id=\"$1\">" + &"Answer: no. ".repeat(200);
    judge(says_then(&reply, Ending::Length), &["tea", RETRIED, RETRIED]);
}

#[test]
fn a_broken_connection_keeps_the_closed_responses() {
    let kept = ["1", "2", "3", "4", "5", "6", "7", "8"];
    let reply = closed(&kept) + r#"<response id="$8">ni"#;
    for (kind, ending) in [("openai", Ending::Reset), ("anthropic", Ending::Eof)] {
        let rig = says_then(&reply, ending).provider_config(json!({"kind": kind}));
        judge(rig, &[&kept[..], &[RETRIED; 2]].concat());
    }
}

#[test]
fn an_error_inside_a_stream_keeps_the_closed_responses() {
    let openai = sse(&json!({"choices": [], "error": {"code": 502, "message": "busy"}}));
    let anthropic =
        json!({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}});
    for (kind, error) in
        [("openai", openai), ("anthropic", format!("event: error\n{}", sse(&anthropic)))]
    {
        // The normal ending that follows must not hide the error.
        let rig = Rig::first(move |request| {
            Reply::text(request.with_ids(&closed(&["kept"]))).then_bytes(&error)
        });
        judge(rig.provider_config(json!({"kind": kind})), &["kept", RETRIED, RETRIED]);
    }
}

#[test]
fn a_lone_reply_that_is_always_cut_off_fails() {
    for kind in ["openai", "anthropic"] {
        let rig = Rig::new(|_| Reply::text("The capital of").ending(Ending::Length))
            .provider_config(json!({"kind": kind}))
            .batching(json!({"maxAttempts": 2}));
        let task = rig.batcher().call("submit_prompt", json!({"prompt": "a"}));
        assert_mentions(assert_failed(&task, "invalid_answer"), &["max_tokens"]);
        assert_eq!(rig.provider.count(), 2);
    }
}

#[test]
fn no_answer_is_done_before_its_reply_has_ended() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::new(move |request| Reply::sound(request).then_wait(&held));
    let host = rig.batcher();
    let job = host.call("submit_prompts", json!({"prompts": ["a", "b"], "wait_ms": 0}));
    rig.provider.request(0);
    let early = host.call("get_results", json!({"job_id": job["job_id"], "wait_ms": 200}));
    assert_eq!(early["counts"], json!({"running": 2}));
    gate.open();
    assert_answered(
        tasks(&host.call("get_results", json!({"job_id": job["job_id"]}))),
        &["a", "b"],
    );
}
