//! Refuses a request with too many descriptors or entries, by counting them before it is decoded.
//!
//! An empty entry takes two bytes on the wire and about sixty in memory, so a request of 4 MiB
//! could otherwise take 150 MiB.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tower::BoxError;

use crate::model::{MAX_DESCRIPTORS, MAX_ENTRIES};
use crate::runtime::Refusal;

/// Checks a `RateLimitRequest` in protobuf.
pub(crate) fn check_protobuf(request: &[u8]) -> Result<(), BoxError> {
    const DESCRIPTORS: u32 = 2;
    const ENTRIES: u32 = 1;
    if request.len() <= 2 * MAX_DESCRIPTORS {
        return Ok(());
    }
    let descriptors = repeated(request, DESCRIPTORS);
    check_descriptors(descriptors.take(MAX_DESCRIPTORS + 1).count())?;
    let entries =
        repeated(request, DESCRIPTORS).flat_map(|descriptor| repeated(descriptor, ENTRIES));
    check_entries(entries.take(MAX_ENTRIES + 1).count())
}

/// Checks a `RateLimitRequest` in JSON.
pub(crate) fn check_json(request: &[u8]) -> Result<(), BoxError> {
    #[derive(Deserialize)]
    struct RequestOutline<T> {
        descriptors: Option<Vec<T>>,
    }
    let descriptors = serde_json::from_slice::<RequestOutline<IgnoredAny>>(request)?.descriptors;
    check_descriptors(descriptors.map_or(0, |descriptors| descriptors.len()))?;
    let descriptors =
        serde_json::from_slice::<RequestOutline<EntriesOutline>>(request)?.descriptors;
    let entries = descriptors.iter().flatten().map(EntriesOutline::count);
    check_entries(entries.sum())
}

/// Checks a JSON object with `entries`. A malformed one passes: its own parser explains better.
pub(crate) fn check_subject(body: &[u8]) -> Result<(), BoxError> {
    if body.len() <= 2 * MAX_ENTRIES {
        return Ok(());
    }
    match serde_json::from_slice::<EntriesOutline>(body) {
        Ok(outline) => check_entries(outline.count()),
        Err(_) => Ok(()),
    }
}

/// A list of ignored items takes no memory.
#[derive(Deserialize)]
struct EntriesOutline {
    entries: Option<Vec<IgnoredAny>>,
}

impl EntriesOutline {
    fn count(&self) -> usize {
        self.entries.as_ref().map_or(0, Vec::len)
    }
}

fn check_descriptors(count: usize) -> Result<(), BoxError> {
    if count > MAX_DESCRIPTORS {
        Err(Refusal::TooManyDescriptors.into())
    } else {
        Ok(())
    }
}

fn check_entries(count: usize) -> Result<(), BoxError> {
    if count > MAX_ENTRIES {
        Err(format!("a request may have at most {MAX_ENTRIES} entries").into())
    } else {
        Ok(())
    }
}

/// The bytes of each message in the field `wanted`. It stops at malformed input, as decoding will.
pub(crate) fn repeated(mut message: &[u8], wanted: u32) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let (field, kind) = decode_key(&mut message).ok()?;
            if (field, kind) == (wanted, WireType::LengthDelimited) {
                let length = decode_varint(&mut message).ok()?;
                return message.split_off(..usize::try_from(length).ok()?);
            }
            skip_field(kind, field, &mut message, DecodeContext::default()).ok()?;
        }
    })
}
