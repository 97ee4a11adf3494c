//! Logs the start and the end of an outage once per process, however many workers and calls meet it.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::Mutex;

/// What the log says at the start and at the end.
type Wording = [&'static str; 2];

/// For each subject that is down: since when, and how many workers find it so.
static OUTAGES: Mutex<BTreeMap<(Wording, String), (Instant, usize)>> = Mutex::new(BTreeMap::new());

/// One worker's view of whether something is down.
pub(crate) struct Outage {
    kind: &'static str,
    subject: (Wording, String),
    down: bool,
}

impl Outage {
    pub(crate) fn of(kind: &'static str, subject: String) -> Self {
        Self {
            kind,
            subject: (["is down", "is back"], subject),
            down: false,
        }
    }

    /// For a server that answers, but does not count.
    pub(crate) fn of_counting(kind: &'static str, subject: String) -> Self {
        Self {
            kind,
            subject: (["refuses to count", "counts again"], subject),
            down: false,
        }
    }

    pub(crate) fn begin(&mut self, cause: &str) {
        if std::mem::replace(&mut self.down, true) {
            return;
        }
        let workers = {
            let mut outages = OUTAGES.lock();
            let (_, workers) = outages
                .entry(self.subject.clone())
                .or_insert((Instant::now(), 0));
            *workers += 1;
            *workers
        };
        if workers == 1 {
            tracing::warn!(
                node = self.subject.1,
                cause,
                "{} {}",
                self.kind,
                self.subject.0[0]
            );
        }
    }

    pub(crate) fn end(&mut self) {
        if let Some(lasted_ms) = self.leave() {
            tracing::info!(
                node = self.subject.1,
                lasted_ms,
                "{} {}",
                self.kind,
                self.subject.0[1]
            );
        }
    }

    /// How many milliseconds it lasted, if this worker was the last in it.
    fn leave(&mut self) -> Option<u64> {
        if !std::mem::take(&mut self.down) {
            return None;
        }
        let mut outages = OUTAGES.lock();
        let (_, workers) = outages.get_mut(&self.subject)?;
        *workers -= 1;
        if *workers > 0 {
            None
        } else {
            Some(outages.remove(&self.subject)?.0.elapsed().as_millis() as u64)
        }
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        if let Some(lasted_ms) = self.leave() {
            tracing::info!(
                node = self.subject.1,
                lasted_ms,
                "this {} is no longer used",
                self.kind
            );
        }
    }
}
