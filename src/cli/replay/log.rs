//! An access log as a stream of calls. Every line that is not blank is either a call or counted as skipped.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Serialize;
use smallvec::{SmallVec, smallvec};

use super::fields;
use super::mapping::{LogMapping, time_of};
use crate::model::Millis;
use crate::rules::{quoted, suggestion};

/// A longer line is skipped without being held.
const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_NAMES_LISTED: usize = 200;
const MAX_NAME_BYTES: usize = 200;

pub(super) struct Log<'m> {
    reader: BufReader<Box<dyn Read>>,
    line: Vec<u8>,
    pub bytes_read: u64,
    mapping: &'m LogMapping,
    packed: Vec<u8>,
    counts: LineCounts,
    /// For each wanted field, whether any line has it, and whether any has a value for it.
    present: Vec<bool>,
    filled: Vec<bool>,
    /// The log's fields, noted until every wanted one has been seen.
    names: BTreeSet<String>,
    unreadable_time: Option<String>,
}

#[derive(Default)]
pub(super) struct LineCounts {
    pub calls: u64,
    pub skipped: Skipped,
    pub warnings: Vec<String>,
}

#[derive(Default, Serialize)]
pub(super) struct Skipped {
    pub not_json: u64,
    pub no_time: u64,
    pub no_descriptor: u64,
}

impl<'m> Log<'m> {
    pub(super) fn new(source: Box<dyn Read>, mapping: &'m LogMapping) -> Self {
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(source);
        let reader = BufReader::with_capacity(256 << 10, Box::new(text) as _);
        let (present, filled) = (
            vec![false; mapping.fields.len()],
            vec![false; mapping.fields.len()],
        );
        let (line, bytes_read, packed, counts, names, unreadable_time) = Default::default();
        Self {
            reader,
            line,
            bytes_read,
            mapping,
            packed,
            counts,
            present,
            filled,
            names,
            unreadable_time,
        }
    }

    /// The next call's time, and the call as `LogMapping::pack` writes it.
    pub(super) fn next_call(&mut self) -> io::Result<Option<(Millis, &[u8])>> {
        loop {
            self.line.clear();
            let length = (&mut self.reader)
                .take(MAX_LINE_BYTES as u64)
                .read_until(b'\n', &mut self.line)?;
            self.bytes_read += length as u64;
            if length == 0 {
                return Ok(None);
            } else if length == MAX_LINE_BYTES && !self.line.ends_with(b"\n") {
                self.bytes_read += self.reader.skip_until(b'\n')? as u64;
                self.counts.skipped.not_json += 1;
            } else if let Some(at) = self.read_call() {
                return Ok(Some((at, &self.packed)));
            }
        }
    }

    /// Fails if the log cannot mean what the flags say, since a report of no denials would then mislead.
    pub(super) fn finish(self) -> Result<LineCounts, String> {
        let Self {
            mapping,
            mut counts,
            present,
            filled,
            names,
            unreadable_time,
            ..
        } = self;
        let first_without = |marks: &[bool]| {
            marks
                .iter()
                .position(|&mark| !mark)
                .map(|field| &mapping.fields[field])
        };
        if counts.calls + counts.skipped.no_time + counts.skipped.no_descriptor == 0 {
            return Err(match counts.skipped.not_json {
                0 => "the log is empty".into(),
                _ => {
                    "no line is a JSON object; the log must be uncompressed, with one object on each line, as Envoy's \
                      `json_format` writes it"
                        .into()
                }
            });
        } else if let Some(missing) = first_without(&present) {
            let hint = suggestion(missing, names.iter().map(String::as_str));
            let flag = if present[0] {
                ""
            } else {
                ", which --time names"
            };
            let names = names.iter().map(quoted).collect::<Vec<_>>().join(", ");
            return Err(format!(
                "no line has the field {}{flag}; the fields are {names}{hint}",
                quoted(missing)
            ));
        }
        let unreadable = |text| {
            format!(
                "the time {} is neither ISO 8601 nor a number since 1970",
                quoted(text)
            )
        };
        counts.warnings.extend(unreadable_time.map(unreadable));
        counts.warnings.extend(
            first_without(&filled).map(|field| format!("{} is always null or `-`", quoted(field))),
        );
        if counts.calls == 0 {
            return Err(counts
                .warnings
                .pop()
                .unwrap_or("no line has all the values that a call needs".into()));
        }
        Ok(counts)
    }

    /// Packs the line's call and gives its time, or counts why it has none.
    fn read_call(&mut self) -> Option<Millis> {
        if self.line.trim_ascii().is_empty() {
            return None;
        }
        // `kubectl logs`, Compose and container runtimes put their own words before the object.
        let json = &self.line[memchr::memchr(b'{', &self.line).unwrap_or(0)..];
        let json = str::from_utf8(json).map_or_else(|_| String::from_utf8_lossy(json), Cow::from);
        let mut values: SmallVec<[Option<Cow<str>>; 8]> =
            smallvec![None; self.mapping.fields.len()];
        let noting = self.names.len() < MAX_NAMES_LISTED && self.present.contains(&false);
        let walked = fields::walk(&json, &mut |name, value| {
            if let Some(field) = self.mapping.fields.iter().position(|field| field == name) {
                values[field] = fields::text(value);
                self.present[field] = true;
                self.filled[field] |= values[field].is_some();
            }
            if noting && self.names.len() < MAX_NAMES_LISTED && !self.names.contains(name) {
                self.names
                    .insert(name[..name.floor_char_boundary(MAX_NAME_BYTES)].into());
            }
        });
        let skipped = &mut self.counts.skipped;
        match values[0].as_deref().and_then(time_of) {
            _ if walked.is_err() => skipped.not_json += 1,
            None => {
                skipped.no_time += 1;
                self.unreadable_time = self
                    .unreadable_time
                    .take()
                    .or_else(|| values[0].as_deref().map(String::from));
            }
            Some(_) if !self.mapping.pack(&values, &mut self.packed) => skipped.no_descriptor += 1,
            Some(at) => {
                self.counts.calls += 1;
                return Some(at);
            }
        }
        None
    }
}
