//! What an error reply means: whether the command ran, and what should happen next.
//!
//! Redis quotes arguments in some errors, and ours are keys and passwords. Its words are passed on without those.

use std::sync::Arc;

use redis::ServerError;

use crate::net::HostPort;
use crate::store::{StoreError, foreign_value};

#[derive(Debug, PartialEq)]
pub(super) enum Setback {
    /// The command did not run, because the server lacks the script.
    NoScript,
    /// The command did not run, because another node has the key; for this command only, if `ask`.
    /// An empty host stands for that of the node that said so.
    Redirect {
        to: HostPort,
        ask: bool,
    },
    Store(StoreError),
}

impl From<StoreError> for Setback {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<Setback> for StoreError {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::NoScript => Self::NotApplied("Redis does not keep the script".into()),
            Setback::Redirect { .. } => {
                Self::NotApplied("Redis redirected the call too many times".into())
            }
            Setback::Store(error) => error,
        }
    }
}

/// An error's code, what it means, and the way out if there is one.
type Meaning = (&'static str, &'static str, &'static str);

const GRANT: &str = "grant the commands and keys that docs/redis.md lists";

/// Refusals of the whole server, for which its breaker opens.
const UNREADY: [Meaning; 7] = [
    ("LOADING", "it is loading its data", ""),
    ("BUSY", "it is busy with a long script", ""),
    ("MASTERDOWN", "it is a replica that has lost its master", ""),
    (
        "MISCONF",
        "it refuses writes because it cannot save to disk",
        "",
    ),
    ("NOAUTH", "it wants a password", ""),
    ("WRONGPASS", "the user or password is wrong", ""),
    ("DENIED", "it is in protected mode", ""),
];

/// Refusals of one command before it wrote anything, which the next will meet too.
const LASTING: [Meaning; 4] = [
    (
        "OOM",
        "it is out of memory",
        "raise maxmemory, or choose a volatile-* maxmemory-policy",
    ),
    (
        "NOPERM",
        "the ACL denies this user a command or a key",
        GRANT,
    ),
    (
        "NOREPLICAS",
        "it has too few replicas to accept writes",
        "bring them back, or lower min-replicas-to-write",
    ),
    (
        "CLUSTERDOWN",
        "the cluster is down",
        "with cluster-require-full-coverage no, healthy shards go on",
    ),
];

/// Refusals of one command before it wrote anything, which a new connection or a moment may mend.
const PASSING: [Meaning; 2] = [
    ("READONLY", "it is a replica", ""),
    ("TRYAGAIN", "the key's slot is being moved", ""),
];

/// How Redis, Lua and the scripts word a value of the wrong form.
const MISFITS: [&str; 5] = [
    "WRONGTYPE",
    "not an integer",
    "not a hit",
    "data string too short",
    "a string value",
];

pub(super) fn has_code(error: &ServerError, code: &str) -> bool {
    // Redis 6 wraps what a script met: "ERR Error running script ...: -READONLY You can't ...".
    let wrapped = |details: &str| {
        details.starts_with("Error running script")
            && details
                .split(' ')
                .any(|word| word.trim_start_matches('-') == code)
    };
    error.code() == code || error.details().is_some_and(wrapped)
}

fn look_up<'a>(error: &ServerError, table: &'a [Meaning]) -> Option<&'a Meaning> {
    table.iter().find(|(code, ..)| has_code(error, code))
}

fn mentions(error: &ServerError, texts: &[&str]) -> bool {
    texts.iter().any(|&text| {
        error.code() == text
            || error
                .details()
                .is_some_and(|details| details.contains(text))
    })
}

/// The second wording is a proxy's.
pub(super) fn is_unknown_command(error: &ServerError) -> bool {
    mentions(error, &["unknown command", "unsupported"])
}

pub(super) fn means_unready(error: &ServerError) -> bool {
    look_up(error, &UNREADY).is_some()
        || error
            .details()
            .is_some_and(|text| text.starts_with("max number of clients"))
}

/// The server's own words, without a user's name, a key, or a command's arguments.
fn own_words(error: &ServerError) -> String {
    let details = error.details().unwrap_or_default();
    let details = details.split(", with args").next().unwrap_or_default();
    let words: Vec<_> = [error.code()]
        .into_iter()
        .chain(details.split_whitespace())
        .chain([""])
        .collect();
    let shown = words.windows(3).map(|words| match words {
        ["User", ..] => "...",
        [_, word, "key"] if word.starts_with('\'') => "...",
        // Every key of weir's has its format version between colons.
        [_, word, _] if word.contains(":1:") && !word.contains("user_script") => "...",
        _ => words[1],
    });
    [error.code()]
        .into_iter()
        .chain(shown)
        .collect::<Vec<_>>()
        .join(" ")
}

