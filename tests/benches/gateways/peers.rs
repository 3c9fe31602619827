//! The gateways, on loopback and with telemetry off.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use llm_batcher_tests::*;
use serde_json::json;
use tokio::runtime::Runtime;

use crate::{AT_A_TIME, Figures, LONE, measure, system};

/// A plain client of an OpenAI-style endpoint.
pub struct Client {
    url: String,
    http: reqwest::Client,
    runtime: Runtime,
}

impl Client {
    pub fn new(base_url: &str) -> Self {
        #[expect(deprecated, reason = "reqwest wants one even for plain HTTP")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { url: format!("{base_url}/chat/completions"), http, runtime }
    }

    async fn ask(&self, number: usize) -> Duration {
        let (prompt, started) = (format!("question {number}"), Instant::now());
        let messages =
            json!([{"role": "system", "content": system()}, {"role": "user", "content": prompt}]);
        let body = json!({"model": "scripted", "messages": messages, "stream": true, "stream_options": {"include_usage": true}});
        let request = self
            .http
            .post(&self.url)
            .header("content-type", "application/json")
            .body(body.to_string());
        let reply = request.send().await.unwrap().text().await.unwrap();
        assert!(reply.contains(&answer_to(&prompt)), "{reply}");
        started.elapsed()
    }

    pub fn series(&self, tasks: usize, at_a_time: usize) -> Vec<Duration> {
        let worker = async |first| {
            let mut times = Vec::new();
            for number in (first..tasks).step_by(at_a_time) {
                times.push(self.ask(number).await);
            }
            times
        };
        self.runtime.block_on(join_all((0..at_a_time).map(worker))).concat()
    }

    pub fn latency(&self) -> Duration {
        usage::median(self.series(LONE, 1))
    }
}

struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// With none of the user's keys or settings.
fn isolated(program: &Path, rig: &Rig) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("HOME", rig.path("")).current_dir(rig.path(""));
    command
}

pub fn litellm(rig: &Rig, python: &str) -> (Figures, Duration) {
    const TASKS: usize = 600;
    let model =
        json!({"model": "openai/scripted", "api_base": rig.provider.url(), "api_key": "none"});
    let config = json!({"model_list": [{"model_name": "scripted", "litellm_params": model}], "litellm_settings": {"telemetry": false}});
    rig.write("litellm.yaml", config.to_string());
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut command = isolated(&Path::new(python).with_file_name("litellm"), rig);
    command.args(["--config", "litellm.yaml", "--host", "127.0.0.1", "--telemetry", "False"]);
    command
        .args(["--port", &address.port().to_string()])
        .env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
    // Its setting for local use. Our side checks no key either.
    command.env("LITELLM_DANGEROUSLY_PERMIT_WEAK_OR_UNSET_MASTER_KEY", "true");
    let peer = Peer(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    until("LiteLLM listens", || TcpStream::connect(address).is_ok());

    let client = Client::new(&format!("http://{address}/v1"));
    let latency = client.latency();
    (measure(peer.0.id(), TASKS, || drop(client.series(TASKS, AT_A_TIME))), latency)
}

pub fn tensorzero(rig: &Rig, python: &str) -> (Figures, Duration) {
    const TASKS: usize = 4_000;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/gateways/embedded.py");
    let mut command = isolated(Path::new(python), rig);
    command.args([script, rig.provider.url(), &system()]).env("RUST_LOG", "error");
    let mut peer = Peer(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let (mut orders, mut reports) =
        (peer.0.stdin.take().unwrap(), BufReader::new(peer.0.stdout.take().unwrap()).lines());
    let mut series = |tasks: usize, at_a_time: usize| {
        writeln!(orders, "{tasks} {at_a_time}").unwrap();
        let seconds = reports.find_map(|line| line.unwrap().strip_prefix("median ")?.parse().ok());
        Duration::from_secs_f64(seconds.expect("TensorZero ended early"))
    };
    let latency = series(LONE, 1);
    (measure(peer.0.id(), TASKS, || _ = series(TASKS, AT_A_TIME)), latency)
}
