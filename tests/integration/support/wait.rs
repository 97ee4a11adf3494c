//! Waiting for conditions, so that no test depends on the speed of the machine.

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

/// How long anything may take before a test calls it stuck.
pub(crate) const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `condition` holds. `what` completes "timed out waiting until".
#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_some(what, || condition().then_some(()));
}

/// Polls until `probe` gives a value.
#[track_caller]
pub(crate) fn eventually_some<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(
            start.elapsed() < TEST_TIMEOUT,
            "timed out waiting until {what}"
        );
        sleep(Duration::from_millis(20));
    }
}

/// Returns once at least `needed` is left of the current epoch-aligned window.
pub(crate) fn wait_for_time_in_window(window: Duration, needed: Duration) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let left = window - Duration::from_nanos((now.as_nanos() % window.as_nanos()) as u64);
    if left < needed {
        sleep(left);
    }
}
