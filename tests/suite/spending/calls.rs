//! Calls of `/v1` whose cost their text does not show.

use super::*;

/// A model that never stops by itself, in each of its choices.
fn rambling(request: &Request) -> Reply {
    let output = request.max_tokens().unwrap_or(128_000) * request.body["n"].as_u64().unwrap_or(1);
    Reply::text("On and on").usage(Usage { input: request.input_tokens(), output }).after(ms(100))
}

#[test]
fn calls_without_a_cap_or_with_several_choices_keep_to_the_budget() {
    for more in [
        json!({}),
        json!({"n": 8}),
        json!({"n": 8, "max_tokens": 2_000}),
        json!({"service_tier": "priority"}),
    ] {
        for (setting, budget, tokens) in
            [("dailyUsd", json!(0.25), 50_000), ("dailyTokens", json!(50_000), 50_000)]
        {
            let rig = priced(Rig::new(rambling))
                .config(json!({"companies": {"default": {setting: budget}}}));
            let server = Served::start(&rig);
            let calls: Vec<_> =
                (0..12).map(|n| chat(&server, format!("q{n}"), more.clone())).collect();
            let statuses: Vec<_> =
                calls.into_iter().map(|call| Exchange::read(call).status).collect();

            let most = if setting == "dailyUsd" && more["service_tier"].is_string() {
                tokens / 2
            } else {
                tokens
            };
            assert!(
                (most * 9 / 10..=most + 10).contains(&rig.provider.tokens()),
                "{more} {setting}: {}",
                rig.provider.tokens()
            );
            assert!(statuses.contains(&429) && statuses.iter().all(|it| [200, 429].contains(it)));
        }
    }
}

#[test]
fn a_call_stays_without_a_cap_while_the_budget_is_far_away() {
    let rig = with_budget(priced(Rig::sound()), 100.0);
    Exchange::read(chat(&Served::start(&rig), "a", json!({}))).with_status(200);
    assert_eq!(rig.provider.request(0).max_tokens(), None);
}

#[test]
fn a_cap_in_extra_body_is_the_one_that_must_fit() {
    let rig =
        priced(Rig::new(rambling)).provider_config(json!({"extraBody": {"max_tokens": 4_000}}));
    rig.batcher()
        .call("submit_prompts", json!({"prompts": prompts("q", 20), "max_cost_usd": 0.07}));
    assert!((2..=3).contains(&rig.provider.count()), "at $0.02 each");
}

#[test]
fn documents_and_searches_go_one_at_a_time_near_the_budget_and_together_far_from_it() {
    let pdf =
        json!([{"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERg=="}}]);
    for (content, more) in [
        (pdf, json!({"max_tokens": 10})),
        (json!("news"), json!({"max_tokens": 10, "web_search_options": {}})),
    ] {
        for (budget, answered, at_once) in [(0.05, 1, 1), (1_000.0, 8, 8)] {
            let gate = Gate::default();
            let held = gate.clone();
            let rig = Rig::new(move |_| {
                Reply::text("ok").usage(Usage { input: 100_000, output: 1 }).behind(&held)
            });
            let rig = with_budget(priced(rig), budget);
            let server = Served::start(&rig);
            let calls: Vec<_> =
                (0..8).map(|_| chat(&server, content.clone(), more.clone())).collect();
            until("all have come", || {
                status(&server)["pending"] == 8 && rig.provider.open() == at_once
            });
            gate.open();
            let statuses = calls.into_iter().map(|call| Exchange::read(call).status);
            assert_eq!(
                (statuses.filter(|it| *it == 200).count(), rig.provider.count()),
                (answered, answered)
            );
        }
    }
}

#[test]
fn a_picture_must_fit_at_the_most_that_it_can_take() {
    let picture =
        json!([{"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}]);
    for (tokens, status) in [(4_000, 429), (5_000, 200)] {
        let rig = listed(Rig::sound(), "claude-haiku-5-5")
            .config(json!({"companies": {"default": {"dailyTokens": tokens}}}));
        Exchange::read(send(
            &Served::start(&rig),
            "messages",
            picture.clone(),
            json!({"max_tokens": 10}),
        ))
        .with_status(status);
    }
}
