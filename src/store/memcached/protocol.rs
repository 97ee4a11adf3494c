//! The four commands of Memcached's text protocol that weir uses, and their replies.
//!
//! A reply does not say which command it answers, so anything that could put them out of step ends
//! the connection.

use std::io::{self, Write};
use std::time::Duration;

/// An expiry that has passed already.
pub(super) const EXPIRED: i32 = -1;
const NEVER: i32 = 0;
const DAY: u64 = 24 * 60 * 60;
/// The server reads a larger expiry as a Unix time.
const LONGEST_RELATIVE: u64 = 30 * DAY;
const MAX_KEY: usize = 250;
const MAX_LINE: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum MemcachedReply<'a> {
    Version,
    Item { value: &'a [u8], version: u64 },
    Miss,
    Stored,
    Conflict,
    ServerError(&'a str),
}

pub(super) fn is_key(key: &str) -> bool {
    (1..=MAX_KEY).contains(&key.len())
        && key
            .bytes()
            .all(|byte| byte != b' ' && !byte.is_ascii_control())
}

/// An expiry that keeps an item for at least `lifetime`. `unix_time` is in seconds.
pub(super) fn expiry(lifetime: Option<Duration>, unix_time: impl FnOnce() -> u64) -> i32 {
    // One second to round up, and one because the server's clock ticks once a second.
    let Some(seconds) = lifetime.map(|lifetime| lifetime.as_secs().saturating_add(2)) else {
        return NEVER;
    };
    // A date is read by the server's clock, which the extra day allows to be ahead of ours.
    let expiry = if seconds <= LONGEST_RELATIVE {
        seconds
    } else {
        seconds.saturating_add(unix_time() + DAY)
    };
    // The server has no dates past January 2038.
    i32::try_from(expiry).unwrap_or(NEVER)
}

pub(super) fn version(out: &mut Vec<u8>) {
    out.extend_from_slice(b"version\r\n");
}

pub(super) fn gets(out: &mut Vec<u8>, key: &str) {
    // Writing to a `Vec` cannot fail.
    let _ = write!(out, "gets {key}\r\n");
}

/// Stores only if the item still has `version`, or without one if there is no item.
pub(super) fn store(out: &mut Vec<u8>, key: &str, value: &[u8], expiry: i32, version: Option<u64>) {
    let _ = match version {
        Some(version) => write!(out, "cas {key} 0 {expiry} {} {version}\r\n", value.len()),
        None => write!(out, "add {key} 0 {expiry} {}\r\n", value.len()),
    };
    out.extend_from_slice(value);
    out.extend_from_slice(b"\r\n");
}

/// The length of the reply that `bytes` start with, if all of it is there.
pub(super) fn frame(bytes: &[u8]) -> io::Result<Option<usize>> {
    Ok(read(bytes)?.map(|(_, length)| length))
}

/// The first reply and its length, if all of it is there.
pub(super) fn read(bytes: &[u8]) -> io::Result<Option<(MemcachedReply<'_>, usize)>> {
    const END: &[u8] = b"\r\nEND\r\n";
    let invalid = || io::Error::from(io::ErrorKind::InvalidData);
    let Some(start) = memchr::memchr(b'\n', bytes).map(|last| last + 1) else {
        return if bytes.len() < MAX_LINE {
            Ok(None)
        } else {
            Err(invalid())
        };
    };
    let line = str::from_utf8(&bytes[..start])
        .map_err(|_| invalid())?
        .trim_end();
    let reply = match line.split_once(' ').unwrap_or((line, "")) {
        ("VALUE", rest) => {
            let (length, version) = header(rest).ok_or_else(invalid)?;
            let Some(body) = bytes[start..].get(..length as usize + END.len()) else {
                return Ok(None);
            };
            let value = body.strip_suffix(END).ok_or_else(invalid)?;
            return Ok(Some((
                MemcachedReply::Item { value, version },
                start + body.len(),
            )));
        }
        ("END", _) => MemcachedReply::Miss,
        ("STORED", _) => MemcachedReply::Stored,
        ("NOT_STORED" | "EXISTS" | "NOT_FOUND", _) => MemcachedReply::Conflict,
        ("VERSION", _) => MemcachedReply::Version,
        ("SERVER_ERROR", text) => MemcachedReply::ServerError(text),
        _ => return Err(invalid()),
    };
    Ok(Some((reply, start)))
}

/// The length and the version, from `<key> <flags> <length> <version>`.
fn header(text: &str) -> Option<(u32, u64)> {
    let mut words = text.rsplit(' ');
    let version = words.next()?.parse().ok()?;
    Some((words.next()?.parse().ok()?, version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expiry_is_relative_up_to_30_days_then_a_date_and_then_never() {
        const NOW: u64 = 1_800_000_000;
        let after =
            |seconds| u64::try_from(expiry(Some(Duration::from_secs(seconds)), || NOW)).unwrap();
        assert_eq!(
            [after(0), after(60), after(30 * DAY - 2)],
            [2, 62, 30 * DAY]
        );
        assert_eq!(after(30 * DAY - 1), NOW + 31 * DAY + 1);
        assert_eq!([after(20 * 365 * DAY), after(u64::MAX)], [0, 0]);
        assert_eq!(expiry(None, || NOW), NEVER);
    }

    #[test]
    fn replies_are_read_one_by_one_when_whole_and_a_value_may_look_like_a_reply() {
        let mut bytes = &b"VALUE k 0 5 77\r\nEND\r\n\r\nEND\r\nEND\r\nEXISTS\r\nSTORED\r\n"[..];
        let item = MemcachedReply::Item {
            value: b"END\r\n",
            version: 77,
        };
        for expected in [
            item,
            MemcachedReply::Miss,
            MemcachedReply::Conflict,
            MemcachedReply::Stored,
        ] {
            let (reply, length) = read(bytes).unwrap().unwrap();
            assert_eq!(reply, expected);
            assert!((0..length).all(|cut| read(&bytes[..cut]).unwrap().is_none()));
            bytes = &bytes[length..];
        }
    }

    #[test]
    fn an_unknown_reply_is_an_error() {
        for text in [
            "ERROR\r\n",
            "-ERR redis\r\n",
            "VALUE k 0 1 7\r\nab\r\nEND\r\n",
            &"x".repeat(MAX_LINE),
        ] {
            assert!(read(text.as_bytes()).is_err(), "{text:?}");
        }
    }
}
