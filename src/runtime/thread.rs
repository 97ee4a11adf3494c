//! A thread with a single-threaded runtime. Nothing that a call touches moves between threads.

use std::io;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// Its thread ends when it is dropped.
pub(crate) struct WorkerThread {
    handle: Handle,
    _alive: oneshot::Sender<()>,
}

impl WorkerThread {
    pub(crate) fn start(index: usize) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().thread_name("blocking").build()?;
        let (alive, dropped) = oneshot::channel();
        let worker = Self { handle: runtime.handle().clone(), _alive: alive };
        std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || runtime.block_on(dropped))?;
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
