//! Starts servers from a host's configuration, and has them do the main job.

use std::process::Command;

use serde_json::{Value, json};

use crate::{Host, Rig, assert_answered, eventually, prompts, tasks};

impl Rig {
    /// The `command`, `args` and `env` of `entry`, as the sparest of hosts starts them: in another
    /// folder, and with nothing but a home.
    pub fn launch(&self, entry: &Value) -> Command {
        let text = |value: &Value| value.as_str().expect("a string").to_owned();
        let home = self.path("home-of-the-host");
        std::fs::create_dir_all(&home).unwrap();

        let mut command = Command::new(text(&entry["command"]));
        command.args(entry["args"].as_array().expect("arguments").iter().map(text));
        command.current_dir(&home).env_clear();
        command.envs(["HOME", "USERPROFILE", "APPDATA"].map(|name| (name, &home)));
        command.envs(std::env::var_os("SystemRoot").map(|folder| ("SystemRoot", folder)));
        let env = entry["env"].as_object().into_iter().flatten();
        command.envs(env.map(|(name, value)| (name, text(value))));
        command
    }

    /// Six prompts leave as one request, each gets its own answer, and the monitor counts them.
    #[track_caller]
    pub fn assert_main_job(&self, batcher: &Host, monitor: &Host) {
        let prompts = prompts("question", 6);
        for prompt in &prompts {
            batcher.call("submit_prompt", json!({"prompt": prompt, "group": "g"}));
        }
        assert_answered(tasks(&batcher.call("flush_group", json!({"group": "g"}))), &prompts);
        assert_eq!(self.provider.batch_sizes(), [6]);

        let total = eventually("the monitor counts the tasks", || {
            let total = monitor.call("aggregate_company_metrics", json!({}))["total"].take();
            (total["task_count"] == 6 && total["requests_total"] == 1).then_some(total)
        });
        assert_eq!(total["batched_prompts_total"], 6);
        assert_eq!(total["total_tokens"], self.provider.tokens());
    }
}
