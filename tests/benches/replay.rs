//! The bills of cheaper plans, where a scripted provider gives back the labels of public sets. The argument is the folder
//! that holds those, as `docs/benchmarks.md` describes them; further ones choose jobs by words of their names.

use std::path::Path;

use llm_batcher_tests::LabelSet;
use serde_json::{Value, json};

const RUNS: usize = 3;
const YES: [&str; 4] = ["translate", "balance", "recipe", "traffic"];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let Some((folder, wanted)) = arguments.split_first() else {
        return println!("Give the folder of the sets: cargo bench --bench replay -- FOLDER");
    };
    let read = |name: &str, columns: [&str; 2], times: usize| {
        read(&Path::new(folder).join(name), columns, times)
    };
    let domains = read("clinc.csv", ["domain"; 2], 1);
    let mut some = domains.clone();
    for column in [&mut some.texts, &mut some.labels, &mut some.cheaper] {
        *column = column.iter().step_by(2).take(11_000).cloned().collect();
    }
    let mut rare = read("clinc.csv", ["intent"; 2], 1);
    for label in rare.labels.iter_mut().chain(&mut rare.cheaper) {
        *label = if YES.contains(&label.as_str()) { "yes" } else { "no" }.into();
    }
    let noisy = read("banking77-gpt4.csv", ["gpt4"; 2], 1);
    let [finance, policy] = ["finance", "policy"]
        .map(|it| read(&format!("{it}-models.csv"), ["gpt5", "gpt5_mini"], 10));
    let (learn, cheaper) = (json!({"learn": true}), json!({"cheaper": ["mini"]}));

    println!(
        "| Set | Options | Bills | Claimed saving, less the true | By the own model | Same as alone | Rarest label found |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");
    for (name, set, options) in [
        ("CLINC150 by domain, 11,000 rows", &some, &json!({})),
        ("CLINC150 by domain", &domains, &learn),
        ("BANKING77", &read("banking77.csv", ["intent"; 2], 1), &learn),
        ("CLINC150 as yes or no", &rare, &learn),
        ("BANKING77 by GPT-4", &noisy, &json!({})),
        ("BANKING77 by GPT-4", &noisy, &learn),
        ("Finance", &finance, &json!({})),
        ("Finance", &finance, &cheaper),
        ("Policy", &policy, &json!({})),
        ("Policy", &policy, &cheaper),
    ] {
        if wanted.is_empty() || wanted.iter().any(|word| name.contains(word)) {
            report(name, set, options);
        }
    }
    if wanted.is_empty() || wanted.iter().any(|word| word == "review") {
        review(&read("banking77-gpt4.csv", ["gpt4", "intent"], 1));
    }
}

/// How many of 400 marked rows are truly wrong. The `set` has the true labels in place of a cheaper model's.
fn review(set: &LabelSet) {
    let replay = set.clone().replay();
    let job = replay.job(json!({}));
    let choices: Vec<&str> =
        job["choices"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    replay.rig.write("in.json", job["prompts"].to_string());
    let flags = [
        "in.json",
        "--system",
        job["system"].as_str().unwrap(),
        "--choices",
        &choices.join(","),
        "--review",
        "400",
    ];
    let rows = replay.rig.run_rows(&flags).expect_code(0).json_lines();
    let wrong: Vec<&Value> = rows
        .iter()
        .zip(&set.cheaper)
        .filter(|(row, truth)| row["answer"] != **truth)
        .map(|it| it.0)
        .collect();
    let marked = wrong.iter().filter(|row| row["review"].is_string()).count();
    println!("\nOf 400 marked rows, {marked} are wrong; of all {}, {}.", rows.len(), wrong.len());
}

/// The `columns` are those of the own model and of the cheaper one.
fn read(file: &Path, columns: [&str; 2], times: usize) -> LabelSet {
    let mut reader = csv::Reader::from_path(file).unwrap();
    let header = reader.headers().unwrap().clone();
    let rows: Vec<csv::StringRecord> = reader.records().map(Result::unwrap).collect();
    let column = |name: &str| {
        let at = header.iter().position(|it| it == name).unwrap();
        rows.iter().cycle().take(times * rows.len()).map(|row| row[at].to_owned()).collect()
    };
    LabelSet { texts: column("text"), labels: column(columns[0]), cheaper: column(columns[1]) }
}

fn report(name: &str, set: &LabelSet, options: &Value) {
    let alone = set.usd_alone();
    let count = |label: &&String| set.labels.iter().filter(|other| other == label).count();
    let rarest = set
        .labels
        .iter()
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .min_by_key(count)
        .unwrap();
    let run = || {
        let replay = set.clone().replay();
        let (list, tasks) = replay.run(options.clone());
        let claimed = list["savings"]["estimated_savings_usd"].as_f64().unwrap();
        let by_others =
            tasks.iter().filter(|it| it["answered_by"].as_str().is_some_and(|it| it != "scripted"));
        [
            replay.usd() / alone,
            (claimed + replay.usd()) / alone - 1.0,
            1.0 - by_others.count() as f64 / tasks.len() as f64,
            replay.share_right(&tasks, |_| true),
            replay.share_right(&tasks, |label| label == rarest),
        ]
    };
    let runs: Vec<[f64; 5]> = std::iter::repeat_with(run).take(RUNS).collect();
    let cell = |at: usize| {
        runs.iter().map(|run| format!("{:.1}", 100.0 * run[at])).collect::<Vec<_>>().join(", ")
    };
    println!("| {name} | {options} | {} |", [0, 1, 2, 3, 4].map(cell).join(" | "));
}
