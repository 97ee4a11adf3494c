//! `RateLimit-Policy` and `RateLimit`, as draft-ietf-httpapi-ratelimit-headers-10 has them.
//!
//! Both are lists of structured fields with one item for each limit, under the same unique names.
//! They are printable ASCII, and hold nothing of the request.

use std::fmt::Write;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::Reading;

/// A call may have thousands of limits, and proxies refuse headers of that size.
const MAX_ITEMS: usize = 64;
/// The largest integer of a structured field.
const MAX_INTEGER: u64 = 999_999_999_999_999;
/// Besides bytes that are not ASCII.
const NOT_IN_A_STRING: &AsciiSet = &CONTROLS.add(b'"').add(b'\\');

/// Both headers, by their names in lower case. There are none without a limit.
pub(crate) fn ietf_headers<'r>(
    readings: impl Iterator<Item = &'r Reading>,
) -> Option<[(&'static str, String); 2]> {
    let mut readings: Vec<&Reading> = readings.collect();
    if readings.len() > MAX_ITEMS {
        readings.sort_by_key(|reading| reading.remaining());
        readings.truncate(MAX_ITEMS);
    }
    let mut policies = String::new();
    let mut standings = String::new();
    let mut names = Vec::new();
    for reading in readings {
        let own = utf8_percent_encode(&reading.public_name(), NOT_IN_A_STRING).to_string();
        let numbered = (2..).map(|number| format!("{own}-{number}"));
        let name = std::iter::once(own.clone())
            .chain(numbered)
            .find(|name| !names.contains(name))?;
        let quota = reading.limit.requests_per_unit.min(MAX_INTEGER);
        // A bucket's burst can hold more than its rate.
        let left = reading.remaining().min(quota);
        let comma = if names.is_empty() { "" } else { ", " };
        // Writing to a `String` cannot fail.
        _ = match reading.window() {
            Some(window) => write!(
                policies,
                "{comma}\"{name}\";q={quota};w={}",
                window.seconds()
            ),
            None => write!(
                policies,
                "{comma}\"{name}\";q={quota};qu=\"concurrent-requests\""
            ),
        };
        _ = write!(
            standings,
            "{comma}\"{name}\";r={left};t={}",
            reading.wait().div_ceil(1000)
        );
        names.push(name);
    }
    (!names.is_empty()).then_some([("ratelimit-policy", policies), ("ratelimit", standings)])
}
