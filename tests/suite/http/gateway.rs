//! The batcher as a server of the `llm-batch` protocol, and as another batcher's provider.

use llm_batcher_tests::*;
use serde_json::{Value, json};

use super::{ACME, ending, team};

/// A batcher whose provider is `server`.
fn client_of(server: &Served) -> Rig {
    let provider =
        json!({"kind": "llm-batch", "baseUrl": server.url(), "model": null, "apiKeyEnv": "TOKEN"});
    Rig::sound().provider_config(provider).env("TOKEN", ACME.unwrap())
}

fn of_type<'a>(events: &'a [Value], kind: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["type"] == kind).collect()
}

fn deltas(events: &[Value], id: &str) -> String {
    let own = of_type(events, "delta").into_iter().filter(|event| event["request_id"] == id);
    own.map(|event| event["text"].as_str().unwrap()).collect()
}

/// Reads events until one of this type has come `count` times.
fn read_until(reply: &mut Exchange, kind: &str, count: usize) -> Vec<Value> {
    let mut events = Vec::new();
    while of_type(&events, kind).len() < count {
        events.push(reply.next().expect("the reply goes on"));
    }
    events
}

#[test]
fn deltas_interleave_and_each_request_ends_when_it_is_done() {
    let (middle, end) = (Gate::default(), Gate::default());
    let gates = (middle.clone(), end.clone());
    let rig = Rig::new(move |request| {
        let gate = if request.prompt == "quick" { &gates.0 } else { &gates.1 };
        Reply::text(&request.prompt).then_wait(gate).then_text(" answer")
    });
    let server = Served::start(&rig);
    let mut reply = server.batch(None, &["slow", "quick"]);
    assert_eq!(reply.headers["content-type"], "text/event-stream");

    let mut events = read_until(&mut reply, "delta", 2);
    assert_eq!([deltas(&events, "slow"), deltas(&events, "quick")], ["slow", "quick"]);
    middle.open();
    events.extend(read_until(&mut reply, "complete", 1));
    end.open();
    events.extend(reply);
    for id in ["slow", "quick"] {
        assert_eq!(ending(&events, id)["response"]["text"], format!("{id} answer"));
        assert_eq!(deltas(&events, id), format!("{id} answer"));
    }
    assert_eq!(rig.provider.batch_sizes(), [1, 1]);
    // No limit is known, and none is made up.
    assert_eq!(events.last(), Some(&json!({"type": "credits", "credits": {}})));
}

#[test]
fn a_bad_request_fails_alone() {
    let rig = Rig::new(|request| match request.prompt.as_str() {
        "rude" => Reply::error(400, "content_filter", "no"),
        _ => Reply::sound(request),
    });
    let rig = rig.config(json!({"limits": {"maxPromptBytes": 100}}));
    let server = Served::start(&rig);
    let requests = json!([
        {"request_id": "blank", "prompt": " "},
        {"request_id": "none"},
        {"request_id": "long", "prompt": "x".repeat(101)},
        {"request_id": "rude", "prompt": "rude"},
        {"request_id": "whole", "prompt": "fine", "stream": false},
        {"request_id": 7, "prompt": "seven"},
    ]);
    let events: Vec<Value> = server.batch_of(None, requests).collect();
    let codes =
        ["blank", "none", "long", "rude"].map(|id| ending(&events, id)["error"]["code"].clone());
    assert_eq!(codes, ["invalid_request", "invalid_request", "too_large", "refused"]);
    assert_eq!(ending(&events, "whole")["response"]["text"], answer_to("fine"));
    assert_eq!(deltas(&events, "whole"), "");
    assert!(of_type(&events, "complete").iter().any(|event| event["request_id"] == 7));
}

