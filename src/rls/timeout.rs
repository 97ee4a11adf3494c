//! The deadline of a call, from its `grpc-timeout` header.
//!
//! The caller's clock starts before the call gets here and runs until the reply is back, and a
//! timer may fire a millisecond late. So the deadline leaves a margin of a quarter of the timeout.

use std::time::Duration;

use http::HeaderMap;
use tokio::time::Instant;

const GRPC_TIMEOUT: &str = "grpc-timeout";

const MIN_MARGIN: Duration = Duration::from_millis(2);
const MAX_MARGIN: Duration = Duration::from_millis(500);

/// How long the caller waits. `None` if the header is absent or malformed.
pub(super) fn of(headers: &HeaderMap) -> Option<Duration> {
    // A call has so few headers that looking at each costs less than hashing the name.
    let mut headers = headers.iter();
    let (_, value) = headers.find(|(name, _)| name.as_str() == GRPC_TIMEOUT)?;
    parse(value.as_bytes())
}

/// When to stop waiting for the store. It counts from when the headers arrived, because queueing
/// and decoding use up the caller's time too.
pub(crate) fn deadline(headers: &HeaderMap, arrived: Instant) -> Option<Instant> {
    deadline_after(arrived, of(headers)?)
}

pub(super) fn deadline_after(arrived: Instant, timeout: Duration) -> Option<Instant> {
    arrived.checked_add(without_margin(timeout))
}

fn without_margin(timeout: Duration) -> Duration {
    let margin = (timeout / 4).clamp(MIN_MARGIN, MAX_MARGIN);
    timeout - margin.min(timeout / 2)
}

fn parse(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    let amount = u64::from(str::from_utf8(digits).ok()?.parse::<u32>().ok()?);
    Some(match unit {
        b'H' => Duration::from_secs(amount * 3600),
        b'M' => Duration::from_secs(amount * 60),
        b'S' => Duration::from_secs(amount),
        b'm' => Duration::from_millis(amount),
        b'u' => Duration::from_micros(amount),
        b'n' => Duration::from_nanos(amount),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_margin_is_kept_for_the_reply() {
        let valid = [
            ("20m", 15_000),
            ("20000u", 15_000),
            ("5m", 3_000),
            ("1m", 500),
            ("1M", 59_500_000),
            ("0n", 0),
        ];
        let header = |value: &str| (GRPC_TIMEOUT.parse().unwrap(), value.parse().unwrap());
        let of = |value| of(&HeaderMap::from_iter([header(value)])).map(without_margin);
        for (value, micros) in valid {
            assert_eq!(of(value), Some(Duration::from_micros(micros)), "{value}");
        }
        assert_eq!(["", "20", "-1S"].map(of), [None; 3]);
    }
}
