//! Cuts a call's wait short when the server stops or the caller has gone. rmcp's own way to stop would also cut
//! off the replies.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::{Arguments, Call, Refusal, Task, Tool, Tools};

pub struct Interruptible<T> {
    tools: Arc<T>,
    interrupt: CancellationToken,
    hasher: RandomState,
    resendable: Mutex<Vec<Running>>,
}

struct Running {
    /// Of its tool and its arguments.
    hash: u64,
    broken: CancellationToken,
    ended: CancellationToken,
}

impl<T: Tools> Interruptible<T> {
    pub fn new(tools: Arc<T>, interrupt: CancellationToken) -> Self {
        Self { tools, interrupt, hasher: RandomState::new(), resendable: Mutex::default() }
    }

    /// Notes a call that is `running`, and waits for equal ones that have broken: it is to find what they leave.
    async fn follow_broken(&self, running: Running) {
        let broken: Vec<CancellationToken> = {
            let mut all = self.resendable.lock();
            all.retain(|it| !it.ended.is_cancelled());
            let equal = all.iter().filter(|it| it.hash == running.hash && it.broken.is_cancelled());
            let broken = equal.map(|it| it.ended.clone()).collect();
            all.push(running);
            broken
        };
        for ended in broken {
            ended.cancelled().await;
        }
    }
}

impl<T: Tools> Tools for Interruptible<T> {
    const NAME: &str = T::NAME;
    const VERSION: &str = T::VERSION;
    const INSTRUCTIONS: &str = T::INSTRUCTIONS;
    const HAS_TASKS: bool = T::HAS_TASKS;

    fn list(&self) -> Vec<Tool> {
        self.tools.list()
    }

    async fn call(&self, name: &str, arguments: Arguments, call: Call) -> Result<Value, Refusal> {
        let ((call, interrupt), ended) = (call.interruptible(), CancellationToken::new());
        let _end = ended.clone().drop_guard();
        if call.may_be_resent() {
            let hash = self.hasher.hash_one((name, &arguments));
            self.follow_broken(Running { hash, broken: call.breaking(), ended }).await;
        }
        let mut work = std::pin::pin!(self.tools.call(name, arguments, call.clone()));
        tokio::select! {
            result = work.as_mut() => return result,
            () = self.interrupt.cancelled() => {}
            () = call.abandoned() => {}
        }
        interrupt.cancel();
        work.await
    }

    async fn task(&self, id: &str, cancel: bool) -> Result<Task, Refusal> {
        self.tools.task(id, cancel).await
    }
}
