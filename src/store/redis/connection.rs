//! One pipelined connection to Redis, in RESP2.
//!
//! Commands are encoded straight into the pipe's buffer, and the replies that calls get are decoded
//! here. Other replies go to the `redis` crate's parser, which costs several times as much.

use std::io;

use parking_lot::Mutex;
use redis::{Cmd, Value};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::net::{Pipe, Socket, Unanswered};

const UNREADABLE: Unanswered = Unanswered::Sent("its reply cannot be read");

/// The arguments of AUTH.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Login {
    pub user: Option<String>,
    pub password: String,
}

pub(super) struct RedisConnection {
    pub pipe: Pipe,
    /// Notified by a call that got the error READONLY: the server has become a replica.
    pub demoted: Notify,
    /// What it last logged in with.
    pub login: Mutex<Option<Login>>,
}

impl RedisConnection {
    pub(super) fn new(socket: Socket) -> Self {
        Self {
            pipe: Pipe::new(socket, frame),
            demoted: Notify::new(),
            login: Mutex::default(),
        }
    }

    /// Sends one command, after ASKING if `asking`. The server's own errors are values.
    pub(super) async fn request(
        &self,
        command: impl Fn(&mut Vec<u8>),
        asking: bool,
        deadline: Option<Instant>,
    ) -> Result<Value, Unanswered> {
        self.request_and_wait(command, asking, deadline, None).await
    }

    /// See [`Pipe::request_and_wait`].
    pub(super) async fn request_and_wait(
        &self,
        command: impl Fn(&mut Vec<u8>),
        asking: bool,
        deadline: Option<Instant>,
        on_overdue: Option<&(dyn Fn(Unanswered) + Sync)>,
    ) -> Result<Value, Unanswered> {
        let write = |out: &mut Vec<u8>| {
            if asking {
                pack(out, 1, [&b"ASKING"[..]]);
            }
            command(out);
        };
        let replies = self
            .pipe
            .request_and_wait(write, 1 + usize::from(asking), deadline, on_overdue)
            .await?;
        let start = if asking {
            frame(&replies).ok().flatten().ok_or(UNREADABLE)?
        } else {
            0
        };
        parse_reply(&replies[start..]).ok_or(UNREADABLE)
    }

    /// Sends commands with no other caller's between them, and gives the reply to each.
    pub(super) async fn request_all(
        &self,
        commands: &[Cmd],
        deadline: Option<Instant>,
    ) -> Result<Vec<Value>, Unanswered> {
        let write = |out: &mut Vec<u8>| {
            for command in commands {
                command.write_packed_command(out);
            }
        };
        let replies = self.pipe.request(write, commands.len(), deadline).await?;
        let list = [format!("*{}\r\n", commands.len()).as_bytes(), &replies].concat();
        parse_reply(&list)
            .and_then(|list| list.into_sequence().ok())
            .ok_or(UNREADABLE)
    }
}

/// Appends a command of `count` words.
pub(super) fn pack<'a>(out: &mut Vec<u8>, count: usize, words: impl IntoIterator<Item = &'a [u8]>) {
    // Nearly every length has one or two digits, which are written here without a call to copy
    // them.
    let header = |out: &mut Vec<u8>, mark: u8, number: usize| match number {
        ..10 => out.extend_from_slice(&[mark, b'0' + number as u8, b'\r', b'\n']),
        10..100 => out.extend_from_slice(&[
            mark,
            b'0' + number as u8 / 10,
            b'0' + number as u8 % 10,
            b'\r',
            b'\n',
        ]),
        _ => out.extend(
            [
                &[mark],
                itoa::Buffer::new().format(number).as_bytes(),
                b"\r\n",
            ]
            .into_iter()
            .flatten(),
        ),
    };
    header(out, b'*', count);
    for word in words {
        header(out, b'$', word.len());
        out.extend_from_slice(word);
        out.extend_from_slice(b"\r\n");
    }
}

/// The length of the reply that `bytes` start with, if all of it is there.
fn frame(bytes: &[u8]) -> io::Result<Option<usize>> {
    let mut end = 0_usize;
    // The values still to be read. An array adds its items.
    let mut values = 1_usize;
    while values > 0 {
        let Some(rest @ [mark, ..]) = bytes.get(end..) else {
            return Ok(None);
        };
        if !b"+-:$*".contains(mark) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let Some(line) = memchr::memchr(b'\n', rest).map(|last| &rest[..=last]) else {
            return Ok(None);
        };
        end += line.len();
        values -= 1;
        // A length of -1 stands for nil, and nothing follows it.
        match (
            mark,
            matches!(mark, b'$' | b'*').then(|| number(line)).flatten(),
        ) {
            (b'$', Some(length @ 0..)) => end = end.saturating_add(length as usize + 2),
            (b'*', Some(length @ 0..)) => values = values.saturating_add(length as usize),
            _ => {}
        }
    }
    Ok(Some(end).filter(|&end| end <= bytes.len()))
}

/// The number in a line such as `:12\r\n`.
fn number(line: &[u8]) -> Option<i64> {
    let (sign, digits) = match line.get(1..)?.trim_ascii_end() {
        [] | [b'-'] => return None,
        [b'-', digits @ ..] => (-1, digits),
        digits => (1, digits),
    };
    digits.iter().try_fold(0_i64, |number, &digit| {
        let digit = i64::from(char::from(digit).to_digit(10)?);
        number.checked_mul(10)?.checked_add(sign * digit)
    })
}

/// Decodes one whole reply.
fn parse_reply(reply: &[u8]) -> Option<Value> {
    match reply {
        b"+OK\r\n" => Some(Value::Okay),
        b"$-1\r\n" => Some(Value::Nil),
        [b':', ..] => number(reply).map(Value::Int),
        [b'$', b'0'..=b'9', ..] => Some(Value::BulkString(
            reply
                .get(memchr::memchr(b'\n', reply)? + 1..reply.len() - 2)?
                .into(),
        )),
        _ => redis::parse_redis_value(reply).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_packed_as_the_redis_crate_packs_it() {
        let words = [0, 9, 10, 99, 100, 70_000].map(|length| vec![b'x'; length]);
        let mut packed = Vec::new();
        pack(&mut packed, words.len(), words.iter().map(Vec::as_slice));
        assert_eq!(packed, Cmd::new().arg(&words[..]).get_packed_command());
    }

    #[test]
    fn a_reply_is_framed_only_when_whole_and_read_as_the_redis_crate_reads_it() {
        let replies = [
            ":-12\r\n",
            ":9223372036854775807\r\n",
            "$0\r\n\r\n",
            "$4\r\n:1\r\n\r\n",
            "+OK\r\n",
            "$-1\r\n",
            "*-1\r\n",
            "-ERR no\r\n",
            "*2\r\n*1\r\n$1\r\n*\r\n+OK\r\n",
        ];
        for reply in replies.map(str::as_bytes) {
            assert!((0..reply.len()).all(|cut| frame(&reply[..cut]).unwrap().is_none()));
            assert_eq!(
                frame(&[reply, b":1\r\n"].concat()).unwrap(),
                Some(reply.len())
            );
            assert_eq!(
                parse_reply(reply),
                Some(redis::parse_redis_value(reply).unwrap())
            );
        }
        assert!(frame(b"HTTP/1.1 400").is_err());
    }
}
