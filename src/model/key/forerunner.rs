//! The name under which envoyproxy/ratelimit counts the same subject: its prefix, the domain and each key and value,
//! each followed by `_`, and then the window's start in Unix seconds. Under `share_threshold` the value is the pattern.

use std::sync::Arc;

use super::Counted;
use crate::model::{Algorithm, Align, Meter, Unit};

/// A worker's caches hold these names, so they must be small.
const MAX_BYTES: usize = 1024;

/// All but the window's start, while it is being written.
pub(super) struct Forerunner(Option<Vec<u8>>);

impl Forerunner {
    /// Only for a window of an hour or more that the other service has too.
    pub(super) fn new(
        prefix: Option<&str>,
        Meter { algorithm, window }: Meter,
        domain: &[u8],
    ) -> Self {
        let is_shared = || {
            let is_utc_month = window.align() == Align::Calendar
                && window.unit() == Unit::Month
                && window.zone().is_none();
            algorithm == Algorithm::FixedWindow
                && window.multiplier() == 1
                && window.seconds() >= Unit::Hour.seconds()
                && (window.align() == Align::Epoch || is_utc_month)
        };
        Self(
            prefix
                .filter(|_| is_shared())
                .map(|prefix| [prefix.as_bytes(), domain, b"_"].concat()),
        )
    }

    pub(super) fn push(&mut self, key: &[u8], counted: Counted) {
        let Some(name) = &mut self.0 else { return };
        let value = match counted {
            Counted::Value(value) => value,
            Counted::Pattern { kind: '*', text } => text.as_bytes(),
            Counted::Pattern { .. } | Counted::Network(_) => return self.0 = None,
        };
        if name.len() + key.len() + value.len() > MAX_BYTES {
            return self.0 = None;
        }
        [key, b"_", value, b"_"]
            .into_iter()
            .for_each(|part| name.extend_from_slice(part));
    }

    /// The other service refuses a request that is not UTF-8, so it has no count for one.
    pub(super) fn finish(self) -> Option<Arc<str>> {
        str::from_utf8(&self.0?).ok().map(Arc::from)
    }
}
