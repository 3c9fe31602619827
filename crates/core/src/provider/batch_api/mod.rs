//! OpenAI's Batch API and Anthropic's Message Batches, behind one set of calls.

mod results;

use llm_batcher_base::text::excerpt;
use reqwest::header::CONTENT_TYPE;
use reqwest::multipart::{Form, Part};
use reqwest::{Method, RequestBuilder, Response};
pub use results::{Line, Lines, Outcome};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Class, Endpoint, Failure, Http, late, refusal, text};
use crate::queue::RequestId;

const TAG: &str = "llm_batcher";
const LINE_URL: &str = "/v1/chat/completions";
/// Listings start with the newest.
const MOST_PAGES: usize = 20;
const LONGEST_REPLY: usize = 32 << 20;

pub struct BatchApi<'a> {
    pub http: &'a Http,
    pub endpoint: &'a Endpoint,
}

/// A batch as its provider describes it.
#[derive(Debug, Clone, Default)]
pub struct Remote {
    pub id: String,
    pub status: String,
    pub total: u64,
    /// Anthropic's stays 0 until the end.
    pub finished: u64,
    pub succeeded: u64,
    /// Anthropic keeps neither.
    pub tag: Option<String>,
    pub input_file: Option<String>,
    /// The paths to read results from, and to delete afterwards.
    pub results: Vec<String>,
    pub leftovers: Vec<String>,
    /// Why it failed as a whole.
    pub errors: Vec<Value>,
}

impl Remote {
    pub fn has_ended(&self) -> bool {
        ["completed", "failed", "expired", "cancelled", "ended"].contains(&self.status.as_str())
    }

    pub fn is_cancelling(&self) -> bool {
        self.status.starts_with("cancel")
    }
}

