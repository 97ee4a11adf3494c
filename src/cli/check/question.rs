//! A domain and its descriptors, as typed on the command line.

use std::mem;

use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::model::Entry;

#[derive(Debug, clap::Args)]
pub(in crate::cli) struct Question {
    /// The domain, as in Envoy's rate limit filter
    pub domain: String,
    /// Descriptors, each as key=value[,key=value]; write \, for a comma, \= for = in a key, and \\ for a backslash
    #[arg(required = true, value_name = "DESCRIPTOR", value_parser = OsStringValueParser::new().try_map(|text| parse_descriptor(text.as_encoded_bytes()).map(Vec::into_boxed_slice)))]
    pub descriptors: Vec<Box<[Entry]>>,
}

pub(in crate::cli) fn parse_descriptor(text: &[u8]) -> Result<Vec<Entry>, &'static str> {
    let mut entries = Vec::new();
    let (mut key, mut piece) = (None, Vec::new());
    let mut bytes = text.iter().copied().peekable();
    loop {
        match bytes.next() {
            Some(b'\\') => piece.push(
                bytes
                    .next_if(|next| b",=\\".contains(next))
                    .unwrap_or(b'\\'),
            ),
            Some(b'=') if key.is_none() => key = Some(mem::take(&mut piece)),
            end @ (Some(b',') | None) => {
                let key = key
                    .take()
                    .ok_or("each entry must be key=value; write \\, for a comma inside a value")?;
                entries.push(Entry::new(key, mem::take(&mut piece)));
                if end.is_none() {
                    return Ok(entries);
                }
            }
            Some(byte) => piece.push(byte),
        }
    }
}
