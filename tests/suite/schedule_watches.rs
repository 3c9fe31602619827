//! Scheduled tasks that a saved file starts.

use std::fs;

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::schedules::{finished, firings, lines, status};

fn watch(id: &str, path: &str, rest: Value) -> Value {
    let mut task = json!({"id": id, "trigger": "file-watch", "path": path, "template": "{{ file(vars.path) }}"});
    merge(&mut task, rest);
    task
}

fn rig_with(mut tasks: Vec<Value>) -> Rig {
    tasks.push(watch("fence", "fence.txt", json!({})));
    Rig::sound().config(json!({"roots": ["."], "tasks": tasks}))
}

fn watching(rig: &Rig) -> Host {
    let host = rig.batcher();
    status(&host, "fence");
    host
}

/// Saves are handled in order. So once a later one has fired, an earlier one never will.
fn fence(rig: &Rig, host: &Host) {
    let count = firings(host, "fence").len() + 1;
    rig.write("fence.txt", format!("fence {count}"));
    finished(host, "fence", count);
}

#[test]
fn each_way_of_saving_fires_once_with_the_new_content_however_many_servers_watch() {
    let rig = rig_with(vec![watch("w", "p.md", json!({}))]);
    rig.write("p.md", "at start");
    let hosts = [watching(&rig), watching(&rig)];
    let rename = |from, to| fs::rename(rig.path(from), rig.path(to)).unwrap();
    let saves = ["replaced", "replaced again", "after a gap", "in place", "replaced"];
    for (number, text) in (1..).zip(saves) {
        match text {
            "in place" => rig.write("p.md", text),
            "after a gap" => {
                rename("p.md", "p.md~");
                std::thread::sleep(ms(30));
                rig.write("p.md", text);
            }
            _ => {
                rig.write("p.tmp", text);
                rename("p.tmp", "p.md");
            }
        }
        finished(&hosts[0], "w", number);
    }
    fence(&rig, &hosts[1]);
    assert_answered(&firings(&hosts[1], "w"), &saves);
}

#[test]
fn starting_reading_rewriting_emptying_and_deleting_are_no_saves() {
    let rig = rig_with(vec![watch("w", "in", json!({}))]);
    let files = ["in/read", "in/rewritten", "in/emptied", "in/deleted"];
    files.iter().for_each(|file| rig.write(file, "same"));
    let host = watching(&rig);
    rig.read("in/read");
    rig.write("in/rewritten", "same");
    rig.write("in/emptied", "");
    fs::remove_file(rig.path("in/deleted")).unwrap();
    rig.write("in/.env", "hidden");
    fence(&rig, &host);
    assert_eq!(firings(&host, "w"), [Value::Null; 0]);
}

#[test]
fn a_watch_does_not_loop_through_its_output_or_the_data_directory() {
    let rest = json!({"template": null, "prompt": "changed", "outputFile": "log.jsonl"});
    let outside = tempfile::tempdir().unwrap();
    let later = outside.path().join("fence.txt");
    let rig = rig_with(vec![watch("w", ".", rest)]);
    rig.write(
        "config.json",
        rig.read("config.json").replace("\"fence.txt\"", &json!(later).to_string()),
    );
    let host = watching(&rig);
    rig.write("note.md", "new");
    lines(&rig, "log.jsonl", 1);
    fs::write(later, "fence").unwrap();
    finished(&host, "fence", 1);
    assert_answered(&firings(&host, "w"), &["changed"]);
}

#[test]
fn an_action_that_writes_into_its_watched_folder_does_not_loop() {
    let arguments = json!({"label": "fence", "output_file": "in/export.jsonl"});
    let args = json!({"server": "self", "tool": "get_results", "arguments": arguments});
    let rig = rig_with(vec![watch(
        "w",
        "in",
        json!({"template": null, "action": "mcp.call_tool", "args": args}),
    )]);
    let rig = rig.config(json!({"mcpServers": {"self": {"command": Program::Batcher.path()}}}));
    rig.write("in/note.md", "old");
    let host = watching(&rig);
    fence(&rig, &host);
    rig.write("in/note.md", "new");
    finished(&host, "w", 1);
    assert!(!rig.read("in/export.jsonl").is_empty());
    fence(&rig, &host);
    assert_eq!(column(&firings(&host, "w"), "status"), ["done"]);
}

#[test]
fn files_are_found_in_a_folder_that_comes_later_or_is_replaced_and_by_polling() {
    let polled = watch("polled", "in/**/*.md", json!({"poll": true}));
    for task in [watch("heard", "in/**/*.md", json!({})), polled] {
        let id = task["id"].as_str().unwrap().to_owned();
        let rig = rig_with(vec![task]);
        let host = watching(&rig);
        rig.write("in/deep/a.md", "first");
        rig.write("in/other.txt", "no match");
        finished(&host, &id, 1);
        fs::remove_dir_all(rig.path("in")).unwrap();
        rig.write("in/b.md", "second");
        finished(&host, &id, 2);
        rig.write("outside/c.md", "third");
        fs::rename(rig.path("outside"), rig.path("in/moved")).unwrap();
        assert_answered(&finished(&host, &id, 3), &["first", "second", "third"]);
    }
}

#[test]
fn files_saved_together_each_fire_and_share_their_group() {
    let rig = rig_with(vec![watch("w", "in", json!({"batchingGroup": "inbox"}))]);
    fs::create_dir(rig.path("in")).unwrap();
    let host = watching(&rig);
    ["a", "b", "c"].iter().for_each(|name| rig.write(&format!("in/{name}.md"), name));
    until("all three wait", || firings(&host, "w").len() == 3);
    assert_answered(tasks(&host.call("flush_group", json!({"group": "inbox"}))), &["a", "b", "c"]);
    assert_eq!(rig.provider.batch_sizes(), [3]);
}
