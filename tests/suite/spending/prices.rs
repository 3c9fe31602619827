//! What vendors bill besides plain tokens at the list price. The figures are from their price lists.

use super::*;

const THOUSAND_EACH: Usage = Usage { input: 1_000, output: 1_000 };

/// Haiku 5.5: every token costs five times as much once the prompt passes 100,000.
fn haiku_bill(rig: &Rig) -> f64 {
    let cost = |request: &std::sync::Arc<Request>| {
        let Usage { input, output } = Reply::sound(request).usage_for(request).unwrap();
        (0.1 * input as f64 + 0.5 * output as f64) / 1e6 * if input > 100_000 { 5.0 } else { 1.0 }
    };
    rig.provider.requests().iter().map(cost).sum()
}

#[test]
fn a_batch_stays_below_a_price_step_and_a_longer_prompt_is_counted_and_capped_at_the_higher_price()
{
    let rig = listed(Rig::sound(), "claude-haiku-5-5");
    let host = rig.batcher();
    let documents: Vec<_> = (0..20).map(|n| text(n, 12_000)).collect();
    let list = host.call("submit_prompts", json!({"prompts": documents, "mode": "consolidate"}));
    assert_answered(tasks(&list), &documents);
    assert!(
        rig.provider.count() < 10
            && rig.provider.requests().iter().all(|it| it.input_tokens() <= 100_000)
    );
    assert_near(&list["savings"]["estimated_cost_usd"], haiku_bill(&rig), 0.001);

    rig.provider.take_requests();
    let books: Vec<_> = (0..4).map(|n| text(n, 110_000)).collect();
    let list = host.call("submit_prompts", json!({"prompts": books, "max_cost_usd": 0.15}));
    assert_eq!(list["counts"]["done"], 2);
    assert!(haiku_bill(&rig) <= 0.15);
    assert_near(&list["savings"]["estimated_cost_usd"], haiku_bill(&rig), 0.001);
}

#[test]
fn instructions_that_are_past_the_step_by_themselves_are_still_shared() {
    let price =
        json!({"input": 1, "output": 5, "step": {"aboveTokens": 500, "input": 2, "output": 10}});
    let rig = Rig::sound().provider_config(json!({"price": price, "maxConcurrent": 1}));
    let job = json!({"prompts": prompts("q", 21), "system": text("Rules:", 900)});
    let list = rig.batcher().call("submit_prompts", job);
    assert_eq!(rig.provider.batch_sizes(), [1, 10, 10]);
    assert_near(&list["savings"]["estimated_cost_usd"], 2.0 * bill(&rig), 0.001);
}

#[test]
fn all_that_a_reply_says_it_billed_is_counted_streamed_or_not() {
    let run = |kind: &str, model: Value, input: u64, output: u64| json!({"type": kind, "model": model, "input_tokens": input, "output_tokens": output});
    let own = run("message", Value::Null, 1_000, 1_000);
    let hour = json!({"cache_creation_input_tokens": 50_000, "cache_creation": {"ephemeral_1h_input_tokens": 50_000}});
    // Sonnet 5.6 is $2 and $10, Opus 5.6 $4 and $20, gpt-6-sol $2 and $10. So the plain usage costs $0.012.
    for (model, reported, usd) in [
        (
            "claude-sonnet-5-6",
            json!({"usage": {"iterations": [run("compaction", Value::Null, 90_000, 3_000), own]}}),
            0.222,
        ),
        (
            "claude-sonnet-5-6",
            json!({"usage": {"iterations": [own, run("advisor_message", json!("claude-opus-5-6"), 20_000, 5_000)]}}),
            0.192,
        ),
        (
            "claude-sonnet-5-6",
            json!({"usage": {"server_tool_use": {"web_search_requests": 500}}}),
            5.012,
        ),
        ("claude-sonnet-5-6", json!({"usage": hour}), 0.212),
        ("claude-opus-5-6", json!({"usage": {"speed": "fast"}}), 0.048),
        ("gpt-6-sol", json!({"service_tier": "priority"}), 0.024),
        ("gpt-6.2-sol", json!({"service_tier": "ultrafast"}), 0.072),
        ("gpt-6-sol", json!({"usage": {"cost": 0.5}}), 0.5),
        (
            "unlisted",
            json!({"usage": {"cost": 0.01, "is_byok": true, "cost_details": {"upstream_inference_cost": 0.2}}}),
            0.21,
        ),
    ] {
        let more = reported.clone();
        let rig = listed(
            Rig::new(move |it| Reply::sound(it).usage(THOUSAND_EACH).reporting(more.clone())),
            model,
        );
        let server = Served::start(&rig);
        let route = if model.starts_with("claude") { "messages" } else { "chat/completions" };
        Exchange::read(send(&server, route, "a", json!({}))).with_status(200);
        assert_near(&spent(&server), usd, 0.001);
        let list = server.session(None).call("submit_prompts", json!({"prompts": ["b"]}));
        assert_near(&list["savings"]["estimated_cost_usd"], usd, 0.001);
        assert_eq!(list["savings"]["estimated_savings_usd"], 0.0, "{reported}");
    }
}

