//! A vendor that gives back known labels: as the job's own model, and as a cheaper one at a fifth of the price. It
//! has no cache.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::{Value, json};

use crate::{Host, Reply, Rig, Switch, Tokenizer, Vendor, Workload, merge};

const CHEAPER_PRICE: f64 = 0.2;

#[derive(Debug, Clone, Default)]
pub struct LabelSet {
    pub texts: Vec<String>,
    pub labels: Vec<String>,
    /// The cheaper model's.
    pub cheaper: Vec<String>,
}

pub struct Replay {
    pub rig: Rig,
    pub set: LabelSet,
    /// While it is on, the cheaper provider refuses its key.
    pub revoked: Switch,
    vendors: [Vendor; 2],
}

impl LabelSet {
    /// So many `rows` of invented words. A row has two words of the topic that `label_of` its index names, and others that
    /// all topics share.
    pub fn invented(rows: usize, label_of: impl Fn(usize) -> &'static str) -> Self {
        let mut rng = fastrand::Rng::with_seed(7);
        let word = |topic: &str, number: usize| {
            let mut rng = fastrand::Rng::with_seed(
                topic.bytes().fold(number as u64, |sum, it| sum.wrapping_mul(131) ^ u64::from(it)),
            );
            std::iter::repeat_with(|| rng.lowercase()).take(4).collect::<String>()
        };
        let labels: Vec<String> = (0..rows).map(|row| label_of(row).into()).collect();
        let text = |(row, label): (usize, &String)| {
            let mut words: Vec<String> = (0..4).map(|_| word("", rng.usize(..50))).collect();
            words.extend([0; 2].map(|_| word(label, rng.usize(..8))));
            rng.shuffle(&mut words);
            format!("Ticket {row}: {}", words.join(" "))
        };
        Self {
            texts: labels.iter().enumerate().map(text).collect(),
            cheaper: labels.clone(),
            labels,
        }
    }

    pub fn replay(self) -> Replay {
        let (vendors, revoked) =
            ([0; 2].map(|_| Vendor::new(Tokenizer::Length, u64::MAX)), Switch::default());
        let rows: HashMap<String, usize> = self.texts.iter().cloned().zip(0..).collect();
        let (set, billing, is_revoked) = (Arc::new(self.clone()), vendors.clone(), revoked.clone());
        let rig = Rig::new(move |request| {
            let is_cheaper = request.body["model"] == "small";
            if is_cheaper && is_revoked.is_on() {
                return Reply::error(401, "invalid_api_key", "revoked");
            }
            let labels = if is_cheaper { &set.cheaper } else { &set.labels };
            let label = |text: &str| rows.get(text).map_or("ok".into(), |row| labels[*row].clone());
            billing[usize::from(is_cheaper)].reply(request, label)
        });
        let settings = |model: &str, price: f64| {
            json!({"baseUrl": rig.provider.url(), "model": model, "structuredOutput": true,
                "price": {"input": price, "output": 5.0 * price}})
        };
        let providers =
            json!({"default": settings("scripted", 1.0), "mini": settings("small", CHEAPER_PRICE)});
        let rig = rig.config(json!({"providers": providers}));
        Replay { rig, set: self, revoked, vendors }
    }

    /// What asking every row alone costs, going by about 200 of them.
    pub fn usd_alone(&self) -> f64 {
        let some: Vec<&String> = self.texts.iter().step_by(self.texts.len() / 200 + 1).collect();
        let replay = self.clone().replay();
        let job = replay.job(json!({"prompts": some, "mode": "separate", "guarantee": null}));
        assert_eq!(replay.rig.batcher().call("submit_prompts", job)["pending"], 0);
        let length = |text: &String| text.len() as f64;
        let surplus = self.texts.iter().map(length).sum::<f64>() / self.texts.len() as f64
            - some.iter().copied().map(length).sum::<f64>() / some.len() as f64;
        self.texts.len() as f64 * (replay.usd() / some.len() as f64 + surplus / 4e6)
    }
}

impl Replay {
    /// The arguments of `submit_prompts` under 500 tokens of instructions and a guarantee of 0.95, with these `options`.
    pub fn job(&self, options: Value) -> Value {
        let choices: BTreeSet<&String> = self.set.labels.iter().chain(&self.set.cheaper).collect();
        let mut job = Workload::Choices(500).arguments(0);
        merge(&mut job, json!({"prompts": self.set.texts, "choices": choices, "guarantee": 0.95}));
        merge(&mut job, options);
        job
    }

    pub fn usd(&self) -> f64 {
        self.vendors[0].usd() + CHEAPER_PRICE * self.vendors[1].usd()
    }

    /// Runs a job with these `options` to its end. Returns its last list, and its tasks.
    #[track_caller]
    pub fn run(&self, options: Value) -> (Value, Vec<Value>) {
        let host = self.rig.batcher();
        self.finish(&host, &host.call("submit_prompts", self.job(options)))
    }

    /// The same for the job of a `list`.
    #[track_caller]
    pub fn finish(&self, host: &Host, list: &Value) -> (Value, Vec<Value>) {
        let wait =
            || host.call("get_results", json!({"job_id": list["job_id"], "wait_ms": 20_000}));
        let list = std::iter::repeat_with(wait)
            .take(15)
            .find(|list| list["pending"] == 0)
            .expect("the job ends");
        let tasks = host.all_tasks(&list);
        (list, tasks)
    }

    /// The share of `tasks` that have the label of the job's own model, of those for which that is `wanted`.
    pub fn share_right(&self, tasks: &[Value], wanted: impl Fn(&str) -> bool) -> f64 {
        assert_eq!(tasks.len(), self.set.labels.len());
        let rows = || tasks.iter().zip(&self.set.labels).filter(|(_, label)| wanted(label));
        rows().filter(|(task, label)| task["answer"] == **label).count() as f64
            / rows().count() as f64
    }
}
