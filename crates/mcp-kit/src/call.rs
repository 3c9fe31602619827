//! A tool's line to its caller while the call runs.

use std::sync::Arc;
use std::time::Duration;

use axum::http::request::Parts;
use rmcp::model::{ProgressNotificationParam, ProgressToken, ProtocolVersion};
use rmcp::service::RequestContext;
use rmcp::{Peer, RoleServer};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::Task;
use crate::http::Line;

/// Hosts that read a notification and the reply together may handle the reply first. They then
/// take the notification for one about an unknown call, and some hang up.
const PAUSE_BEFORE_REPLY: Duration = Duration::from_millis(10);

/// One running call.
#[derive(Clone)]
pub struct Call {
    interrupted: CancellationToken,
    progress: Option<Arc<Progress>>,
    /// Over HTTP only.
    line: Option<Arc<Line>>,
    /// Given if the client takes a task in place of a result.
    task: Option<Arc<parking_lot::Mutex<Option<Task>>>>,
    may_be_resent: bool,
}

struct Progress {
    peer: Peer<RoleServer>,
    token: ProgressToken,
    /// Held while sending, so that notifications leave in the order of their numbers.
    sent: Mutex<Sent>,
}

#[derive(Default)]
struct Sent {
    count: u64,
    last: Option<Instant>,
    ended: bool,
}

impl Call {
    pub(crate) fn new(context: RequestContext<RoleServer>) -> Self {
        let task =
            context.client_capabilities().filter(|it| it.supports_tasks()).map(|_| Arc::default());
        let may_be_resent = context
            .protocol_version()
            .is_some_and(|it| it.as_str() >= ProtocolVersion::V_2026_07_28.as_str());
        let RequestContext { ct, peer, meta, extensions, .. } = context;
        let progress = |token| Arc::new(Progress { peer, token, sent: Mutex::default() });
        let line = extensions.get::<Parts>().and_then(|head| head.extensions.get()).cloned();
        Self {
            interrupted: ct,
            progress: meta.get_progress_token().map(progress),
            line,
            task,
            may_be_resent,
        }
    }

    pub fn takes_tasks(&self) -> bool {
        self.task.is_some()
    }

    /// Has the reply be this `task`, if the client takes one.
    pub fn continue_as(&self, task: Task) {
        if let Some(place) = &self.task {
            *place.lock() = Some(task);
        }
    }

    pub(crate) fn take_task(&self) -> Option<Task> {
        self.task.as_ref()?.lock().take()
    }

    /// Its revision cannot resume a broken stream, so the client would send the call again.
    pub fn may_be_resent(&self) -> bool {
        self.may_be_resent
    }

    /// Its connection has gone and cannot be resumed, so no reply will arrive.
    pub fn is_broken(&self) -> bool {
        self.may_be_resent && self.breaking().is_cancelled()
    }

    pub(crate) fn breaking(&self) -> CancellationToken {
        self.line.as_ref().map(|line| line.hung_up()).unwrap_or_default()
    }

    /// Resolves when the call is cancelled or the host is leaving: reply now with what there is.
    pub async fn interrupted(&self) {
        self.interrupted.cancelled().await;
    }

    /// This call, and a further way to interrupt it.
    pub(crate) fn interruptible(self) -> (Self, CancellationToken) {
        let interrupted = self.interrupted.child_token();
        (Self { interrupted: interrupted.clone(), ..self }, interrupted)
    }

    /// Resolves when the caller has hung up, and cannot come back for the reply.
    pub(crate) async fn abandoned(&self) {
        let Some(line) = &self.line else { return std::future::pending().await };
        // The lock is held only while an event is being sent.
        let has_sent =
            |progress: &Progress| !matches!(progress.sent.try_lock(), Ok(sent) if sent.count == 0);
        line.abandoned(|| self.progress.as_deref().is_some_and(has_sent)).await;
    }

    /// Sends a progress notification, if the caller asked for them and has no reply yet.
    /// Waits while the host is not reading.
    pub async fn progress(&self, message: String) {
        let Some(progress) = &self.progress else { return };
        let mut sent = progress.sent.lock().await;
        if sent.ended {
            return;
        }
        sent.count += 1;
        // Also before sending, as this future may be dropped with its notification on the way.
        sent.last = Some(Instant::now());
        let notification =
            ProgressNotificationParam::new(progress.token.clone(), sent.count as f64);
        // This fails only when the caller has gone, which `interrupted` reports.
        let _ = progress.peer.notify_progress(notification.with_message(message)).await;
        sent.last = Some(Instant::now());
    }

    /// Resolves when it is safe to send the reply.
    pub(crate) async fn end_progress(&self) {
        let Some(progress) = &self.progress else { return };
        let mut sent = progress.sent.lock().await;
        sent.ended = true;
        if let Some(last) = sent.last {
            tokio::time::sleep_until(last + PAUSE_BEFORE_REPLY).await;
        }
    }
}
