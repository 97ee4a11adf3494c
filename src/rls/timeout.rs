//! How long a call may wait for the store, given its `grpc-timeout`.

use std::time::Duration;

use http::HeaderMap;
use tokio::time::Instant;

const GRPC_TIMEOUT: &str = "grpc-timeout";

/// The caller's clock started before the call got here and runs until the reply is back, and a timer may fire
/// a millisecond late. So a quarter of its timeout is kept in hand, within these bounds.
const LEAST_MARGIN: Duration = Duration::from_millis(2);
const MOST_MARGIN: Duration = Duration::from_millis(500);

pub(super) fn of(headers: &HeaderMap) -> Option<Duration> {
    // A call has so few headers that looking at each costs less than hashing the name.
    parse(
        headers
            .iter()
            .find(|(name, _)| name.as_str() == GRPC_TIMEOUT)?
            .1
            .as_bytes(),
    )
}

/// It runs from when the headers `arrived`: queueing, and reading and decoding the body, use up the caller's time too.
pub(crate) fn deadline(headers: &HeaderMap, arrived: Instant) -> Option<Instant> {
    arrived.checked_add(patience(of(headers)?))
}

pub(super) fn patience(timeout: Duration) -> Duration {
    timeout
        - (timeout / 4)
            .clamp(LEAST_MARGIN, MOST_MARGIN)
            .min(timeout / 2)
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
        let of = |value| of(&HeaderMap::from_iter([header(value)])).map(patience);
        for (value, micros) in valid {
            assert_eq!(of(value), Some(Duration::from_micros(micros)), "{value}");
        }
        assert_eq!(["", "20", "-1S"].map(of), [None; 3]);
    }
}
