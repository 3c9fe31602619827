//! How each vendor writes a batch, a file and a result.

use serde_json::{Value, json};

use super::Wire;
use super::batches::{Batch, LineFate};

const TIME: &str = "2026-01-01T00:00:00Z";

pub(super) fn describe(batch: &Batch) -> Value {
    let Batch { id, given, results, end, .. } = batch;
    let count = |holds: &dyn Fn(LineFate, bool) -> bool| {
        results.iter().filter(|it| holds(it.0, it.1)).count()
    };
    let (total, succeeded) = (batch.lines.len(), count(&|_, is_ok| is_ok));
    if batch.wire == Wire::Anthropic {
        let [canceled, expired] =
            [LineFate::Cancel, LineFate::Expire].map(|it| count(&|fate, _| fate == it));
        let processing = if end.is_some() { 0 } else { total };
        let status =
            end.map_or(if batch.is_cancelled { "canceling" } else { "in_progress" }, |_| "ended");
        return json!({"id": id, "type": "message_batch", "processing_status": status, "created_at": TIME,
            "expires_at": TIME, "results_url": end.map(|_| format!("/v1/messages/batches/{id}/results")),
            "request_counts": {"processing": processing, "succeeded": succeeded, "canceled": canceled,
                "expired": expired, "errored": total - processing - succeeded - canceled - expired}});
    }
    let file = |name: &str, lines: usize| (lines > 0).then(|| format!("file-{name}-{id}"));
    let errors = (*end == Some("failed")).then(|| json!({"object": "list", "data": batch.errors}));
    let failed = count(&|fate, is_ok| !is_ok && fate != LineFate::Fail);
    json!({"id": id, "object": "batch", "endpoint": given["endpoint"], "input_file_id": given["input_file_id"],
        "completion_window": given["completion_window"], "metadata": given["metadata"], "created_at": 1,
        "status": end.unwrap_or(if batch.is_cancelled { "cancelling" } else { "in_progress" }), "errors": errors,
        "output_file_id": file("output", succeeded), "error_file_id": file("error", results.len() - succeeded),
        "request_counts": {"total": total, "completed": end.map_or(total / 2, |_| succeeded), "failed": failed}})
}

pub(super) fn file(id: &str, name: &str) -> Value {
    json!({"id": id, "object": "file", "bytes": 1, "created_at": 1, "filename": name, "purpose": "batch",
        "status": "processed"})
}

/// The name and the content of the file in a form whose purpose is `batch`.
pub(super) fn multipart_file(form: &[u8]) -> (String, String) {
    let form = std::str::from_utf8(form).unwrap();
    let (boundary, form) = form.split_once("\r\n").unwrap();
    let boundary = format!("\r\n{boundary}");
    assert!(form.ends_with(&format!("{boundary}--\r\n")));
    let parts: Vec<_> =
        form.split(&boundary).filter_map(|part| part.split_once("\r\n\r\n")).collect();
    let part = |name: &str| {
        *parts.iter().find(|(head, _)| head.contains(&format!("; name=\"{name}\""))).unwrap()
    };
    assert_eq!(part("purpose").1, "batch");
    let (head, content) = part("file");
    (head.split("filename=\"").nth(1).unwrap().split('"').next().unwrap().into(), content.into())
}

/// `reply` is the status and the body, if the line was run.
pub(super) fn result(
    wire: Wire,
    line: &Value,
    fate: LineFate,
    reply: Option<(u16, Value)>,
) -> String {
    let failure = json!({"error": {"type": "api_error", "message": "Something went wrong."}});
    let unrun = if fate == LineFate::Expire {
        ["expired", "batch_expired"]
    } else {
        ["canceled", "batch_cancelled"]
    };
    let (id, reply) =
        (&line["custom_id"], reply.or((fate == LineFate::Fail).then_some((0, failure))));
    let result = match (wire, reply) {
        (Wire::Anthropic, Some((200, body))) => {
            json!({"custom_id": id, "result": {"type": "succeeded", "message": body}})
        }
        (Wire::Anthropic, Some((_, body))) => {
            json!({"custom_id": id, "result": {"type": "errored", "error": {"type": "error", "error": body["error"]}}})
        }
        (Wire::Anthropic, None) => json!({"custom_id": id, "result": {"type": unrun[0]}}),
        (_, Some((status, body))) => json!({"id": "batch_req_1", "custom_id": id, "error": null,
            "response": {"status_code": status, "request_id": "req_1", "body": body}}),
        (_, None) => json!({"id": "batch_req_1", "custom_id": id, "response": null,
            "error": {"code": unrun[1], "message": "This request could not be executed."}}),
    };
    let mut text = result.to_string();
    if fate == LineFate::Garble {
        text.truncate(fastrand::Rng::with_seed(text.len() as u64).usize(1..120));
    }
    text
}
