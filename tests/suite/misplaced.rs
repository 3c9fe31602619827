//! Text that a model writes under another task's ID, and strings that it copies wrongly.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const NAMES: [&str; 7] =
    ["Anna Meier", "Ben Roth", "Chloe Li", "Dev Patel", "Eva Novak", "Femi Obi", "Gus Berg"];
const CITIES: [&str; 5] = ["Lyon", "Oslo", "Porto", "Leeds", "Graz"];
const GOODS: [&str; 11] = [
    "kettle", "ladder", "pillow", "router", "blender", "carpet", "mirror", "candle", "helmet",
    "guitar", "wallet",
];

/// Its answer for a row, given the next row of the batch. Alone, that is the same row.
type Model = fn(usize, usize) -> String;

fn note(row: usize) -> String {
    let (name, city, goods) = (NAMES[row % 7], CITIES[row % 5], GOODS[row % 11]);
    format!(
        "Note {row}: {name} of {city} says that the {goods} of order K-{} came broken.",
        1_000 + 7 * row
    )
}

fn summary(row: usize) -> String {
    format!("The customer in {} received a damaged {}.", CITIES[row % 5], GOODS[row % 11])
}

fn extracted(row: usize) -> String {
    json!({"name": NAMES[row % 7], "code": format!("K-{}", 1_000 + 7 * row)}).to_string()
}

fn schema(fields: Value) -> Value {
    json!({"type": "object", "properties": fields})
}

/// Runs so many notes. Returns the list, and how many answers differ from the lone ones.
fn run(rows: usize, options: Value, answer: Model) -> (Rig, Value, usize) {
    let rig = Rig::new(move |request| {
        let rows: Vec<usize> = request.texts().iter().map(|text| row_of(text)).collect();
        Reply::each(request, |text| {
            let at = rows.iter().position(|row| *row == row_of(text)).unwrap();
            answer(rows[at], rows[(at + 1) % rows.len()])
        })
    });
    let (host, mut job) =
        (rig.batcher(), json!({"prompts": (0..rows).map(note).collect::<Vec<_>>()}));
    merge(&mut job, options);
    let list = host.call("submit_prompts", job);
    assert_eq!(list["counts"]["done"], rows, "{list}");
    let wrong = host
        .all_tasks(&list)
        .iter()
        .enumerate()
        .filter(|(row, task)| task["answer"] != answer(*row, *row))
        .count();
    (rig, list, wrong)
}

#[test]
fn no_answer_of_a_neighbour_is_done_and_such_batches_are_given_up() {
    let strings = schema(json!({"name": {"type": "string"}, "code": {"type": "string"}}));
    let with_boolean = schema(json!({"city": {"type": "string"}, "urgent": {"type": "boolean"}}));
    let cases: [(Value, Model); 4] = [
        (json!({}), |_, next| summary(next)),
        (json!({"schema": strings}), |_, next| extracted(next)),
        (json!({"schema": with_boolean}), |_, next| {
            json!({"city": CITIES[next % 5], "urgent": true}).to_string()
        }),
        (json!({"schema": with_boolean, "guarantee": 0.9}), |_, next| {
            json!({"city": CITIES[next % 5], "urgent": true}).to_string()
        }),
    ];
    for (options, answer) in cases {
        for rows in [2, 12, 300] {
            let (rig, list, wrong) = run(rows, options.clone(), answer);
            assert_eq!(wrong, 0, "{rows} rows of {options}");
            if rows == 300 {
                assert!(rig.provider.batch_sizes().iter().filter(|size| **size > 1).count() <= 10);
                assert_mentions(&list["warnings"].to_string(), &["another task", "go alone"]);
            }
        }
    }
}

#[test]
fn one_misplaced_answer_costs_one_request() {
    let (rig, list, wrong) =
        run(10, json!({}), |row, next| summary(if row == 4 { next } else { row }));
    assert_eq!(
        (wrong, rig.provider.batch_sizes(), &list["savings"]["requests_saved"]),
        (0, vec![10, 1], &json!(8))
    );
}

#[test]
fn sound_summaries_and_translations_draw_no_doubt() {
    let translated = |row, _| {
        format!("Selon {}, la commande K-{} est arrivée cassée.", NAMES[row % 7], 1_000 + 7 * row)
    };
    for answer in [|row, _| summary(row), translated] {
        assert_eq!(run(300, json!({}), answer).0.provider.count(), 30);
    }
}

#[test]
fn a_schema_of_free_text_takes_no_test_and_claims_nothing() {
    let options = json!({"schema": schema(json!({"summary": {"type": "string"}}))});
    let (rig, list, _) = run(300, options, |row, _| json!({"summary": summary(row)}).to_string());
    assert!(rig.provider.count() <= 39, "{}", rig.provider.count());
    assert_eq!(list["audit"], Value::Null);
    assert_mentions(list["trust"].as_str().unwrap(), &["free text"]);
}

#[test]
fn strings_that_are_copied_wrongly_are_found_by_asking_alone() {
    let options = json!({"schema": schema(json!({"name": {"type": "string"}}))});
    let misspelt = |row: usize, next| {
        let name = NAMES[row % 7];
        json!({"name": if row == next { name.into() } else { name.replace(['a', 'e', 'i'], "y") }})
            .to_string()
    };
    assert_eq!(run(60, options, misspelt).2, 0);
}

#[test]
fn a_field_that_is_mostly_empty_keeps_the_floor_on() {
    let fields = json!({"summary": {"type": "string"}, "flags": {"type": "array", "items": {"enum": ["fraud"]}}});
    let (_, list, _) = run(100, json!({"schema": schema(fields)}), |row, _| {
        json!({"summary": summary(row), "flags": []}).to_string()
    });
    assert_mentions(list["trust"].as_str().unwrap(), &["95% confidence", "in `flags` ("]);
}

#[test]
fn a_claim_names_the_fields_that_it_covers_and_forgives_case_and_wording() {
    let fields = json!({"city": {"type": "string"}, "urgent": {"type": "boolean"}, "summary": {"type": "string"}});
    let (_, list, _) =
        run(300, json!({"schema": schema(fields), "guarantee": 0.9}), |row, next| {
            let (city, summary) = match row == next {
                true => (CITIES[row % 5].into(), summary(row)),
                false => {
                    (CITIES[row % 5].to_uppercase(), format!("A {} was damaged.", GOODS[row % 11]))
                }
            };
            json!({"city": city, "urgent": false, "summary": summary}).to_string()
        });
    assert_eq!(
        (&list["guarantee"]["status"], &list["audit"]["agreed"]),
        (&json!("certified"), &list["audit"]["checked"])
    );
    let message = list["guarantee"]["message"].as_str().unwrap();
    assert!(
        message.contains("in `city` and `urgent`") && !message.contains("summary"),
        "{message}"
    );
}
