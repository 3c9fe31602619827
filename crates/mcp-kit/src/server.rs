//! Turns a set of tools into an rmcp server.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, CancelTaskParams, CreateTaskResult,
    GetTaskParams, GetTaskResult, Implementation, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig, Tool, UpdateTaskParams,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;

use crate::{Arguments, Call, Refusal, Task};

/// What a server offers.
pub trait Tools: Send + Sync + 'static {
    const NAME: &str;
    const VERSION: &str;
    /// Tells the host's model when to use which tool.
    const INSTRUCTIONS: &str;
    /// Its calls may [`Call::continue_as`] a task.
    const HAS_TASKS: bool = false;

    /// The tools that hosts see. [`Tools::call`] may know more.
    fn list(&self) -> Vec<Tool>;

    /// Carries out one call. Its result is a JSON object.
    fn call(
        &self,
        name: &str,
        arguments: Arguments,
        call: Call,
    ) -> impl Future<Output = Result<Value, Refusal>> + Send;

    /// How a task stands, after trying to `cancel` it.
    fn task(&self, id: &str, _cancel: bool) -> impl Future<Output = Result<Task, Refusal>> + Send {
        std::future::ready(Err(Refusal::unknown_task(id)))
    }
}

/// Serves [`Tools`] over any rmcp transport.
pub struct Server<T>(pub Arc<T>);

impl<T> Clone for Server<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: Tools> ServerHandler for Server<T> {
    fn get_info(&self) -> ServerConfig {
        let tools = ServerCapabilities::builder().enable_tools();
        ServerConfig::new(if T::HAS_TASKS { tools.enable_tasks().build() } else { tools.build() })
            .with_server_info(Implementation::new(T::NAME, T::VERSION))
            .with_instructions(T::INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.0.list()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (name, call) = (request.name, Call::new(context));
        let arguments = Arguments::from(request.arguments.unwrap_or_default());
        let work = async { self.0.call(&name, arguments, call.clone()).await };
        let outcome = without_panic::<T, _>(&name, work).await;
        call.end_progress().await;
        Ok(match (outcome?, call.take_task()) {
            (Ok(_), Some(task)) => {
                CallToolResponse::Task(CreateTaskResult::new(task.into_wire()?.task))
            }
            (Ok(value), None) => CallToolResponse::Complete(CallToolResult::structured(value)),
            (Err(refusal), _) => CallToolResponse::Complete(refusal.into_reply()?),
        })
    }

    async fn get_task(
        &self,
        request: GetTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetTaskResult, ErrorData> {
        Ok(GetTaskResult::new(self.task(&request.task_id, false).await?.into_wire()?))
    }

    /// No task asks for input, so there is nothing to take.
    async fn update_task(
        &self,
        request: UpdateTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        self.task(&request.task_id, false).await.map(drop)
    }

    async fn cancel_task(
        &self,
        request: CancelTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        self.task(&request.task_id, true).await.map(drop)
    }
}

impl<T: Tools> Server<T> {
    async fn task(&self, id: &str, cancel: bool) -> Result<Task, ErrorData> {
        without_panic::<T, _>("tasks/get", self.0.task(id, cancel))
            .await?
            .map_err(Refusal::into_error)
    }
}

/// Left alone, a panic would end the handler and the caller would wait for ever.
async fn without_panic<T: Tools, R>(
    name: &str,
    work: impl Future<Output = R>,
) -> Result<R, ErrorData> {
    let bug = |_| {
        ErrorData::internal_error(
            format!("`{name}` met a bug in {}; report it with the log", T::NAME),
            None,
        )
    };
    AssertUnwindSafe(work).catch_unwind().await.map_err(bug)
}
