//! The busiest subjects of about the last minute, in constant memory.
//!
//! Each worker keeps Misra-Gries summaries of its calls and of its denials. A summary tracks up to
//! [`CAPACITY`] subjects, each with a credit that its calls raise. A new subject that finds it full
//! takes one credit from all, and those left with none are removed. Each such round uses up
//! `CAPACITY` calls. So a subject with more than one in `CAPACITY` of the calls always stays, and
//! its count is short by at most that share: 1,000 of a million calls. No count is too high.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

const CAPACITY: usize = 1024;
/// Summaries are begun afresh after each period, and the last four are read: 60 to 80 seconds.
const PERIOD: Duration = Duration::from_secs(20);
const PERIODS: u32 = 4;

/// The same for all workers, so that their summaries can be merged.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// One worker's summaries. Only that worker writes, so it waits for the lock only while a reader
/// makes a short copy.
#[derive(Default)]
pub(crate) struct Top(Mutex<Periods>);

#[derive(Default)]
struct Periods {
    current: Option<Period>,
    /// Oldest first.
    past: VecDeque<Arc<Period>>,
}

#[derive(Clone)]
struct Period {
    start: Instant,
    calls: Summary,
    /// Kept apart, to find a client that has few of the calls but many of the denials.
    denials: Summary,
}

#[derive(Clone, Default)]
struct Summary {
    subjects: HashMap<u64, Tracked>,
    was_full: bool,
}

#[derive(Clone)]
struct Tracked {
    credit: u64,
    /// Its calls since it entered the summary.
    seen: u64,
    /// Once the summary has been full, most new subjects never call again. So one gets its label,
    /// which allocates, only at its second call.
    label: Option<Arc<[u8]>>,
}

/// What one subject was seen to do.
#[derive(Debug)]
pub(crate) struct Activity {
    pub label: Arc<[u8]>,
    pub calls: u64,
    pub denied: u64,
}

impl Top {
    /// `label` is called at most once for each entry of a summary. Its length must be bounded.
    pub(crate) fn record(
        &self,
        now: Instant,
        subject: impl Hash,
        denied: bool,
        label: impl Fn() -> Arc<[u8]>,
    ) {
        self.add(now, subject, [1, denied.into()], label);
    }

    /// As `record`, for so many calls, of which so many were denied.
    pub(crate) fn add(
        &self,
        now: Instant,
        subject: impl Hash,
        [calls, denied]: [u64; 2],
        label: impl Fn() -> Arc<[u8]>,
    ) {
        let id = HASHER.hash_one(subject);
        let Periods { current, past } = &mut *self.0.lock();
        if let Some(ended) = current.take_if(|period| now >= period.start + PERIOD) {
            past.retain(|period| period.is_recent(now));
            past.push_back(Arc::new(ended));
        }
        let period = current.get_or_insert_with(|| Period {
            start: now,
            calls: Summary::default(),
            denials: Summary::default(),
        });
        period.calls.add(id, calls, &label);
        period.denials.add(id, denied, &label);
    }

    /// The subjects of several workers, in no order.
    pub(crate) fn merge<'a>(
        parts: impl IntoIterator<Item = &'a Self>,
        now: Instant,
    ) -> Vec<Activity> {
        let mut activities = HashMap::<u64, Activity>::default();
        for part in parts {
            let periods: Vec<_> = {
                let Periods { current, past } = &*part.0.lock();
                past.iter()
                    .cloned()
                    .chain(current.clone().map(Arc::new))
                    .collect()
            };
            for period in periods.iter().filter(|period| period.is_recent(now)) {
                let calls = &period.calls.subjects;
                let denials = &period.denials.subjects;
                for (id, tracked) in calls
                    .iter()
                    .chain(denials.iter().filter(|(id, _)| !calls.contains_key(id)))
                {
                    let denial = denials.get(id);
                    let Some(label) = tracked.label.as_ref().or_else(|| denial?.label.as_ref())
                    else {
                        continue;
                    };
                    let activity = activities.entry(*id).or_insert(Activity {
                        label: label.clone(),
                        calls: 0,
                        denied: 0,
                    });
                    let denied = denial.map_or(0, |tracked| tracked.seen);
                    activity.calls += tracked.seen.max(denied);
                    activity.denied += denied;
                }
            }
        }
        activities.into_values().collect()
    }
}

impl Period {
    fn is_recent(&self, now: Instant) -> bool {
        now < self.start + PERIOD * PERIODS
    }
}

impl Summary {
    fn add(&mut self, id: u64, calls: u64, label: &impl Fn() -> Arc<[u8]>) {
        if calls == 0 {
            return;
        }
        if let Some(tracked) = self.subjects.get_mut(&id) {
            tracked.credit += calls;
            tracked.seen += calls;
            tracked.label.get_or_insert_with(label);
        } else if self.subjects.len() < CAPACITY {
            let label = (calls > 1 || !self.was_full).then(label);
            self.subjects.insert(
                id,
                Tracked {
                    credit: calls,
                    seen: calls,
                    label,
                },
            );
        } else {
            self.was_full = true;
            let taken = if calls == 1 {
                1
            } else {
                self.subjects
                    .values()
                    .map(|tracked| tracked.credit)
                    .fold(calls, u64::min)
            };
            self.subjects.retain(|_, tracked| {
                tracked.credit -= taken;
                tracked.credit > 0
            });
            self.add(id, calls - taken, label);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(top: &Top, now: Instant, subject: u32, denied: bool) {
        top.record(now, subject, denied, || subject.to_be_bytes().into());
    }

    fn activity(parts: &[Top], now: Instant, subject: u32) -> Option<(u64, u64)> {
        let all = Top::merge(parts, now);
        all.iter()
            .find(|activity| *activity.label == subject.to_be_bytes())
            .map(|activity| (activity.calls, activity.denied))
    }

    #[test]
    fn one_percent_of_the_calls_is_found_among_a_million_others_and_so_is_the_only_one_denied() {
        let workers = [Top::default(), Top::default()];
        let start = Instant::now();
        let mut random = fastrand::Rng::with_seed(1);
        let mut busy = 0;
        let at = |call: u32| start + Duration::from_micros(u64::from(call) * 50);
        for call in 0..1_000_000 {
            let worker = &workers[random.usize(..2)];
            record(worker, at(call), call + 2, false);
            if random.u8(..99) == 0 {
                record(worker, at(call), 0, false);
                busy += 1;
            }
            if call % 100_000 == 0 {
                record(worker, at(call), 1, true);
            }
        }
        let end = at(1_000_000);
        let (calls, denied) = activity(&workers, end, 0).unwrap();
        assert!(
            calls <= busy && calls > busy - 1000 && denied == 0,
            "{calls} of {busy}"
        );
        assert_eq!(activity(&workers, end, 1), Some((10, 10)));
        assert!(Top::merge(&workers, end).len() == 2);
    }

    #[test]
    fn a_call_is_remembered_for_a_minute_and_not_for_long_after() {
        let top = [Top::default()];
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        for second in 0..300 {
            record(&top[0], at(second), 0, second % 2 == 0);
            let (calls, _) = activity(&top, at(second), 0).unwrap();
            assert!(
                (60.min(second + 1)..=80).contains(&calls),
                "{calls} at {second}"
            );
        }
        assert_eq!(top[0].0.lock().past.len(), 3);
        assert_eq!(activity(&top, at(380), 0), None);
    }
}
