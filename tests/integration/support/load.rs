//! Steady load in the background, with a record of every call, for tests that break something
//! meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::wait::eventually;

/// Between one caller's calls. It leaves the processor to the servers, and to other tests.
const PAUSE: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(crate) struct Sample<T> {
    /// Which call this was, counted from 0 over all callers.
    pub(crate) number: usize,
    pub(crate) sent: Instant,
    pub(crate) answered: Instant,
    pub(crate) outcome: T,
}

pub(crate) struct Load<T> {
    stopping: Arc<AtomicBool>,
    samples: Arc<Mutex<Vec<Sample<T>>>>,
    callers: Vec<JoinHandle<()>>,
}

impl<T: Send + 'static> Load<T> {
    /// Each of `callers` threads repeats `call`, which is given the call's number.
    pub(crate) fn start(callers: usize, call: impl Fn(usize) -> T + Send + Sync + 'static) -> Self {
        let stopping = Arc::<AtomicBool>::default();
        let samples = Arc::<Mutex<Vec<_>>>::default();
        let call = Arc::new(call);
        let next = Arc::new(AtomicUsize::new(0));
        let spawn = |_| {
            let stopping = stopping.clone();
            let samples = samples.clone();
            let call = call.clone();
            let next = next.clone();
            thread::spawn(move || {
                while !stopping.load(SeqCst) {
                    let number = next.fetch_add(1, SeqCst);
                    let sent = Instant::now();
                    let outcome = call(number);
                    let answered = Instant::now();
                    samples.lock().push(Sample {
                        number,
                        sent,
                        answered,
                        outcome,
                    });
                    thread::sleep(PAUSE);
                }
            })
        };
        let callers = (0..callers).map(spawn).collect();
        Self {
            stopping,
            samples,
            callers,
        }
    }

    /// Waits until `count` calls sent from now on have ended.
    #[track_caller]
    pub(crate) fn run(&self, count: usize) {
        self.until("more calls have ended", count, |_| true);
    }

    /// Waits until `count` calls sent from now on have had an outcome that is `wanted`.
    #[track_caller]
    pub(crate) fn until(&self, what: &str, count: usize, wanted: impl Fn(&T) -> bool) {
        let since = Instant::now();
        eventually(what, || {
            self.samples
                .lock()
                .iter()
                .filter(|sample| sample.sent >= since && wanted(&sample.outcome))
                .count()
                >= count
        });
    }

    /// Lets the calls in flight end, and returns all calls in the order they were numbered.
    pub(crate) fn stop(mut self) -> Vec<Sample<T>> {
        self.stopping.store(true, SeqCst);
        for caller in self.callers.drain(..) {
            caller.join().expect("a caller panicked");
        }
        let mut samples = std::mem::take(&mut *self.samples.lock());
        samples.sort_by_key(|sample| sample.number);
        samples
    }
}

impl<T> Drop for Load<T> {
    fn drop(&mut self) {
        self.stopping.store(true, SeqCst);
    }
}
