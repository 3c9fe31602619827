//! MCP over stdio, for as long as the host stays.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_core::internal::Setup;

use crate::failure::Failure;
use crate::service::Service;

/// With the transport's own grace, this keeps both servers within 3 s of the host leaving.
const GRACE: Duration = Duration::from_millis(250);
const MONITOR_GRACE: Duration = Duration::from_millis(700);

pub async fn serve(setup: Setup) -> Result<ExitCode, Failure> {
    let max_message_bytes = setup.config.limits.max_message_bytes.get();
    let service = Service::start(setup)?;
    llm_batcher_mcp_kit::serve_stdio(Arc::clone(&service), max_message_bytes).await;
    service.stop(GRACE, MONITOR_GRACE).await;
    Ok(ExitCode::SUCCESS)
}
