//! Where the calls of a gRPC connection run.

use std::sync::Arc;

use futures_util::FutureExt;

use super::Services;

/// Gives each call a task. An overloaded worker first takes the call as far as it can go at once: a dropped call
/// then needs no task, and the work on each call counts towards the wait of the next.
#[derive(Clone)]
pub(crate) struct CallExecutor(pub Arc<Services>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for CallExecutor {
    fn execute(&self, call: F) {
        if !self.0.backlog.lock().is_overloaded() {
            tokio::spawn(call);
            return;
        }
        let mut call = Box::pin(call);
        if call.as_mut().now_or_never().is_none() {
            tokio::spawn(call);
        }
    }
}
