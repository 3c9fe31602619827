//! The manual agrees with the programs, and with itself. `UPDATE_DOCS=1` writes the reference anew.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use llm_batcher_tests::*;
use serde_json::{Value, json};

const PREFACE: &str = "# Reference

This page is generated from the programs' own help. The settings are in [configuration.md](configuration.md), and other
commands have `--help`.
";

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(page: impl AsRef<Path>) -> String {
    std::fs::read_to_string(repository().join(page)).unwrap()
}

fn row(name: &str, meaning: &str) -> String {
    format!("| `{name}` | {meaning} |\n").replace("JSON|FILE", r"JSON\|FILE")
}

/// In the help, a flag's line is followed by one with its meaning.
fn flags(help: &str) -> String {
    let lines: Vec<&str> =
        help.split_once("Options:\n").unwrap().1.lines().map(str::trim).collect();
    let flags = lines.chunks(2).filter(|flag| !flag[0].ends_with("--help"));
    let rows = flags.map(|flag| row(flag[0], flag[1].split(" [env:").next().unwrap()));
    format!("\n## Flags of `run`\n\n| Flag | Meaning |\n|---|---|\n{}", rows.collect::<String>())
}

/// An argument is explained only where its meaning first comes.
fn tool(tool: &Value, earlier: &str) -> String {
    let (mut rows, mut others) = (String::new(), Vec::new());
    for (name, schema) in tool["inputSchema"]["properties"].as_object().into_iter().flatten() {
        match schema["description"].as_str().filter(|meaning| !earlier.contains(meaning)) {
            Some(meaning) => rows += &row(name, meaning),
            None => others.push(format!("`{name}`")),
        }
    }
    let [name, description] = ["name", "description"].map(|key| tool[key].as_str().unwrap());
    let mut text = format!("\n### `{name}`\n\n{description}\n");
    if !rows.is_empty() {
        text += &format!("\n| Argument | Meaning |\n|---|---|\n{rows}");
    }
    if !others.is_empty() {
        let also = if rows.is_empty() { "" } else { "also " };
        text += &format!("\nIt {also}takes {}.\n", others.join(", "));
    }
    text
}

#[test]
fn the_reference_is_what_the_programs_say() {
    let rig = Rig::sound();
    let mut page = PREFACE.to_owned() + &flags(&rig.run(Program::Batcher, &["run", "-h"]).stdout);
    for (title, host) in [("Tools", rig.batcher()), ("The monitor's tools", rig.monitor())] {
        page += &format!("\n## {title}\n");
        for listed in host.request("tools/list", json!({}))["tools"].as_array().unwrap() {
            page += &tool(listed, &page);
        }
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(repository().join("docs/reference.md"), &page).unwrap();
    }
    assert!(read("docs/reference.md") == page, "run this test with UPDATE_DOCS=1");
}

/// The refusal of an unknown key lists the known ones.
#[test]
fn every_setting_is_documented() {
    let pages = read("docs/configuration.md") + &read("docs/monitor.md");
    let unknown = json!({"unknown": 1});
    for config in [
        json!({"providers": {"other": unknown}}),
        json!({"companies": {"acme": unknown}}),
        json!({"batching": unknown}),
        json!({"limits": unknown}),
        json!({"timeline": unknown}),
    ] {
        let refusal = Rig::sound().config(config).run(Program::Batcher, &["check"]).stderr;
        let known = refusal.split_once("use one of").expect(&refusal).1;
        for key in known.split('`').skip(1).step_by(2) {
            assert!(pages.contains(&format!("`{key}`")), "`{key}` is not documented");
        }
    }
}

fn anchors(page: &str) -> BTreeSet<String> {
    let anchor = |title: &str| {
        let title = title.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    page.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere() {
    let docs = std::fs::read_dir(repository().join("docs")).unwrap().map(|it| it.unwrap().path());
    let pages = docs.chain(["README.md", "CHANGELOG.md"].map(|name| repository().join(name)));
    let mut broken = Vec::new();
    for page in pages.filter(|page| page.extension().is_some_and(|it| it == "md")) {
        for link in read(&page).split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let file: PathBuf =
                if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let leads =
                file.exists() && (anchor.is_empty() || anchors(&read(&file)).contains(anchor));
            if !leads && !link.starts_with("http") {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