/// `Some` if `error` says that the provider's queue had no room for a batch, with the limit if that is stated.
pub fn token_limit(error: &Value) -> Option<Option<f64>> {
    let message = text(&error["message"]).replace(',', "");
    let figure =
        message.split_once("Limit: ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    (error["code"] == "token_limit_exceeded")
        .then_some(figure.filter(|limit: &f64| (1.0..1e15).contains(limit)))
}

/// The line that stands for a request with this `body` in the batch that has this `tag`.
pub fn line(endpoint: &Endpoint, mut body: Value, tag: &str, id: RequestId) -> String {
    let custom_id = results::custom_id(tag, id);
    if let Some(body) = body.as_object_mut() {
        body.retain(|field, _| field != "stream" && field != "stream_options");
    }
    if let Some(model) = &endpoint.batch_model {
        body["model"] = model.as_str().into();
    }
    let line = match endpoint.dialect.uploads_batches() {
        false => json!({"custom_id": custom_id, "params": body}),
        true => json!({"custom_id": custom_id, "method": "POST", "url": LINE_URL, "body": body}),
    };
    line.to_string()
}

impl BatchApi<'_> {
    /// Whether lines go in a file, and a batch can be marked as ours.
    pub fn has_files(&self) -> bool {
        self.endpoint.dialect.uploads_batches()
    }

    /// Returns the file's ID.
    pub async fn upload(&self, tag: &str, lines: Vec<String>) -> Result<String, Failure> {
        let text: String = lines.into_iter().map(|line| line + "\n").collect();
        let file = Part::text(text).file_name(file_name(tag));
        let file = file.mime_str("application/jsonl").map_err(Failure::transport)?;
        let form = Form::new().text("purpose", "batch").part("file", file);
        id_of(&self.json(self.request(Method::POST, "files")?.multipart(form)).await?)
    }

    /// Of the uploaded `file`, or else of `lines`. It must not be repeated unless it certainly failed.
    pub async fn create(
        &self,
        tag: &str,
        file: Option<&str>,
        lines: Vec<String>,
    ) -> Result<Remote, Failure> {
        let body = match file {
            Some(file) => {
                json!({"input_file_id": file, "endpoint": LINE_URL, "completion_window": "24h",
                "metadata": {TAG: tag}})
                .to_string()
            }
            None => format!("{{\"requests\":[{}]}}", lines.join(",")),
        };
        let request =
            self.request(Method::POST, self.batches())?.header(CONTENT_TYPE, "application/json");
        self.remote(&self.json(request.body(body)).await?)
    }

    pub async fn poll(&self, id: &str) -> Result<Remote, Failure> {
        self.remote(
            &self.json(self.request(Method::GET, &format!("{}/{id}", self.batches()))?).await?,
        )
    }

    pub async fn cancel(&self, id: &str) -> Result<(), Failure> {
        self.send(self.request(Method::POST, &format!("{}/{id}/cancel", self.batches()))?)
            .await
            .map(drop)
    }

    pub async fn list(&self) -> Result<Vec<Remote>, Failure> {
        self.pages(self.batches()).await?.iter().map(|batch| self.remote(batch)).collect()
    }

    /// The paths of every upload for the batch that has this `tag`.
    pub async fn uploads(&self, tag: &str) -> Result<Vec<String>, Failure> {
        let files = self.pages("files").await?;
        let ours = files.iter().filter(|file| file["filename"] == file_name(tag));
        Ok(ours.flat_map(id_of).map(|id| file_path(&id)).collect())
    }

    pub async fn read(&self, path: &str, byte_limit: usize) -> Result<Lines, Failure> {
        let response = self.send(self.request(Method::GET, path)?).await?;
        Ok(Lines::new(response, byte_limit, self.endpoint.idle_timeout))
    }

    pub async fn delete(&self, path: &str) -> Result<(), Failure> {
        self.send(self.request(Method::DELETE, path)?).await.map(drop)
    }

    fn batches(&self) -> &'static str {
        if self.has_files() { "batches" } else { "messages/batches" }
    }

    async fn pages(&self, path: &str) -> Result<Vec<Value>, Failure> {
        let (mut all, after) =
            (Vec::<Value>::new(), if self.has_files() { "after" } else { "after_id" });
        for _ in 0..MOST_PAGES {
            let last = all.last().map(id_of).transpose()?.map(|id| format!("&{after}={id}"));
            let path = format!("{path}?limit=100{}", last.unwrap_or_default());
            let mut page = self.json(self.request(Method::GET, &path)?).await?;
            let Value::Array(entries) = page.get_mut("data").map(Value::take).unwrap_or_default()
            else {
                return Err(unreadable());
            };
            all.extend(entries);
            if page["has_more"] != true {
                break;
            }
        }
        Ok(all)
    }

    fn remote(&self, batch: &Value) -> Result<Remote, Failure> {
        let (id, counts) = (id_of(batch)?, &batch["request_counts"]);
        let sum = |names: &[&str]| {
            names.iter().filter_map(|name| counts[name].as_u64()).fold(0, u64::saturating_add)
        };
        let status = batch["status"].as_str().or(batch["processing_status"].as_str());
        // Azure also spells it the American way.
        let status = excerpt(status.ok_or_else(unreadable)?, 40)
            .to_lowercase()
            .replace("canceled", "cancelled");
        if !self.has_files() {
            // Not its `results_url`, which could take the key to another host.
            let path = format!("{}/{id}", self.batches());
            let finished = sum(&["succeeded", "errored", "canceled", "expired"]);
            let (results, total) =
                (vec![format!("{path}/results")], finished.saturating_add(sum(&["processing"])));
            return Ok(Remote {
                id,
                status,
                total,
                finished,
                succeeded: sum(&["succeeded"]),
                results,
                leftovers: vec![path],
                ..Remote::default()
            });
        }
        let files = ["output_file_id", "error_file_id"]
            .map(|key| batch[key].as_str().filter(|id| is_id(id)));
        let leftovers: Vec<String> = files.into_iter().flatten().map(file_path).collect();
        Ok(Remote {
            id,
            status,
            total: sum(&["total"]),
            finished: sum(&["completed", "failed"]),
            succeeded: sum(&["completed"]),
            tag: batch["metadata"][TAG].as_str().map(String::from),
            input_file: batch["input_file_id"].as_str().map(String::from),
            results: leftovers.iter().map(|path| format!("{path}/content")).collect(),
            leftovers,
            errors: batch["errors"]["data"].as_array().cloned().unwrap_or_default(),
        })
    }

    /// `path` starts at the base URL.
    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder, Failure> {
        let (endpoint, (path, query)) = (self.endpoint, path.split_once('?').unwrap_or((path, "")));
        let mut url = endpoint.url_of(&format!("/{path}"));
        for (name, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
            url.query_pairs_mut().append_pair(name, value);
        }
        let request =
            endpoint.dialect.sign(self.http.client(endpoint)?.request(method, url), endpoint);
        Ok(request.headers(endpoint.headers.clone()))
    }

    /// Waits only so long for the reply to begin. A download of results then takes as long as it needs.
    async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let exchange = async {
            let response = request.send().await.map_err(Failure::transport)?;
            if response.status().is_success() { Ok(response) } else { Err(refusal(response).await) }
        };
        timeout(self.endpoint.timeout, exchange).await.map_err(|_| late(self.endpoint.timeout))?
    }

    async fn json(&self, request: RequestBuilder) -> Result<Value, Failure> {
        let (mut response, mut bytes) = (self.send(request).await?, Vec::new());
        let read = async {
            while bytes.len() < LONGEST_REPLY
                && let Some(chunk) = response.chunk().await.map_err(Failure::transport)?
            {
                bytes.extend_from_slice(&chunk);
            }
            serde_json::from_slice(&bytes).map_err(|_| unreadable())
        };
        timeout(self.endpoint.timeout, read).await.map_err(|_| late(self.endpoint.timeout))?
    }
}

pub fn file_path(id: &str) -> String {
    format!("files/{id}")
}

fn file_name(tag: &str) -> String {
    format!("llm-batcher-{tag}.jsonl")
}

/// An ID becomes part of a path.
fn is_id(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:=".contains(&byte);
    text.starts_with(char::is_alphanumeric) && text.len() <= 500 && text.bytes().all(is_plain)
}

fn id_of(object: &Value) -> Result<String, Failure> {
    object["id"].as_str().filter(|id| is_id(id)).map(String::from).ok_or_else(unreadable)
}

fn unreadable() -> Failure {
    Failure::new(Class::Broken, "a reply of its Batch API could not be read")
}
