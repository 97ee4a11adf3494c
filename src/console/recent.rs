//! What each rule has counted in the last few seconds, for ranking. It costs nothing until the console is open: the
//! polls themselves take the samples that later polls are compared with.

use std::ops::AddAssign;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;

use crate::metrics::Series;
use crate::runtime::ActiveRules;

/// A poll is compared with a sample that is at least this old, if there is one.
const SPAN: Duration = Duration::from_secs(4);
/// A comparison over longer than this would not tell what is happening now.
const MAX_AGE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Counts {
    pub allowed: u64,
    pub denied: u64,
    pub shadow: u64,
}

impl AddAssign<&Series> for Counts {
    fn add_assign(&mut self, series: &Series) {
        self.allowed += series.allowed.get();
        self.denied += series.denied.get();
        self.shadow += series.shadow.get();
    }
}

struct Sample {
    at: Instant,
    /// A reload gives the rules new ids.
    of: Weak<ActiveRules>,
    totals: Arc<[Counts]>,
}

#[derive(Default)]
pub(super) struct RecentCounts(Mutex<Vec<Sample>>);

impl RecentCounts {
    /// Takes each rule's totals now, and gives those of a little earlier.
    pub(super) fn earlier(
        &self,
        rules: &Arc<ActiveRules>,
        totals: &Arc<[Counts]>,
    ) -> Arc<[Counts]> {
        let mut samples = self.0.lock();
        samples.retain(|sample| {
            sample.of.as_ptr() == Arc::as_ptr(rules) && sample.at.elapsed() < MAX_AGE
        });
        if samples
            .last()
            .is_none_or(|sample| sample.at.elapsed() >= SPAN)
        {
            samples.push(Sample {
                at: Instant::now(),
                of: Arc::downgrade(rules),
                totals: totals.clone(),
            });
        }
        if samples.len() > 2 {
            samples.remove(0);
        }
        samples
            .first()
            .map_or(totals, |sample| &sample.totals)
            .clone()
    }
}
