//! The admin token, from a flag or from a file.
//!
//! A file is read for each request, so that the token can be rotated without a restart. Tokens are
//! compared in constant time, and no message quotes one.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::AdminSettings;

pub(super) enum Token {
    Fixed(String),

    File(PathBuf),
}

impl Token {
    /// A token that is asked for but unusable is an error: going on without one would open the
    /// listener.
    pub(super) fn new(settings: &AdminSettings) -> Result<Option<Self>, String> {
        match (&settings.admin_token_file, &settings.admin_token) {
            (Some(path), _) => read(path).map(|_| Some(Self::File(path.clone()))),
            (None, Some(token)) => {
                parse(&token.0, "--admin-token").map(|token| Some(Self::Fixed(token)))
            }
            (None, None) => Ok(None),
        }
    }

    pub(super) fn matches(&self, offered: &str) -> Result<bool, String> {
        // Digests have one length, so the comparison does not give away the token's.
        let expected = match self {
            Self::Fixed(token) => Sha256::digest(token),
            Self::File(path) => Sha256::digest(read(path)?),
        };
        Ok(expected[..].ct_eq(&Sha256::digest(offered)).into())
    }
}

fn read(path: &Path) -> Result<String, String> {
    let source = format!("--admin-token-file {}", path.display());
    parse(
        &fs::read_to_string(path).map_err(|error| format!("cannot read {source}: {error}"))?,
        &source,
    )
}

fn parse(text: &str, source: &str) -> Result<String, String> {
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() {
        Err(format!("{source} is empty"))
    } else if token
        .bytes()
        .all(|byte| byte == b' ' || byte.is_ascii_graphic())
    {
        Ok(token.into())
    } else {
        Err(format!(
            "{source} must be one line of printable ASCII, since it is sent in a header"
        ))
    }
}
