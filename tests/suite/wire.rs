//! What is sent to providers, and the many ways in which they frame a reply.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const DONE: &str = "data: [DONE]\n\n";

fn delta(text: &str) -> String {
    Wire::OpenAi.delta(text)
}

fn stop() -> String {
    sse(&json!({"choices": [{"delta": {}, "finish_reason": "stop"}]}))
}

/// The answer to a lone prompt whose first reply is `chunks`, which must need no retry.
#[track_caller]
fn answer_from<T: AsRef<[u8]>>(chunks: &[T]) -> Value {
    let chunks: Vec<Vec<u8>> = chunks.iter().map(|chunk| chunk.as_ref().into()).collect();
    let rig = Rig::first(move |_| Reply::raw(&chunks));
    let mut task = rig.batcher().call("submit_prompt", json!({"prompt": "a"}));
    assert_eq!(rig.provider.count(), 1, "{task}");
    task["answer"].take()
}

#[test]
fn an_openai_request_streams_with_usage_and_omits_what_is_unset() {
    let rig = Rig::sound().provider_config(json!({"apiKeyEnv": "KEY"})).env("KEY", "test-key");
    rig.batcher().call("submit_prompt", json!({"prompt": "a", "system": "s", "max_tokens": 77}));
    let request = rig.provider.request(0);
    assert_eq!(request.header("authorization"), Some("Bearer test-key"));
    assert_eq!((&*request.system, &*request.prompt, request.max_tokens()), ("s", "a", Some(77)));
    assert_eq!(request.body["model"], "scripted");
    assert_eq!(request.body["stream"], true);
    assert_eq!(request.body["stream_options"]["include_usage"], true);
    for unset in ["temperature", "top_p", "n", "stop", "response_format"] {
        assert!(request.body.get(unset).is_none(), "{}", request.body);
    }
}

#[test]
fn an_anthropic_request_has_a_version_a_cap_and_a_top_level_system() {
    let rig = Rig::sound().provider_config(json!({"kind": "anthropic", "apiKeyFile": "key.txt"}));
    rig.write("key.txt", "test-key\n");
    rig.batcher().call("submit_prompt", json!({"prompt": "a", "system": "s"}));
    let request = rig.provider.request(0);
    assert_eq!((request.wire, request.key()), (Wire::Anthropic, Some("test-key")));
    assert!(request.header("anthropic-version").is_some());
    assert!(request.body["max_tokens"].is_u64() && !request.body["system"].is_null());
    assert_eq!(request.body["messages"].as_array().unwrap().len(), 1);
}

#[test]
fn a_base_url_may_end_in_a_slash_or_carry_a_query() {
    for (suffix, query) in [("/", None), ("?api-version=1", Some("api-version=1"))] {
        let rig = Rig::sound();
        let url = format!("{}{suffix}", rig.provider.url());
        let rig = rig.provider_config(json!({"baseUrl": url}));
        assert_answered(&[rig.batcher().call("submit_prompt", json!({"prompt": "a"}))], &["a"]);
        assert_eq!(rig.provider.request(0).uri.query(), query);
    }
}

#[test]
fn a_character_split_across_chunks_survives() {
    let body = delta("café 🙂") + &stop() + DONE;
    let bytes: Vec<&[u8]> = body.as_bytes().split_inclusive(|byte| !byte.is_ascii()).collect();
    assert_eq!(answer_from(&bytes), "café 🙂");
}

#[test]
fn every_line_ending_frames_events() {
    for line_end in ["\r\n", "\r"] {
        let body = (delta("x") + &delta("y") + &stop() + DONE).replace('\n', line_end);
        assert_eq!(answer_from(&body.split_inclusive('\r').collect::<Vec<_>>()), "xy");
    }
}

#[test]
fn a_reply_ends_at_its_done_marker_though_the_connection_stays_open() {
    let body = (delta("x") + &stop() + DONE).replace('\n', "\r\n");
    let rig = Rig::first(move |_| Reply::raw([&body]).then_wait(&Gate::default()));
    assert_eq!(rig.batcher().call("submit_prompt", json!({"prompt": "a"}))["answer"], "x");
}

#[test]
fn the_space_after_data_is_optional() {
    assert_eq!(answer_from(&[(delta("x") + DONE).replace("data: ", "data:")]), "x");
}

#[test]
fn comments_are_skipped() {
    assert_eq!(answer_from(&[": waiting\n\n", "\n", &delta("x"), ": ping\n", &stop(), DONE]), "x");
}

