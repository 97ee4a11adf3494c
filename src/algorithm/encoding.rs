//! A state as little-endian 64-bit words: its fields in order, or those of each hit, slot or estimate.
//! Stores keep these bytes, so changing them means a new format version in the key.

use super::{
    Estimates, FixedWindow, Kind, Lockout, SlidingCounter, SlidingLog, Slots, State, TokenBucket,
};
use crate::model::{Algorithm, MAX_COUNT, Meter};

impl State {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |words: &[u64]| out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        match &self.0 {
            Kind::FixedWindow(state) => put(&[state.count, state.end]),
            Kind::SlidingLog(state) => state.hits.iter().for_each(|hit| put(&[hit.time, hit.cost])),
            Kind::SlidingCounter(state) => put(&[state.start, state.previous, state.current]),
            Kind::TokenBucket(state) => {
                put(&[state.spent, state.fraction, state.as_of, state.expires])
            }
            Kind::Slots(slots) => slots
                .by_lapse
                .iter()
                .for_each(|&(lapse, id, _)| put(&[lapse, id])),
            Kind::Estimates(estimates) => put(estimates.open.as_flattened()),
            Kind::Lockout(state) => put(&[state.violations, state.until, state.expires]),
        }
    }

    /// No bytes are an unused counter. `None` if `step` could not have written these.
    pub(crate) fn decode(meter: Meter, bytes: &[u8]) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::unused(meter.algorithm));
        }
        let length = meter.window.millis();
        Some(Self(match meter.algorithm {
            Algorithm::FixedWindow => {
                let [count, end] = words(bytes)?;
                Kind::FixedWindow(FixedWindow { count, end })
            }
            Algorithm::SlidingLog => {
                let (mut log, mut newest, mut total) = (SlidingLog::default(), 0, 0);
                for hit in bytes.chunks(16) {
                    let [time, cost] =
                        words(hit).filter(|&[time, cost]| time >= newest && cost > 0)?;
                    (newest, total) = (
                        time,
                        Some(total + cost).filter(|&total| total <= MAX_COUNT)?,
                    );
                    log.push(time, cost);
                }
                Kind::SlidingLog(log)
            }
            Algorithm::SlidingCounter => {
                let [start, previous, current] =
                    words(bytes).filter(|[start, _, _]| start % length == 0)?;
                Kind::SlidingCounter(SlidingCounter {
                    start,
                    previous,
                    current,
                })
            }
            Algorithm::TokenBucket => {
                let [spent, fraction, as_of, expires] =
                    words(bytes).filter(|&[_, fraction, _, _]| fraction < length)?;
                Kind::TokenBucket(TokenBucket {
                    spent,
                    fraction,
                    as_of,
                    expires,
                })
            }
            Algorithm::Concurrent => {
                let mut slots = Slots::default();
                bytes
                    .chunks(16)
                    .try_for_each(|slot| words(slot).map(|[lapse, id]| slots.take(id, lapse)))?;
                Kind::Slots(Box::new(slots))
            }
            Algorithm::Estimate => Kind::Estimates(Estimates {
                open: bytes.chunks(24).map(words).collect::<Option<_>>()?,
            }),
            Algorithm::Lockout => {
                let [violations, until, expires] = words(bytes)?;
                Kind::Lockout(Lockout {
                    violations,
                    until,
                    expires,
                })
            }
        }))
    }
}

/// Exactly `N` words, each small enough for the algorithms' arithmetic.
pub(crate) fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let (chunks, []) = bytes.as_chunks::<8>() else {
        return None;
    };
    let words = <[[u8; 8]; N]>::try_from(chunks)
        .ok()?
        .map(u64::from_le_bytes);
    words.iter().all(|&word| word <= MAX_COUNT).then_some(words)
}
