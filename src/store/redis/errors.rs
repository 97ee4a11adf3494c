//! What each error reply of Redis means: whether the command ran, whether the server is at fault,
//! and what an operator can do.
//!
//! [`classify`] looks the error's code up in the tables below. Redis quotes arguments in some
//! errors, and ours are keys and passwords, so its words are passed on without those.

use std::sync::Arc;

use redis::ServerError;

use crate::net::{Fault, HostPort};
use crate::store::{StoreError, foreign_value};

/// Why a command has no result.
#[derive(Debug, PartialEq)]
pub(super) enum CommandError {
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

impl From<StoreError> for CommandError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<CommandError> for StoreError {
    fn from(error: CommandError) -> Self {
        match error {
            CommandError::NoScript => Self::NotApplied("Redis does not keep the script".into()),
            CommandError::Redirect { .. } => {
                Self::NotApplied("Redis redirected the call too many times".into())
            }
            CommandError::Store(error) => error,
        }
    }
}

/// An error's code, what it means, and the remedy if there is one.
type Meaning = (&'static str, &'static str, &'static str);

const GRANT: &str = "grant the commands and keys that docs/redis.md lists";

/// Errors that say that the whole server is not ready. A ping that meets one opens the breaker.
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

/// Errors that stop a command before it writes, and will stop the next one too.
const PERSISTENT: [Meaning; 4] = [
    ("OOM", "it is out of memory", "raise maxmemory"),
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

/// Errors that stop a command before it writes, and that a new connection or a short wait may cure.
const TRANSIENT: [Meaning; 2] = [
    ("READONLY", "it is a replica", ""),
    ("TRYAGAIN", "the key's slot is being moved", ""),
];

/// How Redis, Lua and the scripts word a value of the wrong form.
const WRONG_VALUE_ERRORS: [&str; 5] = [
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
fn redacted(error: &ServerError) -> String {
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

/// The error in words for an operator, with its remedy.
pub(super) fn describe(error: &ServerError) -> String {
    let known = [&UNREADY[..], &PERSISTENT, &TRANSIENT]
        .into_iter()
        .find_map(|table| look_up(error, table));
    let (meaning, remedy) = match known {
        Some(&(_, meaning, remedy)) => (meaning, remedy),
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
        None => return redacted(error),
    };
    format!(
        "{meaning} ({}){}{remedy}",
        redacted(error),
        if remedy.is_empty() { "" } else { "; " }
    )
}

/// Classifies an error reply. `note_error` is given its cause and where the fault lies, and returns
/// the cause with the server's name.
pub(super) fn classify(
    error: &ServerError,
    note_error: impl Fn(&str, Fault) -> Arc<str>,
) -> CommandError {
    match (error.code(), target(error.details().unwrap_or_default())) {
        ("NOSCRIPT", _) => return CommandError::NoScript,
        (code @ ("MOVED" | "ASK"), Some(to)) => {
            return CommandError::Redirect {
                to,
                ask: code == "ASK",
            };
        }
        _ => {}
    }
    let cause = |fault| note_error(&describe(error), fault);
    CommandError::Store(
        if means_unready(error) || look_up(error, &TRANSIENT).is_some() {
            StoreError::NotApplied(cause(Fault::Unclear))
        } else if look_up(error, &PERSISTENT).is_some()
            || mentions(error, &["unknown command", "Connection refused"])
        {
            // The last is a proxy's, for a server behind it.
            StoreError::NotApplied(cause(Fault::Server))
        } else if mentions(error, &["ACL failure", "The user executing"]) {
            // The script was stopped partway, and keeps what it had written.
            StoreError::PerhapsApplied(cause(Fault::Server))
        } else if mentions(error, &WRONG_VALUE_ERRORS) {
            // If the health check's own key fails in the same way, the server is at fault after
            // all.
            cause(Fault::Unclear);
            foreign_value()
        } else {
            // A script that failed partway, or a proxy whose server timed out.
            StoreError::PerhapsApplied(cause(Fault::Unclear))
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

    fn class(reply: &str) -> CommandError {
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
                CommandError::Redirect {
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
                "OOM command not allowed when used memory > 'maxmemory'. script: 1f, on \
                 @user_script:8.",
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
                "ERR Error running script (call to f_1f): @user_script:8: @user_script: 8: \
                 -READONLY You can't",
                "NotApplied",
            ),
            (
                "ERR unknown command 'EVALSHA', with args beginning with: '1f' '1' 'alice'",
                "NotApplied",
            ),
            (
                "ERR ACL error in script: No permissions to access the 'alice' key on \
                 @user_script:8.",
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
