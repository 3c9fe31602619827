//! Decides which calls are shown as one.

use llm_batcher_base::config::Timeline;
use llm_batcher_base::time::Millis;

use super::Call;

const THRESHOLD: usize = 5;
const COLLAPSIBLE: [&str; 7] =
    ["ReadFile", "Read", "Glob", "Grep", "read", "search", "submit_prompt"];

#[derive(Debug, Clone)]
pub struct Rules {
    threshold: usize,
    tools: Vec<String>,
    max_gap: Millis,
}

/// The calls of one item. There is at least one.
#[derive(Debug, Clone, Copy)]
pub struct Run<'a> {
    pub calls: &'a [Call],
    pub collapsed: bool,
}

impl Rules {
    pub fn new(config: &Timeline) -> Self {
        Self {
            threshold: config.threshold.map_or(THRESHOLD, |threshold| threshold.get() as usize),
            tools: config.tools.clone().unwrap_or_else(|| COLLAPSIBLE.map(Into::into).into()),
            max_gap: config.max_gap_ms.map_or(Millis::MAX, Millis::from),
        }
    }

    pub fn collapse<'a>(&self, calls: &'a [Call]) -> Vec<Run<'a>> {
        let mut runs = Vec::new();
        for calls in calls.chunk_by(|earlier, later| self.continues(earlier, later)) {
            if calls.len() >= self.threshold && self.is_collapsible(&calls[0].tool) {
                runs.push(Run { calls, collapsed: true });
            } else {
                runs.extend(calls.chunks(1).map(|calls| Run { calls, collapsed: false }));
            }
        }
        runs
    }

    fn continues(&self, earlier: &Call, later: &Call) -> bool {
        let ended = earlier.at.saturating_add(earlier.duration_ms.unwrap_or(0));
        earlier.tool == later.tool
            && !later.after_message
            && later.at.saturating_sub(ended) <= self.max_gap
    }

    /// Claude Code calls a server's tool `mcp__SERVER__TOOL`.
    fn is_collapsible(&self, tool: &str) -> bool {
        let bare = tool.strip_prefix("mcp__").and_then(|rest| Some(rest.rsplit_once("__")?.1));
        self.tools.iter().any(|known| known == tool || Some(known.as_str()) == bare)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::Status;

    /// The size of each item. `r` reads, `w` writes, `m` submits, `.` waits 2.5 s and `|` speaks.
    fn sizes(script: &str, config: &Timeline) -> Vec<usize> {
        let (mut calls, mut at) = (Vec::new(), 0);
        for (id, step) in script.char_indices() {
            let tool = match step {
                'r' => "ReadFile",
                'w' => "WriteFile",
                'm' => "mcp__batcher__submit_prompt",
                _ => {
                    at += if step == '.' { 2_500 } else { 0 };
                    continue;
                }
            };
            calls.push(Call {
                id: id as i64,
                tool: tool.into(),
                after_message: script[..id].ends_with('|'),
                summary: String::new(),
                status: Status::Ok,
                at,
                duration_ms: None,
            });
        }
        Rules::new(config).collapse(&calls).iter().map(|run| run.calls.len()).collect()
    }

    #[test]
    fn five_consecutive_calls_of_a_collapsible_tool_are_one_item() {
        for (script, expected) in [
            ("rrrrrrrrrr", &[10][..]),
            ("rrrrrrwrrrr", &[6, 1, 1, 1, 1, 1]),
            ("rrr.rrr", &[6]),
            ("rrrrr|rrrrr", &[5, 5]),
            ("wwwww", &[1; 5]),
            ("mmmmm", &[5]),
            ("", &[]),
        ] {
            assert_eq!(sizes(script, &Timeline::default()), expected, "{script}");
        }
    }

    #[test]
    fn a_pause_ends_a_run_only_when_it_is_over_the_limit() {
        let gap = |limit| Timeline { max_gap_ms: Some(limit), ..Timeline::default() };
        assert_eq!(sizes("rrr.rrr", &gap(2_000)), [1; 6]);
        assert_eq!(sizes("rrr.rrr", &gap(2_500)), [6]);
    }
}
