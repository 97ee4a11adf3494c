//! Parses descriptors as they are typed on the command line and in test files.
//!
//! A descriptor is `key=value,key=value`. A backslash escapes a comma, an equals sign or another
//! backslash, and before anything else it is an ordinary character.

use std::ffi::OsString;
use std::mem;

use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::model::Entry;

#[derive(Debug, clap::Args)]
pub(super) struct RequestArgs {
    /// The domain, as in Envoy's rate limit filter
    pub domain: String,
    /// Descriptors, each as key=value[,key=value]; write \, for a comma, \= for = in a key, and \\
    /// for a backslash
    #[arg(required = true, value_name = "DESCRIPTOR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_argument))]
    pub descriptors: Vec<Box<[Entry]>>,
}

fn parse_argument(text: OsString) -> Result<Box<[Entry]>, &'static str> {
    parse_descriptor(text.as_encoded_bytes()).map(Vec::into_boxed_slice)
}

pub(super) fn parse_descriptor(text: &[u8]) -> Result<Vec<Entry>, &'static str> {
    const NO_KEY: &str = "each entry must be key=value; write \\, for a comma inside a value";
    let mut entries = Vec::new();
    let mut key = None;
    // The key or value that is being read.
    let mut current = Vec::new();
    let mut bytes = text.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => {
                let escaped = bytes.next_if(|next| b",=\\".contains(next));
                current.push(escaped.unwrap_or(b'\\'));
            }
            b'=' if key.is_none() => key = Some(mem::take(&mut current)),
            b',' => entries.push(Entry::new(
                key.take().ok_or(NO_KEY)?,
                mem::take(&mut current),
            )),
            _ => current.push(byte),
        }
    }
    entries.push(Entry::new(key.ok_or(NO_KEY)?, current));
    Ok(entries)
}
