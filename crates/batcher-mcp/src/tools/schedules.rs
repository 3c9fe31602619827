//! `run_scheduled_task`.

use llm_batcher_core::internal::Query;
use llm_batcher_mcp_kit::Call;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Reply;
use super::awaited::{Awaited, Role, Shape};
use super::wait::USUAL_WAIT_MS;
use crate::service::Service;

#[derive(Deserialize, JsonSchema)]
pub struct Run {
    /// As get_status lists it
    id: String,
    /// How long to wait for the outcome. Default 45000, or 0 for a prompt in a group
    wait_ms: Option<u64>,
}

pub async fn run(service: &Service, args: Run, call: &Call) -> Reply {
    let (engine, run) = (&service.engine, service.run_schedule(&args.id).await?);
    let mut awaited = Awaited::new(Query::job(&run.job), Shape::Task, Role::Started);
    awaited.warnings.extend(
        run.skipped
            .then(|| "nothing new was started: this earlier run was still unfinished".into()),
    );
    let usual_wait = if run.grouped { 0 } else { USUAL_WAIT_MS };
    let reply = awaited.reply(engine, args.wait_ms.unwrap_or(usual_wait), call).await;
    service.file_outcomes().await;
    reply
}
