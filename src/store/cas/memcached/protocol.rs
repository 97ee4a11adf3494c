//! The four commands of Memcached's text protocol that weir uses, and their replies.
//!
//! Replies carry no mark of their command, so anything that could put them out of step ends the connection.

use std::io::{self, Write};
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::MAX_VALUE;
use crate::store::StoreError;
use crate::store::cas::breaker::Fault;
use crate::store::foreign_value;

/// An expiry that has passed already.
pub(super) const EXPIRED: i32 = -1;
const NEVER: i32 = 0;
const DAY: u64 = 24 * 60 * 60;
/// The server reads a larger expiry as a Unix time.
const LONGEST_RELATIVE: u64 = 30 * DAY;
const MAX_KEY: usize = 250;
const MAX_LINE: u64 = 1024;

pub(super) enum Command<'a> {
    Version,
    Gets(&'a str),
    /// Stores only if the item still has `version`, or without one if there is no item.
    Store {
        key: &'a str,
        value: &'a [u8],
        expiry: i32,
        version: Option<u64>,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Reply {
    Version,
    Item {
        value: Vec<u8>,
        version: u64,
    },
    /// An item larger than any that weir writes.
    Oversized,
    Miss,
    Stored,
    Conflict,
    ServerError(String),
}

pub(super) fn is_key(key: &str) -> bool {
    (1..=MAX_KEY).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic())
}

/// An expiry that keeps an item for at least `lifetime`. `unix_time` is in seconds.
pub(super) fn expiry(lifetime: Option<Duration>, unix_time: impl FnOnce() -> u64) -> i32 {
    // One second to round up, and one because the server's clock ticks once a second.
    let Some(seconds) = lifetime.map(|lifetime| lifetime.as_secs().saturating_add(2)) else { return NEVER };
    // A date is read by the server's clock, which the extra day allows to be ahead of ours.
    let expiry = if seconds <= LONGEST_RELATIVE { seconds } else { seconds.saturating_add(unix_time() + DAY) };
    // The server has no dates past January 2038.
    i32::try_from(expiry).unwrap_or(NEVER)
}

impl Command<'_> {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        // Writing to a `Vec` cannot fail.
        let _ = match *self {
            Self::Version => write!(out, "version"),
            Self::Gets(key) => write!(out, "gets {key}"),
            Self::Store { key, value, expiry, version } => match version {
                Some(version) => write!(out, "cas {key} 0 {expiry} {} {version}\r\n", value.len()),
                None => write!(out, "add {key} 0 {expiry} {}\r\n", value.len()),
            }
            .and_then(|()| out.write_all(value)),
        };
        out.extend_from_slice(b"\r\n");
    }
}

impl Reply {
    /// `line` is scratch space.
    pub(super) async fn read(stream: &mut (impl AsyncBufRead + Unpin), line: &mut String) -> io::Result<Self> {
        read_line(stream, line).await?;
        let (word, rest) = line.trim_end().split_once(' ').unwrap_or((line.trim_end(), ""));
        let (length, version) = match word {
            "VALUE" => header(rest).ok_or(io::ErrorKind::InvalidData)?,
            "END" => return Ok(Self::Miss),
            "STORED" => return Ok(Self::Stored),
            "NOT_STORED" | "EXISTS" | "NOT_FOUND" => return Ok(Self::Conflict),
            "VERSION" => return Ok(Self::Version),
            "SERVER_ERROR" => return Ok(Self::ServerError(rest.to_owned())),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let reply = if length > MAX_VALUE {
            tokio::io::copy_buf(&mut stream.take(length as u64), &mut tokio::io::sink()).await?;
            Self::Oversized
        } else {
            let mut value = vec![0; length];
            stream.read_exact(&mut value).await?;
            Self::Item { value, version }
        };
        let mut end = [0; 7];
        stream.read_exact(&mut end).await?;
        if end == *b"\r\nEND\r\n" { Ok(reply) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    pub(super) fn into_version(self) -> Result<(), Fault> {
        if self == Self::Version { Ok(()) } else { Err(self.into_fault()) }
    }

    /// For a reply that the command did not hope for. The server's words are not passed on: a proxy's may hold a key.
    pub(super) fn into_fault(self) -> Fault {
        match self {
            Self::Oversized => Fault::Key(foreign_value()),
            Self::ServerError(text) if text.starts_with("object too large") => {
                Fault::Key(StoreError::Key("the value is larger than Memcached's item size (-I)".into()))
            }
            Self::ServerError(text) if text.starts_with("out of memory") => {
                Fault::Refused("it is out of memory".into())
            }
            // A proxy says so when the server behind it timed out.
            Self::ServerError(_) => Fault::Lost("it answered SERVER_ERROR".into()),
            _ => Fault::Lost("its reply does not fit the command".into()),
        }
    }
}

async fn read_line(stream: &mut (impl AsyncBufRead + Unpin), line: &mut String) -> io::Result<()> {
    line.clear();
    stream.take(MAX_LINE).read_line(line).await?;
    if line.ends_with("\r\n") { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// The length and the version, from `<key> <flags> <length> <version>`.
fn header(text: &str) -> Option<(usize, u64)> {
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
        let after = |seconds| u64::try_from(expiry(Some(Duration::from_secs(seconds)), || NOW)).unwrap();
        assert_eq!([after(0), after(60), after(30 * DAY - 2)], [2, 62, 30 * DAY]);
        assert_eq!(after(30 * DAY - 1), NOW + 31 * DAY + 1);
        assert_eq!([after(20 * 365 * DAY), after(u64::MAX)], [0, 0]);
        assert_eq!(expiry(None, || NOW), NEVER);
    }

    #[tokio::test]
    async fn replies_are_read_one_by_one_and_a_value_may_look_like_a_reply() {
        let mut stream = &b"VALUE k 0 5 77\r\nEND\r\n\r\nEND\r\nEND\r\nEXISTS\r\nSTORED\r\n"[..];
        let item = Reply::Item { value: b"END\r\n".into(), version: 77 };
        for expected in [item, Reply::Miss, Reply::Conflict, Reply::Stored] {
            assert_eq!(Reply::read(&mut stream, &mut String::new()).await.unwrap(), expected);
        }
    }

    #[tokio::test]
    async fn a_cut_or_unknown_reply_is_an_error() {
        for text in ["", "STOR", "ERROR\r\n", "-ERR redis\r\n", "VALUE k 0 2 7\r\na", "VALUE k 0 1 7\r\nab\r\nEND\r\n"]
        {
            assert!(Reply::read(&mut text.as_bytes(), &mut String::new()).await.is_err(), "{text:?}");
        }
    }
}
