//! Fields that do not invent: nulls, dates and quotes.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const FIELDS: [&str; 3] = ["name:quote", "total:number", "due:date"];

#[test]
fn any_field_but_a_choice_may_be_null_and_its_cell_is_then_empty() {
    let forms =
        ["a", "b:number", "c:integer", "d:yes-no", "e:date", "f:quote", "g:many=x,y", "h=x,y"];
    for (choice, code) in [(json!("x"), 0), (Value::Null, 1)] {
        let answer = json!({"a": null, "b": null, "c": null, "d": null, "e": null, "f": null, "g": null, "h": choice});
        let rig = Rig::new(move |request| Reply::each(request, |_| answer.to_string()));
        rig.write("in.txt", "a");
        rig.run_rows(
            &[&["in.txt", "-o", "out.csv"][..], &forms.map(|it| ["--field", it]).concat()].concat(),
        )
        .expect_code(code);
        assert_eq!(rig.read("out.csv").ends_with(",done,,,,,,,,,x\r\n"), code == 0);
    }
}

#[test]
fn a_quote_or_a_date_that_is_made_up_is_asked_again_and_then_fails() {
    for (name, due, fault) in [
        ("ANNA  meier", "2026-02-28", None),
        ("Anna Mayer", "2026-02-28", Some("`name`")),
        ("Jo Example", "2026-02-28", Some("`name`")),
        ("Al Sample", "2026-02-28", Some("`name`")),
        ("Anna Meier", "2026-02-30", Some("`due`")),
        ("Anna Meier", "20260228", Some("`due`")),
    ] {
        let answer = json!({"name": name, "total": 1, "due": due});
        let rig = Rig::new(move |request| Reply::each(request, |_| answer.to_string()));
        let template = r#"As in {"name": "Jo Example"} or {{ vars.like }}: {% if 0 %}Anna Meier?{% endif %}{{ item.text[:99] }}"#;
        let job = json!({"items": [{"text": "From Anna\nMeier"}], "template": template, "vars": {"like": "Al Sample"}, "fields": FIELDS});
        let job = rig.batcher().call("submit_prompts", job);
        let Some(fault) = fault else {
            assert_eq!(tasks(&job)[0]["status"], "done");
            continue;
        };
        assert_mentions(assert_failed(&tasks(&job)[0], "invalid_answer"), &[fault]);
        assert_mentions(&rig.provider.request(1).system, &["rejected", fault]);
    }
}

#[test]
fn ten_rows_of_three_such_fields_share_a_request_at_anthropic() {
    let vendor = Vendor::new(Tokenizer::Length, 1_024);
    let rig = Rig::new(move |request| {
        let unions =
            if request.schema().is_some() { FIELDS.len() * request.tasks.len() } else { 0 };
        match unions > 16 {
            true => Reply::error(
                400,
                "invalid_request_error",
                "Schemas contains too many parameters with union types (limit: 16)",
            ),
            false => vendor.reply(request, |text| {
                json!({"name": text, "total": null, "due": null}).to_string()
            }),
        }
    });
    let rig = rig.provider_config(Vendor::settings(Wire::Anthropic));
    let job = json!({"prompts": prompts("row", 10), "fields": FIELDS, "mode": "consolidate"});
    assert_eq!(rig.batcher().call("submit_prompts", job)["counts"]["done"], 10);
    assert_eq!(
        rig.provider.batch_sizes().into_iter().filter(|size| *size > 1).collect::<Vec<_>>(),
        [10]
    );
}

#[test]
fn batched_dates_that_differ_from_lone_ones_are_found_out() {
    let due = |request: &Request| json!({"due": if request.is_lone() { "2026-03-01" } else { "2026-04-02" }});
    let rig = Rig::new(move |request| Reply::each(request, |_| due(request).to_string()));
    let job = rig.batcher().call(
        "submit_prompts",
        json!({"prompts": prompts("Due on the first of March", 40), "fields": ["due:date"]}),
    );
    assert_eq!(column(tasks(&job), "answer"), [r#"{"due":"2026-03-01"}"#; 40]);
}