#[test]
fn the_tools_of_a_response_are_counted() {
    let rig = Rig::new(|_| {
        let tools = json!({"web_search": {"num_requests": 3}, "image_gen": {"input_tokens": 0, "output_tokens": 4_000}});
        Reply::json(
            200,
            json!({"status": "completed", "output": [{"type": "file_search_call"}], "tool_usage": tools,
            "usage": {"input_tokens": 1_000, "output_tokens": 1_000}}),
        )
    });
    let rig = priced(rig).provider_config(json!({"responsesApi": true}));
    let server = Served::start(&rig);
    server
        .request("POST /v1/responses", &[], r#"{"model": "default", "input": "a"}"#)
        .with_status(200);
    assert_near(&spent(&server), 0.006 + 0.03 + 0.0025 + 0.16, 0.001);
}

#[test]
fn a_projects_default_tier_counts_against_a_cap_and_a_budget() {
    for is_capped in [true, false] {
        let rig = Rig::new(|it| {
            Reply::sound(it).reporting(json!({"service_tier": "priority"})).after(ms(200))
        });
        let rig = with_budget(priced(rig), if is_capped { 1.0 } else { 0.03 });
        let documents: Vec<_> = (0..40).map(|n| text(n, 2_000)).collect();
        let job = json!({"prompts": documents, "mode": "separate", "max_tokens": 10, "max_cost_usd": is_capped.then_some(0.03)});
        let list = rig.batcher().call("submit_prompts", job);
        assert!((0.024..=0.03).contains(&(2.0 * bill(&rig))), "{}", 2.0 * bill(&rig));
        assert_near(&list["savings"]["estimated_cost_usd"], 2.0 * bill(&rig), 0.001);
    }
}

#[test]
fn an_embedding_model_has_a_price_and_so_can_have_a_budget() {
    let rig = Rig::new(|_| {
        Reply::json(
            200,
            json!({"data": [], "usage": {"prompt_tokens": 5_000, "total_tokens": 5_000}}),
        )
    });
    let rig = with_budget(listed(rig, "text-embedding-3-small"), 1.0);
    let server = Served::start(&rig);
    server
        .request("POST /v1/embeddings", &[], r#"{"model": "default", "input": "a"}"#)
        .with_status(200);
    assert_near(&spent(&server), 0.0001, 0.001);
}

#[test]
fn auto_waits_for_the_request_limit_rather_than_batch_at_a_loss_and_says_what_batches_would_change()
{
    let limited = || Rig::new(|request| Reply::sound(request).request_limit(500, 499, "120ms"));
    let (rig, questions) = (priced(limited()), prompts("question", 20));
    let host = rig.batcher();
    host.call("submit_prompt", json!({"prompt": "shows the limit"}));
    let forecast = host.call("submit_prompts", json!({"prompts": questions, "dry_run": true}));
    let list = host.call("submit_prompts", json!({"prompts": questions}));
    assert_eq!((rig.provider.count(), &forecast["requests"]), (21, &json!(20)));
    for said in [&list["warnings"][0], &forecast["consolidate"]] {
        assert_mentions(said.as_str().unwrap(), &["`consolidate`", "sooner", "$"]);
    }

    for (rig, group) in [(priced(limited()), Some("g")), (limited(), None)] {
        let host = rig.batcher();
        host.call("submit_prompt", json!({"prompt": "shows the limit"}));
        host.call(
            "submit_prompts",
            json!({"prompts": questions, "mode": "auto", "group": group, "wait_ms": 30_000}),
        );
        assert_eq!(rig.provider.batch_sizes(), [1, 10, 10]);
    }
}
