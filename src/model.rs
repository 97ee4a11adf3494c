//! The words that every other module speaks. No I/O happens here, and all times are whole milliseconds.

mod answer;
mod digest;
mod key;
mod limit;
mod operation;
mod request;
mod time;
mod window;
mod zone;

pub(crate) use answer::{Answer, Source, StoreError};
pub(crate) use digest::ValueDigest;
pub(crate) use key::{Counted, CountedAs, Key, KeyFormat, KeyParts, KeyText};
pub(crate) use limit::{
    Algorithm, Allowance, FailurePolicy, MAX_LOG_LIMIT, Meter, Overdraft, RateLimit, Terms, narrow,
};
pub(crate) use operation::{
    Action, MAX_BATCH, MAX_COUNT, Operation, RECEIPT_SLACK, Verdict, Verdicts,
};
pub(crate) use request::{
    Descriptor, Entry, HoldId, Intent, MAX_DESCRIPTORS, MAX_ENTRIES, MAX_REQUEST_BYTES, Request,
    RequestedLimit,
};
pub(crate) use time::{Micros, Now};
pub(crate) use window::{Align, DEFAULT_MAX_HOLD, MAX_WINDOW_MS, Millis, Unit, Window};
pub(crate) use zone::Zone;
