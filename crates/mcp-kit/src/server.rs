//! Turns a set of tools into an rmcp server.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use schemars::JsonSchema;
use serde_json::Value;

use crate::{Arguments, Call, Refusal, schema};

/// What a server offers.
pub trait Tools: Send + Sync + 'static {
    const NAME: &str;
    const VERSION: &str;
    /// Tells the host's model when to use which tool.
    const INSTRUCTIONS: &str;

    /// The tools that hosts see. [`Tools::call`] may know more.
    fn list(&self) -> Vec<Tool>;

    /// Carries out one call. Its result is a JSON object.
    fn call(
        &self,
        name: &str,
        arguments: Arguments,
        call: Call,
    ) -> impl Future<Output = Result<Value, Refusal>> + Send;
}

/// What calling a tool does. Hosts decide from this whether to ask first or run calls together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Changes nothing and spends nothing.
    Reads,
    /// Adds to what the server keeps.
    Writes,
    /// May send requests to a provider, which cost money.
    Spends,
    /// Ends work for good.
    Cancels,
}

/// Describes a tool whose arguments are the fields of `A`, documented by their doc comments.
pub fn tool<A: JsonSchema>(name: &'static str, description: &'static str, effect: Effect) -> Tool {
    let annotations = ToolAnnotations::new()
        .read_only(effect == Effect::Reads)
        .destructive(effect == Effect::Cancels)
        // Cancelling a group again would end the tasks that have joined it since.
        .idempotent(effect == Effect::Reads)
        .open_world(effect == Effect::Spends);
    Tool::new(name, description, schema::published::<A>()).with_annotations(annotations)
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
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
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
        // Left alone, a panic would end the task and the caller would wait for ever.
        let outcome = AssertUnwindSafe(work).catch_unwind().await;
        call.end_progress().await;

        let result = match outcome {
            Ok(Ok(value)) => CallToolResult::structured(value),
            Ok(Err(refusal)) => refusal.into_reply()?,
            Err(_) => {
                let server = T::NAME;
                let message = format!("`{name}` met a bug in {server}; report it with the log");
                return Err(ErrorData::internal_error(message, None));
            }
        };
        Ok(CallToolResponse::Complete(result))
    }
}
