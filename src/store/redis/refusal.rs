//! What an error reply means: whether the command ran, and what should happen next.
//!
//! Redis quotes arguments in some errors, and ours are keys and passwords. So its words are passed on only for
//! errors that are unknown here, and only up to the first quotation.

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
            Setback::Redirect { .. } => Self::NotApplied("Redis redirected the call too many times".into()),
            Setback::Store(error) => error,
        }
    }
}

/// Refusals of the whole server, for which its breaker opens.
const UNREADY: [(&str, &str); 7] = [
    ("LOADING", "it is loading its data"),
    ("BUSY", "it is busy with a long script"),
    ("MASTERDOWN", "it is a replica that has lost its master"),
    ("MISCONF", "it refuses writes because it cannot save to disk"),
    ("NOAUTH", "it wants a password"),
    ("WRONGPASS", "the user or password is wrong"),
    ("DENIED", "it is in protected mode"),
];

/// Refusals of one command, before it wrote anything.
const REFUSED: [(&str, &str); 6] = [
    ("READONLY", "it is a replica"),
    ("OOM", "it is out of memory"),
    ("NOPERM", "the ACL denies this user a command or a key"),
    ("NOREPLICAS", "it has too few replicas to accept writes"),
    ("CLUSTERDOWN", "the cluster is down"),
    ("TRYAGAIN", "the key's slot is being moved"),
];

pub(super) fn has_code(error: &ServerError, code: &str) -> bool {
    // Redis 6 wraps what a script met: "ERR Error running script ...: -READONLY You can't ...".
    let wrapped = |details: &str| {
        details.starts_with("Error running script")
            && details.split(' ').any(|word| word.trim_start_matches('-') == code)
    };
    error.code() == code || error.details().is_some_and(wrapped)
}

fn look_up(error: &ServerError, table: &[(&str, &str)]) -> Option<String> {
    table.iter().find(|(code, _)| has_code(error, code)).map(|(code, meaning)| format!("{meaning} ({code})"))
}

pub(super) fn means_unready(error: &ServerError) -> bool {
    look_up(error, &UNREADY).is_some() || error.details().is_some_and(|text| text.starts_with("max number of clients"))
}

pub(super) fn describe(error: &ServerError) -> String {
    look_up(error, &UNREADY).or_else(|| look_up(error, &REFUSED)).unwrap_or_else(|| {
        let details = error.details().unwrap_or_default();
        let end = [" '", " `", " \""].into_iter().filter_map(|quote| details.find(quote)).min();
        format!("{} {}", error.code(), details[..end.unwrap_or(details.len())].trim_end())
    })
}

/// `says` puts the name of the server that replied before a cause.
pub(super) fn classify(error: &ServerError, says: impl Fn(&str) -> Arc<str>) -> Setback {
    let details = error.details().unwrap_or_default();
    match (error.code(), target(details)) {
        ("NOSCRIPT", _) => return Setback::NoScript,
        (code @ ("MOVED" | "ASK"), Some(to)) => return Setback::Redirect { to, ask: code == "ASK" },
        _ => {}
    }
    let cause = || says(&describe(error));
    Setback::Store(if means_unready(error) || look_up(error, &REFUSED).is_some() {
        StoreError::NotApplied(cause())
    } else if details.starts_with("unknown command") {
        StoreError::NotApplied(says("it does not know a command; without Lua, add ?scripts=off to the URL"))
    } else if ["ACL setback", "The user executing", "non local key"].iter().any(|text| details.contains(text)) {
        // The script was stopped partway, and keeps what it had written.
        StoreError::PerhapsApplied(cause())
    } else if has_code(error, "WRONGTYPE") || details.contains("user_script") {
        foreign_value()
    } else {
        // A proxy says ERR when the server behind it timed out.
        StoreError::PerhapsApplied(cause())
    })
}

/// Reads `<slot> <host>:<port>`, in which IPv6 has no brackets.
fn target(details: &str) -> Option<HostPort> {
    let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
    Some(HostPort { host: host.to_owned(), port: port.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(reply: &str) -> Setback {
        match redis::parse_redis_value(format!("-{reply}\r\n").as_bytes()) {
            Ok(redis::Value::ServerError(error)) => classify(&error, |cause| cause.into()),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn redirects_name_their_target() {
        for (reply, host, ask) in [("MOVED 1 a:7", "a", false), ("ASK 1 ::1:7", "::1", true), ("MOVED 1 :7", "", false)]
        {
            assert_eq!(class(reply), Setback::Redirect { to: HostPort { host: host.into(), port: 7 }, ask });
        }
    }

    #[test]
    fn each_error_has_its_class_and_quotes_no_key() {
        for (reply, expected) in [
            ("LOADING Redis is loading the dataset in memory", "NotApplied"),
            ("BUSY Redis is busy running a script.", "NotApplied"),
            ("OOM command not allowed when used memory > 'maxmemory'. script: 1f, on @user_script:8.", "NotApplied"),
            ("NOPERM User me has no permissions to access the 'alice' key", "NotApplied"),
            ("TRYAGAIN Multiple keys request during rehashing of slot", "NotApplied"),
            ("CLUSTERDOWN Hash slot not served", "NotApplied"),
            (
                "ERR Error running script (call to f_1f): @user_script:8: @user_script: 8: -READONLY You can't",
                "NotApplied",
            ),
            ("ERR unknown command 'EVALSHA', with args beginning with: '1f' '1' 'alice'", "NotApplied"),
            (
                "ERR ACL setback in script: No permissions to access the 'alice' key on @user_script:8.",
                "PerhapsApplied",
            ),
            ("ERR Connection timed out", "PerhapsApplied"),
            ("WRONGTYPE Operation against a key holding the wrong kind of value", "Key"),
            ("ERR value is not an integer or out of range script: 1f, on @user_script:8.", "Key"),
        ] {
            let found = format!("{:?}", StoreError::from(class(reply)));
            assert!(found.starts_with(expected) && !found.contains("alice"), "{reply} gave {found}");
        }
    }
}
