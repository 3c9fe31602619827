//! One page of a timeline: the latest items that fit in a tool's result.

use llm_batcher_base::time::Millis;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::collapse::Run;
use super::{Call, Rules, Session, Status};

const PAGE_CHARS: usize = llm_batcher_mcp_kit::LONGEST_RESULT - 1_000;
const CALLS_CHARS: usize = 28_000;
pub const MOST_ITEMS: usize = 200;
/// How many of its failed calls an item shows without being expanded.
const MOST_FAILURES: usize = 3;

/// Which collapsed items list their calls.
#[derive(Debug, Clone)]
pub enum Expand {
    All,
    /// Those with these IDs. The page grows to hold them, so opening one moves no other away.
    Only(Vec<i64>),
}

#[skip_serializing_none]
#[derive(Debug, Default, Serialize)]
pub struct Page {
    pub session: Option<String>,
    pub items: Vec<Item>,
    /// The `before` that gives the page of earlier items.
    pub next_before: Option<i64>,
    /// How many of the session's earliest calls are no longer kept.
    pub calls_dropped: Option<i64>,
    pub sessions: Vec<Session>,
}

#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Item {
    /// That of its first call, so it stays the same while a run grows.
    id: i64,
    tool: String,
    count: usize,
    failed: usize,
    running: usize,
    description: String,
    at: Millis,
    duration_ms: Option<Millis>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failures: Vec<Call>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    calls: Vec<Call>,
    calls_omitted: Option<usize>,
}

impl Page {
    /// Adds the latest items of `calls` that begin before the call `before`.
    pub fn fill(&mut self, calls: &[Call], rules: &Rules, before: Option<i64>, expand: &Expand) {
        let runs = rules.collapse(calls);
        let wanted = |run: &Run| before.is_none_or(|before| run.calls[0].id < before);
        let mut used = size(self);
        for run in runs.into_iter().rev().filter(wanted) {
            let mut item = Item::new(run);
            if run.collapsed && matches!(expand, Expand::All) {
                item.expand(run.calls);
            }
            used += size(&item);
            if let Some(earliest) = self.items.last()
                && (used > PAGE_CHARS || self.items.len() == MOST_ITEMS)
            {
                self.next_before = Some(earliest.id);
                break;
            }
            if run.collapsed && matches!(expand, Expand::Only(ids) if ids.contains(&item.id)) {
                item.expand(run.calls);
            }
            self.items.push(item);
        }
        self.items.reverse();
    }
}

impl Item {
    fn new(Run { calls, collapsed }: Run) -> Self {
        let (first, count) = (&calls[0], calls.len());
        let with = |status| calls.iter().filter(move |call| call.status == status);
        let single = Self {
            id: first.id,
            tool: first.tool.clone(),
            count,
            failed: with(Status::Failed).count(),
            running: with(Status::Running).count(),
            description: if first.summary.is_empty() { &first.tool } else { &first.summary }.into(),
            at: first.at,
            duration_ms: first.duration_ms,
            failures: Vec::new(),
            calls: Vec::new(),
            calls_omitted: None,
        };
        if !collapsed {
            return single;
        }
        Self {
            tool: format!("batch:{}", first.tool),
            description: format!("{count} {} calls", first.tool),
            duration_ms: None,
            failures: with(Status::Failed).take(MOST_FAILURES).cloned().collect(),
            ..single
        }
    }

    /// Lists as many calls as fit: the failed ones before any other, then the latest.
    fn expand(&mut self, calls: &[Call]) {
        let mut ranked: Vec<&Call> = calls.iter().rev().collect();
        ranked.sort_by_key(|call| call.status != Status::Failed);
        let mut used = 0;
        let fits = |call: &&Call| {
            used += size(call);
            used <= CALLS_CHARS
        };
        self.calls = ranked.into_iter().take_while(fits).cloned().collect();
        self.calls.sort_by_key(|call| call.id);
        self.calls_omitted = Some(calls.len() - self.calls.len()).filter(|omitted| *omitted > 0);
    }
}

/// Its length as JSON, with a comma.
fn size(value: &impl Serialize) -> usize {
    serde_json::to_string(value).map_or(0, |json| json.chars().count() + 1)
}
