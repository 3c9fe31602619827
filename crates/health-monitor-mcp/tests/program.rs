//! The built monitor, driven as the batcher and a person at a terminal drive it.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use llm_batcher_base::time::{DAY, now};
use llm_batcher_mcp_kit::{CallError, Client};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::JoinSet;

const PATIENCE: Duration = Duration::from_secs(60);

struct Rig(TempDir);

impl Rig {
    fn new() -> Self {
        let rig = Self(tempfile::tempdir().unwrap());
        std::fs::write(rig.path("config.json"), "{}").unwrap();
        rig
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_health-monitor-mcp"));
        command.env("BATCHER_CONFIG", self.path("config.json"));
        command.env("BATCHER_DATA_DIR", self.path("data")).env("BATCHER_LOG", "off");
        command
    }

    async fn monitor(&self) -> Client {
        Client::spawn(self.command().into(), PATIENCE).await.unwrap()
    }

    fn report(&self, flags: &[&str]) -> Output {
        self.command().arg("report").args(flags).output().unwrap()
    }
}

async fn record(monitor: &Client, events: Value) -> Value {
    monitor.call("record_events", json!({"events": events}), PATIENCE).await.unwrap()
}

async fn metrics(monitor: &Client, scope: Value) -> Result<Value, CallError> {
    monitor.call("aggregate_company_metrics", scope, PATIENCE).await
}

fn one_task(number: u32) -> Value {
    json!({"id": format!("s:{number}"), "at": now(), "company": "acme", "type": "tasks", "done": 1})
}

#[tokio::test]
async fn the_tool_and_the_report_give_the_same_figures() {
    let rig = Rig::new();
    let monitor = rig.monitor().await;
    let events = json!([
        {"id": "s:1", "at": now(), "company": "acme", "type": "request", "reported_tokens": 900,
         "tokens_saved": 4099.6, "requests_saved": 3, "cost_usd": 0.002, "savings_usd": 0.01},
        {"id": "s:2", "at": now(), "company": "acme", "type": "tasks", "done": 3, "failed": 1,
         "batched": 3, "durations_ms": [100, 200, 300, 400], "audited": 2, "stood": 1},
        {"id": "s:3", "at": now() - 2 * DAY, "company": "東京'; --", "type": "request",
         "unreported_tokens": 70, "tokens_saved": -20},
    ]);
    record(&monitor, events).await;

    let acme = json!({
        "batched_prompts_total": 3, "tokens_saved_via_batching": 4100, "task_count": 4,
        "success_rate": 75, "tasks_failed": 1, "avg_duration_ms": 250,
        "requests_total": 1, "requests_saved": 3,
        "total_tokens": 900, "audit_checked": 2, "audit_agreed": 1, "audit_agreement": 0.5,
        "estimated_cost_usd": 0.002, "estimated_savings_usd": 0.01,
    });
    for scope in [json!({"company": "acme"}), json!({"timeframe": "last_day"})] {
        assert_eq!(metrics(&monitor, scope).await.unwrap()["total"], acme);
    }
    let all = metrics(&monitor, json!({})).await.unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&rig.report(&["--json"]).stdout).unwrap(), all);
    assert_eq!(
        String::from_utf8(rig.report(&["--timeframe", "last_week"]).stdout).unwrap(),
        "\
Company    Tasks  Batched  Success  Avg time  Requests  Avoided  Tokens  Unreported  Tokens saved         Agreement     Cost  Cost saved
acme           4        3      75%    250 ms         1        3     900           -         4,100  50% of 2 checked  $0.0020     $0.0100
東京'; --      0        0        -         -         1        0       0          70           -20                 -        -           -
Total          4        3      75%    250 ms         2        3     900          70         4,080  50% of 2 checked        -           -

Savings are estimates, against sending each task alone.
Money is left out of any sum that includes a model without a `price`.
"
    );
    monitor.close().await;
}

#[tokio::test]
async fn with_no_data_counts_are_zero_and_money_is_left_out() {
    let rig = Rig::new();
    let total = json!({
        "batched_prompts_total": 0, "tokens_saved_via_batching": 0, "task_count": 0,
        "success_rate": 0, "avg_duration_ms": 0, "requests_total": 0, "requests_saved": 0,
        "total_tokens": 0,
    });
    let found = metrics(&rig.monitor().await, Value::Null).await;
    assert_eq!(found, Ok(json!({"companies": [], "total": total})));
}

#[tokio::test]
async fn ten_monitors_given_the_same_events_count_each_once() {
    let rig = Rig::new();
    let mut senders = JoinSet::new();
    for _ in 0..10 {
        let monitor = rig.monitor().await;
        senders.spawn(async move {
            let mut recorded = 0;
            for first in (0..200).step_by(20) {
                let events = (first..first + 20).map(one_task).collect();
                recorded += record(&monitor, events).await["recorded"].as_u64().unwrap();
            }
            recorded
        });
    }
    assert_eq!(senders.join_all().await.iter().sum::<u64>(), 200);
    assert_eq!(metrics(&rig.monitor().await, json!({})).await.unwrap()["total"]["task_count"], 200);
}

#[tokio::test]
async fn unreadable_events_do_not_block_the_others() {
    let rig = Rig::new();
    let unknown = json!({"id": "s:2", "at": 0, "company": "acme", "type": "from_a_later_version"});
    let absurd =
        json!({"id": "s:3", "at": 0, "company": "a", "type": "request", "cost_usd": 1e308});
    let events = json!([5, null, unknown, absurd, one_task(1), one_task(1)]);
    let result = record(&rig.monitor().await, events).await;
    assert_eq!(result, json!({"recorded": 1, "duplicates": 1, "skipped": 4}));
}

#[tokio::test]
async fn an_unusable_data_directory_is_explained_until_it_is_put_right() {
    let rig = Rig::new();
    std::fs::write(rig.path("data"), "a file in the way").unwrap();
    let monitor = rig.monitor().await;
    let refusal = metrics(&monitor, json!({})).await.unwrap_err();
    assert!(matches!(&refusal, CallError::Refused(why) if why.contains("--data-dir")), "{refusal}");
    assert_eq!(rig.report(&[]).status.code(), Some(1));

    std::fs::remove_file(rig.path("data")).unwrap();
    assert!(metrics(&monitor, json!({})).await.is_ok());
}

#[test]
fn a_bad_configuration_exits_2() {
    let rig = Rig::new();
    std::fs::write(rig.path("config.json"), r#"{"limits": {"maxMesageBytes": 1}}"#).unwrap();
    let output = rig.report(&[]);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("maxMessageBytes"));
}
