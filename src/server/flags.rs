//! The kinds of value that several flags take.

use std::time::Duration;

pub(crate) fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

pub(crate) fn interval(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|interval| interval.as_millis() > 0).ok_or("it must be at least 1ms".into())
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration.as_secs() > u32::MAX.into() { Err("it is too long".into()) } else { Ok(duration) }
}