pub(super) fn describe(error: &ServerError) -> String {
    let known = [&UNREADY[..], &LASTING, &PASSING]
        .into_iter()
        .find_map(|table| look_up(error, table));
    let (meaning, way_out) = match known {
        Some(&(_, meaning, way_out)) => (meaning, way_out),
        None if mentions(error, &["ACL failure", "The user executing"]) => {
            ("the ACL stopped a script", GRANT)
        }
        None if mentions(error, &["unknown command"]) => (
            "it does not know a command",
            "without Lua, add ?scripts=off to the URL",
        ),
        None if mentions(error, &["script"]) => (
            "a script failed",
            "?scripts=off in the URL counts without Lua",
        ),
        None => return own_words(error),
    };
    format!(
        "{meaning} ({}){}{way_out}",
        own_words(error),
        if way_out.is_empty() { "" } else { "; " }
    )
}

/// `rebuffed` is told the cause, and whether that certainly lies with the server. It adds the server's name.
pub(super) fn classify(error: &ServerError, rebuffed: impl Fn(&str, bool) -> Arc<str>) -> Setback {
    match (error.code(), target(error.details().unwrap_or_default())) {
        ("NOSCRIPT", _) => return Setback::NoScript,
        (code @ ("MOVED" | "ASK"), Some(to)) => {
            return Setback::Redirect {
                to,
                ask: code == "ASK",
            };
        }
        _ => {}
    }
    let cause = |certain| rebuffed(&describe(error), certain);
    Setback::Store(
        if means_unready(error) || look_up(error, &PASSING).is_some() {
            StoreError::NotApplied(cause(false))
        } else if look_up(error, &LASTING).is_some()
            || mentions(error, &["unknown command", "Connection refused"])
        {
            // The last is a proxy's, for a server behind it.
            StoreError::NotApplied(cause(true))
        } else if mentions(error, &["ACL failure", "The user executing"]) {
            // The script was stopped partway, and keeps what it had written.
            StoreError::PerhapsApplied(cause(true))
        } else if mentions(error, &MISFITS) {
            // Should weir's own key fail in the same way, the server is at fault after all.
            cause(false);
            foreign_value()
        } else {
            // A script that failed partway, or a proxy whose server timed out.
            StoreError::PerhapsApplied(cause(false))
        },
    )
}

/// Reads `<slot> <host>:<port>`, in which IPv6 has no brackets.
fn target(details: &str) -> Option<HostPort> {
    let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
    Some(HostPort {
        host: host.to_owned(),
        port: port.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(reply: &str) -> Setback {
        match redis::parse_redis_value(format!("-{reply}\r\n").as_bytes()) {
            Ok(redis::Value::ServerError(error)) => classify(&error, |cause, _| cause.into()),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn redirects_name_their_target() {
        for (reply, host, ask) in [
            ("MOVED 1 a:7", "a", false),
            ("ASK 1 ::1:7", "::1", true),
            ("MOVED 1 :7", "", false),
        ] {
            assert_eq!(
                class(reply),
                Setback::Redirect {
                    to: HostPort {
                        host: host.into(),
                        port: 7
                    },
                    ask
                }
            );
        }
    }

    #[test]
    fn each_error_has_its_class_and_quotes_no_key() {
        for (reply, expected) in [
            (
                "LOADING Redis is loading the dataset in memory",
                "NotApplied",
            ),
            ("BUSY Redis is busy running a script.", "NotApplied"),
            (
                "OOM command not allowed when used memory > 'maxmemory'. script: 1f, on @user_script:8.",
                "NotApplied",
            ),
            (
                "NOPERM User me has no permissions to access the 'alice' key",
                "NotApplied",
            ),
            (
                "TRYAGAIN Multiple keys request during rehashing of slot",
                "NotApplied",
            ),
            ("CLUSTERDOWN Hash slot not served", "NotApplied"),
            (
                "ERR Error running script (call to f_1f): @user_script:8: @user_script: 8: -READONLY You can't",
                "NotApplied",
            ),
            (
                "ERR unknown command 'EVALSHA', with args beginning with: '1f' '1' 'alice'",
                "NotApplied",
            ),
            (
                "ERR ACL setback in script: No permissions to access the 'alice' key on @user_script:8.",
                "PerhapsApplied",
            ),
            ("ERR Connection timed out", "PerhapsApplied"),
            ("ERR Connection refused", "NotApplied"),
            (
                "NOPERM User alice has no permissions to run the 'evalsha' command",
                "NotApplied",
            ),
            (
                "ERR script tried accessing undeclared key, key: weir:1:fw:1:a|user=alice",
                "PerhapsApplied",
            ),
            (
                "ERR Error running script (call to f_1f): @user_script:80: ERR syntax error",
                "PerhapsApplied",
            ),
            (
                "ERR user_script:3: attempt to call field 'unpack' (a nil value) script: 1f",
                "PerhapsApplied",
            ),
            (
                "WRONGTYPE Operation against a key holding the wrong kind of value",
                "Key",
            ),
            (
                "ERR value is not an integer or out of range script: 1f, on @user_script:8.",
                "Key",
            ),
        ] {
            let found = format!("{:?}", StoreError::from(class(reply)));
            assert!(
                found.starts_with(expected) && !found.contains("alice"),
                "{reply} gave {found}"
            );
        }
    }
}
