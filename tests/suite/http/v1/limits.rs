//! Rate limits, priorities, budgets and companies hold for these calls as for all others.

use super::super::{ACME, GLOBEX, team};
use super::*;

#[test]
fn three_clients_at_three_times_the_limit_see_no_error_and_draw_no_429() {
    const PER_SECOND: u64 = 20;
    let limit = Limit::of_requests(PER_SECOND as f64);
    let rig = Rig::new(move |request| match limit.take(1.0) {
        Ok(_) => Reply::sound(request),
        Err(_) => Reply::error(429, "rate_limit_exceeded", "Slow down."),
    });
    let rig = rig.provider_config(json!({"requestsPerMinute": 60 * PER_SECOND}));
    let server = &Served::start(&rig);
    std::thread::scope(|scope| {
        for api in APIS {
            scope.spawn(move || {
                let send = |prompt: String| {
                    std::thread::sleep(ms(1_000 / PER_SECOND));
                    (api.send(server, &[], &api.body("default", &prompt, json!({}))), prompt)
                };
                let sent: Vec<_> = prompts(api.route(), 40).into_iter().map(send).collect();
                for (socket, prompt) in sent {
                    assert_eq!(api.read(Exchange::read(socket)).text, answer_to(&prompt));
                }
            });
        }
    });
    assert_eq!((rig.provider.count(), rig.provider.throttled()), (120, 0));
}

#[test]
fn a_call_goes_before_its_companys_bulk_job_unless_its_header_says_otherwise() {
    let (rig, gate) = Rig::gated();
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let server = Served::start(&rig);
    let bulk = json!({"prompts": prompts("bulk", 3), "mode": "separate", "wait_ms": 0});
    server.session(None).call("submit_prompts", bulk);
    let calls = [("patient", &[("X-Batcher-Priority", "1")][..]), ("usual", &[])].map(
        |(prompt, headers)| Chat.send(&server, headers, &Chat.body("default", prompt, json!({}))),
    );
    until_queued(&server, None, 5);
    gate.open();

    calls.into_iter().for_each(|call| drop(Chat.read(Exchange::read(call))));
    let order = rig.provider.texts();
    assert_eq!([&order[1], &order[4]], ["usual", "patient"]);
}

#[test]
fn a_waiting_stream_is_kept_alive_and_a_call_that_waits_too_long_is_told_why() {
    let (rig, gate) = Rig::gated();
    let rig = rig
        .provider_config(json!({"maxConcurrent": 1}))
        .config(json!({"limits": {"callWaitMs": 300}}));
    let server = Served::start(&rig);
    let body = Messages.body("default", "a", json!({"stream": true}));
    let first =
        Exchange::read(Messages.send(&server, &[("x-stainless-read-timeout", "0.3")], &body));

    let second = Chat.post(&server, &Chat.body("default", "b", json!({})));
    assert_eq!(
        (&*second.headers["retry-after"], &*second.headers["x-should-retry"]),
        ("10", "true")
    );
    assert_mentions(&second.refused(429), &["maxConcurrent", "callWaitMs"]);
    gate.open();
    let first = first.with_status(200).text();
    assert!(
        first.starts_with(": keep-alive\n\n: keep-alive") && first.contains(&answer_to("a")),
        "{first}"
    );
    assert_eq!(rig.provider.texts(), ["a"]);
}

#[test]
fn a_budget_caps_a_call_and_then_refuses_until_tomorrow() {
    for (setting, budget) in [("dailyTokens", json!(500)), ("dailyUsd", json!(0.0005))] {
        let rig = Rig::new(|request| Reply::text("word ".repeat(1_000)).reasoning(request, 0));
        let rig = rig.provider_config(json!({"price": {"input": 1, "output": 1}}));
        let rig = rig.config(json!({"companies": {"default": {setting: budget}}}));
        let server = Served::start(&rig);

        assert_eq!(Chat.ask(&server, "default", "a", json!({})).finish, "length");
        let refused = Chat.post(&server, &Chat.body("default", "b", json!({})));
        assert!(refused.headers["retry-after"].parse::<u32>().unwrap() <= 86_400);
        assert_mentions(&refused.refused(429), &[setting]);
        assert!(rig.provider.count() == 1 && rig.provider.tokens() <= 500);
    }
}

#[test]
fn companies_share_neither_prompts_nor_replies_and_their_tokens_go_no_further() {
    let rig = team(grouped(Rig::sound(), 2));
    let server = Served::start(&rig);
    let bearer = format!("Bearer {}", ACME.unwrap());
    let (acme, globex) = (("Authorization", &*bearer), ("x-api-key", GLOBEX.unwrap()));
    let body = |prompt| Chat.body("g", prompt, json!({}));
    for stranger in [&[][..], &[("x-api-key", "guess")]] {
        Exchange::read(Chat.send(&server, stranger, &body("a"))).refused(401);
        server.request("GET /v1/models", stranger, "").refused(401);
    }

    let calls = [(acme, "acme 1"), (globex, "globex 1"), (acme, "acme 2"), (globex, "globex 2")];
    let sent = calls.map(|(token, prompt)| Chat.send(&server, &[token], &body(prompt)));
    let replies = sent.map(|socket| Exchange::read(socket).with_status(200));
    assert!(
        rig.provider.requests().iter().all(|it| it.tasks[0].text[..4] == it.tasks[1].text[..4])
    );
    let acmes = json!({"job_id": replies[0].headers["x-request-id"]});
    assert_answered(tasks(&server.session(ACME).call("get_results", acmes.clone())), &["acme 1"]);
    assert_mentions(&server.session(GLOBEX).refusal("get_results", acmes), &["not known"]);

    let lone = Chat.body("default", "secret", json!({}));
    for headers in [&[acme][..], &[globex, ("x-stainless-retry-count", "1")]] {
        Chat.read(Exchange::read(Chat.send(&server, headers, &lone)));
    }
    assert_eq!(rig.provider.count(), 4);
    assert!(rig.provider.requests().iter().all(|it| !format!("{it:?}").contains("-token-")));
}
