//! The provider's `temperature` is a default, and must not be why a call is refused.

use super::*;

fn refusing_it(kind: &str, model: &str) -> Rig {
    let rig = Rig::new(|request| match request.body.get("temperature") {
        Some(_) => Reply::error(
            400,
            "invalid_request_error",
            "`temperature` is deprecated for this model.",
        ),
        None => Reply::sound(request),
    });
    rig.provider_config(json!({"kind": kind, "model": model, "temperature": 0.2}))
        .config(json!({"groups": {"g": {}}}))
}

#[test]
fn it_is_left_out_where_a_vendor_is_known_to_refuse_it() {
    for (api, model, header, more) in [
        (Messages, "default", "2026-10-21", json!({})),
        (Messages, "default", "2023-06-01", json!({"thinking": {"type": "adaptive"}})),
        (Chat, "default", "", json!({"reasoning_effort": "low"})),
        (Chat, "g", "", json!({"reasoning_effort": "low"})),
    ] {
        let rig = if api == Chat {
            refusing_it("openai", "gpt-6-luna")
        } else {
            refusing_it("anthropic", "claude-haiku-5-5")
        };
        let server = Served::start(&rig);
        api.read(Exchange::read(api.send(
            &server,
            &[("anthropic-version", header)],
            &api.body(model, "a", more),
        )));
        assert_eq!(rig.provider.count(), 1);
    }
}

#[test]
fn elsewhere_one_refusal_teaches_that_but_a_callers_own_and_a_jobs_stay() {
    for model in ["default", "g"] {
        let rig = refusing_it("anthropic", "claude-sonnet-5-6");
        let server = Served::start(&rig);
        for prompt in ["What is the temperature?", "b"] {
            assert_eq!(Messages.ask(&server, model, prompt, json!({})).text, answer_to(prompt));
        }
        assert_eq!(rig.provider.count(), 3);
        Messages.post(&server, &Messages.body(model, "c", json!({"temperature": 1}))).refused(400);
        assert_failed(
            &server.session(None).call("submit_prompt", json!({"prompt": "d"})),
            "provider_error",
        );
    }
}
