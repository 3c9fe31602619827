//! Calls whose provider has a fallback.

use super::*;
use crate::fallback::{TROUBLES, with_spare};

#[test]
fn a_fallback_of_either_dialect_answers_every_kind_of_call_and_is_named() {
    for (trouble, kind) in TROUBLES.into_iter().zip(KINDS.into_iter().cycle()) {
        let (rig, spare) = with_spare(Rig::new(trouble), Reply::sound);
        let rig = grouped(rig, 1).config(json!({"providers": {"spare": {"kind": kind}}}));
        let server = Served::start(&rig);
        for ((api, more), model) in ways().flat_map(|way| [(way.clone(), "default"), (way, "g")]) {
            assert_eq!(
                api.ask(&server, model, "a", more.clone()).text,
                answer_to("a"),
                "{api:?} {model}"
            );
            assert_mentions(
                &api.post(&server, &api.body(model, "b", more)).text(),
                // A reply that passes through has the provider's own word, which is the script's.
                &[r#""model":"reserve"|"model":"scripted""#],
            );
        }
        assert_eq!(spare.count(), 24);
    }
}

#[test]
fn a_groups_conversation_and_a_schema_reach_a_fallback_of_the_other_dialect() {
    let (rig, spare) =
        with_spare(Rig::new(TROUBLES[1]), |request| Reply::each(request, |_| r#"{"n":1}"#.into()));
    let rig = grouped(rig, 1).config(json!({"providers": {"spare": {"kind": "anthropic"}}}));
    let server = Served::start(&rig);
    let messages =
        json!([{"role": "system", "content": "Count."}, {"role": "user", "content": "a"}]);
    for model in ["default", "g"] {
        let more = json!({"messages": messages, "response_format": {"type": "json_object"}, "max_tokens": 77});
        assert_eq!(Chat.ask(&server, model, "a", more).text, r#"{"n":1}"#);
    }
    for request in spare.requests() {
        assert_eq!(
            (request.system.starts_with("Count."), request.texts(), request.max_tokens()),
            (true, vec!["a".into()], Some(77))
        );
    }
    assert!(!rig.stored("batcher.db").contains(r#""system":"Count."#));
}

#[test]
fn a_fallback_gets_no_setting_that_its_vendor_refuses() {
    let ((rig, claude), third) =
        (with_spare(Rig::new(TROUBLES[1]), Reply::sound), Provider::start(Reply::sound));
    let more = json!({
        "spare": {"kind": "anthropic", "fallback": ["third"]},
        "third": {"baseUrl": third.url(), "model": "last"},
    });
    let rig = rig.config(json!({"providers": more}));
    let server = Served::start(&rig);
    Chat.ask(&server, "default", "a", json!({"temperature": 1.5}));
    Chat.ask(&server, "default", "b", json!({"temperature": 0.7, "top_p": 1}));
    assert_eq!((third.texts(), claude.texts()), (vec!["a".into()], vec!["b".into()]));
    assert!(claude.request(0).body["top_p"].is_null());
}

#[test]
fn calls_return_when_the_provider_recovers() {
    let (rig, spare) = with_spare(Rig::sound(), Reply::sound);
    let server = Served::start(&rig);
    let is_of_spare = || {
        let before = spare.count();
        Chat.ask(&server, "default", "a", json!({}));
        spare.count() > before
    };
    assert!(!is_of_spare());
    rig.provider.go_down();
    assert!(is_of_spare());
    rig.provider.come_back();
    until("the provider answers again", || !is_of_spare());
}

#[test]
fn a_reply_that_has_begun_a_bad_request_and_an_embedding_stay() {
    let rig = Rig::new(|request| match request.prompt.as_str() {
        "broken" => Reply::text("The start").then_pause(ms(200)).ending(Ending::Reset),
        "bad" => Reply::error(400, "invalid_request_error", "Bad."),
        _ => TROUBLES[1](request),
    });
    let (rig, spare) = with_spare(rig, Reply::sound);
    let server = Served::start(&rig);
    let stream =
        Chat.post(&server, &Chat.body("default", "broken", json!({"stream": true}))).text();
    assert_mentions(&stream, &["The start", "broke off"]);
    Chat.post(&server, &Chat.body("default", "bad", json!({}))).refused(400);
    assert_ne!(
        server.request("POST /v1/embeddings", &[], r#"{"model": "default", "input": "a"}"#).status,
        200
    );
    assert_eq!(spare.count(), 0);
}