#[test]
fn comments_do_not_extend_the_deadline() {
    let rig = Rig::new(|_| {
        let ping = |reply: Reply, _| reply.then_bytes(": waiting\n\n").then_pause(ms(50));
        (0..2000).fold(Reply::model(), ping)
    });
    let rig = rig.provider_config(json!({"timeoutMs": 300})).batching(json!({"maxAttempts": 1}));
    let task = rig.batcher().call("submit_prompt", json!({"prompt": "a"}));
    assert_mentions(assert_failed(&task, "provider_error"), &["timeoutMs"]);
}

#[test]
fn chunks_without_choices_or_a_delta_are_skipped() {
    let first = sse(&json!({"id": "", "choices": [], "prompt_filter_results": []}));
    let filter = sse(&json!({"choices": [{"index": 0, "content_filter_results": {}}]}));
    assert_eq!(answer_from(&[&first, &delta("x"), &filter, "data: null\n\n", &stop(), DONE]), "x");
}

#[test]
fn usage_beside_null_choices_is_recorded() {
    let usage =
        sse(&json!({"choices": null, "usage": {"prompt_tokens": 5, "completion_tokens": 2}}));
    let rig = Rig::first(move |_| Reply::raw([&delta("x"), &stop(), &usage, DONE]));
    let host = rig.batcher();
    assert_eq!(host.call("submit_prompt", json!({"prompt": "a"}))["answer"], "x");
    assert_eq!(rig.metrics(1)["total"]["total_tokens"], 7);
}

#[test]
fn a_finish_reason_or_a_done_marker_completes_a_reply() {
    assert_eq!(answer_from(&[delta("x"), stop()]), "x");
    assert_eq!(answer_from(&[&delta("x"), DONE]), "x");
}

#[test]
fn a_stream_that_just_ends_is_not_complete() {
    let rig = Rig::first(|_| Reply::text("half an ans").ending(Ending::Eof));
    assert_answered(&[rig.batcher().call("submit_prompt", json!({"prompt": "a"}))], &["a"]);
}

#[test]
fn reasoning_fields_are_not_part_of_the_answer() {
    let both = json!({"reasoning": "hm", "reasoning_content": "hm", "content": "x"});
    assert_eq!(answer_from(&[sse(&json!({"choices": [{"delta": both}]})), stop()]), "x");
}

#[test]
fn anthropic_thinking_and_unknown_events_are_skipped() {
    let rig = Rig::first(|_| {
        let delta = json!({"type": "thinking_delta", "thinking": "hm"});
        Reply::model()
            .then_event(json!({"type": "content_block_delta", "index": 0, "delta": delta}))
            .then_event(json!({"type": "something_new"}))
            .then_text("x")
    });
    let rig = rig.provider_config(json!({"kind": "anthropic"}));
    assert_eq!(rig.batcher().call("submit_prompt", json!({"prompt": "a"}))["answer"], "x");
}

#[test]
fn cumulative_usage_is_not_summed() {
    let rig = Rig::new(|_| Reply::text("x").usage(Usage { input: 40, output: 12 }))
        .provider_config(json!({"kind": "anthropic"}));
    let host = rig.batcher();
    host.call("submit_prompt", json!({"prompt": "a"}));
    assert_eq!(rig.metrics(1)["total"]["total_tokens"], 52);
}

#[test]
fn anthropic_cache_tokens_count_as_input() {
    let rig = Rig::new(|_| {
        let usage = json!({"input_tokens": 1, "cache_read_input_tokens": 30,
                           "cache_creation_input_tokens": 6, "output_tokens": 0});
        let stop = json!({"stop_reason": "end_turn"});
        Reply::events([json!({"type": "message_start", "message": {"usage": usage}})])
            .then_text("x")
            .then_event(
                json!({"type": "message_delta", "delta": stop, "usage": {"output_tokens": 3}}),
            )
            .then_event(json!({"type": "message_stop"}))
    });
    let rig = rig.provider_config(json!({"kind": "anthropic"}));
    let host = rig.batcher();
    host.call("submit_prompt", json!({"prompt": "a"}));
    assert_eq!(rig.metrics(1)["total"]["total_tokens"], 40);
}

#[test]
fn a_server_that_does_not_stream_is_understood() {
    let rig = Rig::first(|_| {
        let message = json!({"role": "assistant", "content": "Lima."});
        Reply::json(200, json!({"choices": [{"finish_reason": "stop", "message": message}]}))
    });
    assert_eq!(rig.batcher().call("submit_prompt", json!({"prompt": "a"}))["answer"], "Lima.");
}

#[test]
fn an_event_past_the_limit_fails_and_names_it() {
    let rig = Rig::new(|_| Reply::text("x".repeat(20_000)))
        .config(json!({"limits": {"maxEventBytes": 10_000}, "batching": {"maxAttempts": 1}}));
    let task = rig.batcher().call("submit_prompt", json!({"prompt": "a"}));
    assert_eq!(task["status"], "failed");
    assert_mentions(&task["error"].to_string(), &["maxEventBytes"]);
}
