//! What each rule has counted in the last few seconds, for ranking. It costs nothing until the console is open: the
//! polls themselves take the samples that later polls are compared with.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::runtime::ActiveRules;

/// A poll is compared with a sample that is at least this old, if there is one.
const SPAN: Duration = Duration::from_secs(4);
/// A comparison over longer than this would not tell what is happening now.
const MAX_AGE: Duration = Duration::from_secs(60);

struct Sample<T> {
    at: Instant,
    /// A reload gives the rules new ids.
    of: Weak<ActiveRules>,
    totals: Arc<[T]>,
}

pub(super) struct Samples<T>(Mutex<Vec<Sample<T>>>);

impl<T> Default for Samples<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Samples<T> {
    /// Takes each rule's totals now, and gives those of a little earlier.
    pub(super) fn earlier(&self, rules: &Arc<ActiveRules>, totals: &Arc<[T]>) -> Arc<[T]> {
        let mut samples = self.0.lock();
        samples.retain(|sample| sample.of.as_ptr() == Arc::as_ptr(rules) && sample.at.elapsed() < MAX_AGE);
        if samples.last().is_none_or(|sample| sample.at.elapsed() >= SPAN) {
            samples.push(Sample { at: Instant::now(), of: Arc::downgrade(rules), totals: totals.clone() });
        }
        if samples.len() > 2 {
            samples.remove(0);
        }
        samples.first().map_or(totals, |sample| &sample.totals).clone()
    }
}
