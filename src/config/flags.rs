//! How flags and their variables are read, and the kinds of value that several flags take.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Arg, Command};

/// Parses a command line. Helm and Compose often leave a variable empty, so that counts as unset. Not for a token
/// or password, which has most likely failed to arrive, and must not leave a listener open.
pub(crate) fn parse<P: clap::Parser>(
    words: impl IntoIterator<Item: Into<OsString> + Clone>,
) -> Result<P, clap::Error> {
    let unset_empty = |command: Command| {
        command.mut_args(|arg| match empty_variable(&arg) {
            Some(name) if name.contains("TOKEN") || name.contains("PASSWORD") => arg,
            // An empty prefix is a prefix, and there are counters and overrides stored under it.
            None | Some("WEIR_KEY_PREFIX") => arg,
            Some(_) => arg.env(None),
        })
    };
    let mut command = unset_empty(P::command()).mut_subcommands(unset_empty);
    P::from_arg_matches(&command.try_get_matches_from_mut(words)?)
}

fn empty_variable(arg: &Arg) -> Option<&str> {
    arg.get_env()
        .filter(|name| std::env::var_os(name).is_some_and(|value| value.is_empty()))?
        .to_str()
}

pub(crate) fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or("expected KEY=VALUE")
}

pub(crate) fn interval(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|interval| interval.as_millis() > 0)
        .ok_or("it must be at least 1ms".into())
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration.as_secs() > u32::MAX.into() {
        Err("it is too long".into())
    } else {
        Ok(duration)
    }
}
