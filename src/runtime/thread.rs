//! A worker's thread, which has a single-threaded runtime. So nothing that a call touches moves
//! between threads.

use std::io;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

/// How long tasks may go on after the drop, so that a library's workers can pay what they owe.
const LINGER: Duration = Duration::from_secs(2);

/// Its thread ends soon after it is dropped.
pub(crate) struct WorkerThread {
    handle: Handle,
    _alive: oneshot::Sender<()>,
}

impl WorkerThread {
    pub(crate) fn start(index: usize) -> io::Result<Self> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name("blocking")
            .build()?;
        let (alive, dropped) = oneshot::channel();
        let worker = Self {
            handle: runtime.handle().clone(),
            _alive: alive,
        };
        std::thread::Builder::new()
            .name(format!("worker-{index}"))
            .spawn(move || {
                runtime.block_on(async {
                    _ = dropped.await;
                    _ = timeout(LINGER, tasks_ended()).await;
                });
            })?;
        Ok(worker)
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Whatever `make` spawns runs on this worker.
    pub(crate) fn enter<T>(&self, make: impl FnOnce() -> T) -> T {
        let _entered = self.handle.enter();
        make()
    }
}

async fn tasks_ended() {
    while Handle::current().metrics().num_alive_tasks() > 0 {
        sleep(Duration::from_millis(10)).await;
    }
}