#[test]
fn a_batch_whose_requests_cannot_be_told_apart_is_refused() {
    let rig = Rig::sound();
    let server = Served::start(&rig);
    for body in ["", "[]", "{", r#"{"requests": {}}"#, r#"{"requests": [7]}"#] {
        assert_mentions(
            &server.request("POST /llm/batch", &[], body).refused(400),
            &["request_id"],
        );
    }
    assert_mentions(&server.batch(None, &["same", "same"]).refused(400), &["same", "twice"]);
    assert_mentions(&server.batch(None, &prompts("p", 1001)).refused(400), &["1000"]);
    assert!(server.batch_of(None, json!([])).all(|event| event["type"] == "credits"));
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn hanging_up_cancels_what_runs_and_what_waits() {
    let (rig, _gate) = Rig::gated();
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let server = Served::start(&rig);
    let reply = server.batch(None, &["running", "queued"]);
    rig.provider.request(0);
    drop(reply);
    until("the provider is hung up on", || rig.provider.open() == 0);
    assert_eq!(server.session(None).call("get_status", json!({}))["pending"], 0);
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn credits_restate_the_scarcest_limit_behind_the_server() {
    let last_credits = |rig: Rig| {
        let server = Served::start(&rig);
        let events: Vec<Value> = server.batch(None, &["one", "two"]).collect();
        assert_eq!(events[0]["type"], "credits");
        events.last().unwrap()["credits"].clone()
    };
    let configured = last_credits(Rig::sound().provider_config(json!({"requestsPerMinute": 600})));
    assert_eq!(configured["refreshRate"], 10);
    assert!(configured["available"].as_f64() <= configured["max"].as_f64());
    assert!(configured["max"].as_f64() <= Some(10.0));

    let usage = Usage { input: 100, output: 400 };
    let limits = json!({"requestsPerMinute": 600, "tokensPerMinute": 60_000});
    let rig = Rig::new(move |request| Reply::sound(request).usage(usage)).provider_config(limits);
    assert_eq!(last_credits(rig)["refreshRate"], 2);

    let rig = Rig::new(|request| Reply::sound(request).header("x-ratelimit-limit-requests", 1200));
    assert_eq!(last_credits(rig)["refreshRate"], 20);
}

#[test]
fn two_batchers_behind_one_quota_draw_no_429() {
    let limit = Limit::of_requests(20.0);
    let upstream = Rig::new(move |request| match limit.take(1.0) {
        Ok(_) => Reply::sound(request),
        Err(_) => Reply::error(429, "rate_limit_exceeded", "slow down"),
    });
    let upstream = team(upstream).provider_config(json!({"requestsPerMinute": 1200}));
    let server = Served::start(&upstream);
    let clients = [client_of(&server), client_of(&server)];
    let jobs = clients.each_ref().map(|client| {
        let (host, prompts) = (client.batcher(), prompts(client.provider.url(), 45));
        (host.start("submit_prompts", json!({"prompts": prompts})), host, prompts)
    });
    for (call, host, prompts) in jobs {
        let list = host.finish(call);
        assert_answered(tasks(&list), &prompts);
        assert!(tasks(&list).iter().all(|task| task["attempts"] == 1), "{list}");
        let provider = host.call("get_status", json!({}))["providers"][0].take();
        assert!(provider["credits"]["credits"]["limit"].as_u64().unwrap() <= 20, "{provider}");
    }
    assert_eq!((upstream.provider.count(), upstream.provider.throttled()), (90, 0));
    assert_eq!(upstream.metrics(90)["companies"][0]["company"], "acme");
}

/// What a client batcher's caller gets when the first reply behind the server is `broken` off.
fn after_a_broken_reply(broken: &'static str, second: &'static str) -> (Value, Vec<Value>) {
    let upstream = team(Rig::new(move |request| match request.number {
        0 => Reply::text(broken).ending(Ending::Reset),
        _ => Reply::text(second),
    }));
    let server = Served::start(&upstream);
    let client = client_of(&server);
    let host = client.batcher();
    let call = host.start("submit_prompt", json!({"prompt": "Orders?", "stream": true}));
    (host.finish(call), host.take_events(call))
}

fn commands(events: &[Value]) -> Vec<&Value> {
    of_type(events, "command").into_iter().map(|event| &event["value"]).collect()
}

#[test]
fn a_retry_behind_the_server_never_splices_two_answers() {
    let answer = r#"{"do": "flee"}"#;
    // Followed by the second attempt, each of these would make a command that nobody gave.
    for broken in [r#"Well: {"then": "#, r#"{"do": "#, "Let me think"] {
        let (task, events) = after_a_broken_reply(broken, answer);
        assert_eq!(task["answer"], answer);
        assert_eq!(commands(&events), [&json!({"do": "flee"})]);
        let since_reset = events.rsplit(|event| event["type"] == "reset").next().unwrap();
        assert_eq!(column(since_reset, "text").concat(), answer);
    }
    let (task, events) = after_a_broken_reply(r#"{"do": "fight""#, "} is a brace");
    assert_eq!((&task["answer"], commands(&events)), (&json!("} is a brace"), vec![]));
}

#[test]
fn a_command_that_has_gone_out_is_never_followed_by_another_attempts() {
    let (task, events) = after_a_broken_reply(r#"{"do": "fight"} and"#, r#"{"do": "flee"}"#);
    assert_failed(&task, "interrupted");
    assert_eq!(commands(&events), [&json!({"do": "fight"})]);
}

#[test]
fn a_caller_that_acts_on_no_commands_gets_its_retry() {
    let broken = || Rig::first(|_| Reply::text(r#"{"do": "fight"} and"#).ending(Ending::Reset));
    let upstream = team(broken());
    let server = Served::start(&upstream);
    let client = client_of(&server);
    assert_answered(&[client.batcher().call("submit_prompt", json!({"prompt": "go"}))], &["go"]);

    let upstream = broken();
    let request = json!([{"request_id": "r", "prompt": "go", "stream": false}]);
    let events: Vec<Value> = Served::start(&upstream).batch_of(None, request).collect();
    assert_eq!(ending(&events, "r")["response"]["text"], answer_to("go"));
}

#[test]
fn a_client_batcher_is_told_of_a_wrong_token_and_of_a_spent_budget() {
    let upstream = team(Rig::sound()).config(json!({"companies": {"acme": {"dailyTokens": 1}}}));
    let server = Served::start(&upstream);
    let ask = |client: Rig| client.batcher().call("submit_prompt", json!({"prompt": "hello"}));
    let task = ask(client_of(&server).env("TOKEN", "wrong"));
    assert_mentions(assert_failed(&task, "provider_error"), &["401", "TOKEN"]);
    assert_mentions(assert_failed(&ask(client_of(&server)), "quota_exhausted"), &["dailyTokens"]);
}

#[test]
fn a_client_batcher_does_not_multiply_the_servers_attempts() {
    let upstream = team(Rig::new(|request| match request.prompt.as_str() {
        "cursed" => Reply::error(500, "server_error", "It broke."),
        "rude" => Reply::error(400, "content_filter", "Not that."),
        _ => Reply::sound(request),
    }));
    let upstream = upstream.batching(json!({"maxAttempts": 2}));
    let server = Served::start(&upstream);
    let client = client_of(&server);
    let list =
        client.batcher().call("submit_prompts", json!({"prompts": ["fine", "cursed", "rude"]}));
    assert_answered(&tasks(&list)[..1], &["fine"]);
    assert_mentions(assert_failed(&tasks(&list)[1], "provider_error"), &["It broke."]);
    assert_mentions(assert_failed(&tasks(&list)[2], "refused"), &["Not that."]);
    assert_eq!(upstream.provider.requests().iter().filter(|it| !it.is_probe()).count(), 1 + 2 + 1);
}

#[test]
fn system_and_max_tokens_reach_the_provider_from_a_request_or_its_batch() {
    let rig = Rig::sound();
    let server = Served::start(&rig);
    let requests = json!([
        {"request_id": 1, "prompt": "usual"},
        {"request_id": 2, "prompt": "own", "system": "Be long.", "max_tokens": 90},
        {"request_id": "bad", "prompt": "bad", "max_tokens": "many"},
    ]);
    let body = json!({"system": "Be brief.", "max_tokens": 40, "requests": requests});
    let events: Vec<_> = server.request("POST /llm/batch", &[], &body.to_string()).collect();

    assert_eq!(of_type(&events, "complete").len(), 2);
    assert_mentions(ending(&events, "bad")["error"]["message"].as_str().unwrap(), &["max_tokens"]);
    let sent = rig.provider.requests();
    let mut sent: Vec<_> =
        sent.iter().map(|it| (&*it.prompt, &*it.system, it.max_tokens())).collect();
    sent.sort();
    assert_eq!(sent, [("own", "Be long.", Some(90)), ("usual", "Be brief.", Some(40))]);
}
