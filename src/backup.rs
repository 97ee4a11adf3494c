//! The format of `weir export` and `weir import`: one JSON object on each line.
//!
//! ```text
//! {"weir_export":{"version":1,"namespace":"weir:1:","hash_values":false,..},"crc":"5d1f09aa"}
//! {"override":{"v":3,..},"crc":"0c3b77e1"}
//! {"counter":{"key":"fw:1mo:shop|user=ann","used":900,..},"crc":"e0a41c52"}
//! {"end":{"overrides":1,"counters":1,"lockouts":0},"crc":"77b2d4f0"}
//! ```
//!
//! Each `crc` covers its own line up to that field, and all lines before it. So a reader can name
//! the first line that was changed, added or removed. Line ends and blank lines are not covered,
//! since editors and shells change those. Both [`Writer`] and [`Reader`] hold one line at a time.

use std::io::{self, BufRead, Read};

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::model::{
    Anchoring, KEPT_PERIODS, MAX_COUNT, MAX_WINDOW_MS, Mark, MarkRecord, Millis, Period, Periods,
    Share, UnixTime,
};

const VERSION: u32 = 1;
/// Far more than the largest override takes, with every character escaped.
const MAX_LINE_BYTES: usize = 256 << 10;
const CRC_START: &[u8] = br#","crc":""#;
/// From the start of the field `crc` to the end of its line.
const CRC_BYTES: usize = CRC_START.len() + 8 + 2;

/// The first line.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Header {
    version: u32,
    /// What every key started with, which the other lines leave out.
    pub namespace: String,
    pub hash_values: bool,
    pub exported_at: String,
}

impl Header {
    pub(crate) fn new(namespace: &str, hash_values: bool, exported_at: String) -> Self {
        Self {
            version: VERSION,
            namespace: namespace.into(),
            hash_values,
            exported_at,
        }
    }
}

/// A line between the first and the last.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    /// As the store has it, with a version of its own.
    Override(Box<RawValue>),
    /// How some rules counted, as the store's history of the rules has it.
    Rules(Box<RawValue>),
    Counter(CounterRecord),
    /// The counter of a `billing_period`.
    Periods(PeriodsRecord),
    Lockout(LockoutRecord),
    Announced(AnnouncedRecord),
}

/// The highest share that `notify_at` has announced for a counter's open period.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AnnouncedRecord {
    pub key: String,
    pub id: u64,
    /// In millionths.
    pub share: u64,
    pub count: u64,
    /// In Unix milliseconds, as is the next.
    pub seen_at: Millis,
    pub period_end: Millis,
}

impl AnnouncedRecord {
    pub(crate) fn new(key: String, stored: MarkRecord) -> Self {
        Self {
            key,
            id: stored.id,
            share: stored.mark.share.0,
            count: stored.mark.count,
            seen_at: stored.seen_at.0,
            period_end: stored.period_end.0,
        }
    }

    pub(crate) fn to_stored(&self) -> MarkRecord {
        MarkRecord {
            id: self.id,
            mark: Mark {
                share: Share(self.share),
                count: self.count,
            },
            seen_at: UnixTime(self.seen_at),
            period_end: UnixTime(self.period_end),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CounterRecord {
    pub key: String,
    pub used: u64,
    /// From `as_of` until the whole limit is back.
    pub reset_ms: Millis,
    /// In Unix milliseconds.
    pub as_of: Millis,
    /// The [`Allowance`](crate::model::Allowance) that it was read under.
    pub rate: u64,
    pub capacity: u64,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PeriodsRecord {
    pub key: String,
    /// The limit that it last met, or 0.
    pub limit: u64,
    /// The anchor that it last met, as [`Anchoring::to_number`] gives it.
    pub anchor: u64,
    /// Newest first: the start and end of each, in Unix milliseconds, and its count.
    pub periods: Vec<[u64; 3]>,
}

impl PeriodsRecord {
    /// `None` if nothing has been used.
    pub(crate) fn new(key: String, read: &Periods) -> Option<Self> {
        let all = std::iter::once(&read.open.period).chain(&read.ended);
        let used = all.filter(|period| period.used > 0);
        let periods: Vec<_> = used.map(|it| [it.start.0, it.end.0, it.used]).collect();
        (!periods.is_empty()).then(|| Self {
            key,
            limit: read.open.limit,
            anchor: read.open.anchoring.to_number(),
            periods,
        })
    }

    pub(crate) fn periods(&self) -> impl Iterator<Item = Period> {
        self.periods.iter().map(|&[start, end, used]| Period {
            start: UnixTime(start),
            end: UnixTime(end),
            used,
        })
    }

    fn is_in_range(&self) -> bool {
        // A stored time has 48 bits, and its counter must outlive it.
        let is_sound = |it: Period| it.start < it.end && it.end.0 < 1 << 47 && it.used <= MAX_COUNT;
        self.limit <= MAX_COUNT
            && Anchoring::from_number(self.anchor).is_some()
            && (1..=KEPT_PERIODS + 1).contains(&self.periods.len())
            && self.periods().all(is_sound)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LockoutRecord {
    /// The key of its counter, or if that is not known, its own.
    pub key: String,
    pub violations: u64,
    /// From `as_of` until it ends.
    pub wait_ms: Millis,
    pub as_of: Millis,
}

/// How many there are of each kind. The last line has these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
pub(crate) struct Totals {
    pub overrides: u64,
    pub counters: u64,
    pub lockouts: u64,
}

impl Totals {
    pub(crate) fn count(&mut self, record: &Record) {
        match record {
            Record::Override(_) => self.overrides += 1,
            Record::Counter(_) | Record::Periods(_) => self.counters += 1,
            Record::Lockout(_) => self.lockouts += 1,
            Record::Rules(_) | Record::Announced(_) => {}
        }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Frame {
    WeirExport(Header),
    End(Totals),
}

impl Record {
    /// Refuses numbers that no store can have held.
    fn check(&self) -> Result<(), &'static str> {
        let is_in_range = match self {
            Self::Override(_) | Self::Rules(_) => true,
            Self::Announced(it) => {
                let numbers = [it.id, it.share, it.count, it.seen_at, it.period_end];
                numbers
                    .iter()
                    .all(|number| (1..=MAX_COUNT).contains(number))
            }
            Self::Counter(it) => {
                it.used.max(it.capacity).max(it.rate) <= MAX_COUNT
                    && it.rate.min(it.capacity) > 0
                    && it.reset_ms <= 3 * MAX_WINDOW_MS
                    && it.as_of <= MAX_COUNT
            }
            Self::Periods(it) => it.is_in_range(),
            Self::Lockout(it) => {
                it.violations.max(it.as_of) <= MAX_COUNT && it.wait_ms <= MAX_WINDOW_MS
            }
        };
        is_in_range.then_some(()).ok_or("a number is out of range")
    }
}

/// Writes an export into memory, from where it can be taken piece by piece.
pub(crate) struct Writer {
    text: Vec<u8>,
    crc: Hasher,
    totals: Totals,
}

impl Writer {
    pub(crate) fn new(header: Header) -> Self {
        let mut writer = Self {
            text: Vec::new(),
            crc: Hasher::new(),
            totals: Totals::default(),
        };
        writer.write_line(&Frame::WeirExport(header));
        writer
    }

    pub(crate) fn write(&mut self, record: &Record) {
        self.totals.count(record);
        self.write_line(record);
    }

    /// How many bytes wait to be taken.
    pub(crate) fn pending(&self) -> usize {
        self.text.len()
    }

    pub(crate) fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.text)
    }

    /// Writes the last line, and takes the rest.
    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.write_line(&Frame::End(self.totals));
        self.text
    }

    fn write_line(&mut self, object: &impl Serialize) {
        let start = self.text.len();
        serde_json::to_writer(&mut self.text, object).expect("a line is plain JSON");
        // The object stays open for its `crc`.
        self.text.pop();
        self.crc.update(&self.text[start..]);
        self.text.extend(crc_field(&self.crc));
        self.text.push(b'\n');
    }
}

fn crc_field(crc: &Hasher) -> Vec<u8> {
    let digits = format!("{:08x}", crc.clone().finalize());
    [CRC_START, digits.as_bytes(), b"\"}"].concat()
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub(crate) struct LineError {
    pub line: u64,
    pub cause: String,
}

impl LineError {
    /// Reads back what `Display` wrote.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (line, cause) = text.strip_prefix("line ")?.split_once(": ")?;
        Some(Self {
            line: line.parse().ok()?,
            cause: cause.into(),
        })
    }
}

/// Whether a text starts as an export does.
pub(crate) fn is_export(start: &[u8]) -> bool {
    start.trim_ascii_start().starts_with(br#"{"weir_export":"#)
}

/// Reads and checks an export. No error quotes a line, since lines hold secret values.
pub(crate) struct Reader<R> {
    lines: Lines<R>,
    pub header: Header,
    totals: Totals,
}

struct Lines<R> {
    source: R,
    text: Vec<u8>,
    number: u64,
    crc: Hasher,
}

impl<R: BufRead> Reader<R> {
    /// `source` is UTF-8, with no byte order mark.
    pub(crate) fn new(source: R) -> Result<Self, LineError> {
        #[derive(Deserialize)]
        struct AnyVersion {
            weir_export: Versioned,
        }
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let mut lines = Lines {
            source,
            text: Vec::new(),
            number: 0,
            crc: Hasher::new(),
        };
        let foreign = "this is not a file that `weir export` wrote";
        match lines.advance() {
            Ok(true) => {}
            Ok(false) => return Err(lines.error("the file is empty")),
            Err(_) if lines.text.len() > MAX_LINE_BYTES => return Err(lines.error(foreign)),
            Err(error) => return Err(error),
        }
        match serde_json::from_slice::<AnyVersion>(&lines.text) {
            Ok(first) if first.weir_export.version != VERSION => {
                return Err(lines.error(format!(
                    "this export has version {} of the format, and this weir reads {VERSION}; \
                     import it with the release that wrote it, or a later one",
                    first.weir_export.version
                )));
            }
            Err(_) if !is_export(&lines.text) => return Err(lines.error(foreign)),
            _ => {}
        }
        lines.verify()?;
        let Ok(Frame::WeirExport(header)) = serde_json::from_slice(&lines.text) else {
            return Err(lines.error(foreign));
        };
        Ok(Self {
            lines,
            header,
            totals: Totals::default(),
        })
    }

    /// The next record, or `None` once the whole export has proved sound.
    pub(crate) fn next(&mut self) -> Result<Option<Record>, LineError> {
        let lines = &mut self.lines;
        if !lines.advance()? {
            return Err(lines.error("the file is cut short: it ends here, with no `end` line"));
        }
        lines.verify()?;
        if let Ok(record) = serde_json::from_slice::<Record>(&lines.text) {
            record.check().map_err(|cause| lines.error(cause))?;
            self.totals.count(&record);
            return Ok(Some(record));
        }
        match serde_json::from_slice(&lines.text) {
            Ok(Frame::End(totals)) if totals == self.totals => {}
            Ok(Frame::End(_)) => return Err(lines.error("these totals are not those of the file")),
            Ok(Frame::WeirExport(_)) | Err(_) => {
                return Err(lines
                    .error("this weir cannot read it; import it with the release that wrote it"));
            }
        }
        if lines.advance()? {
            return Err(lines.error("this follows the export's last line; import one at a time"));
        }
        Ok(None)
    }

    /// The number of the line that was read last.
    pub(crate) fn line(&self) -> u64 {
        self.lines.number
    }

    /// An error in that line.
    pub(crate) fn error(&self, cause: String) -> LineError {
        self.lines.error(cause)
    }

    /// Those of the lines so far.
    pub(crate) fn totals(&self) -> Totals {
        self.totals
    }
}

impl<R: BufRead> Lines<R> {
    /// Reads the next line that is not blank. Returns false at the end.
    fn advance(&mut self) -> Result<bool, LineError> {
        loop {
            self.text.clear();
            let mut limited = (&mut self.source).take(MAX_LINE_BYTES as u64 + 1);
            let read = limited.read_until(b'\n', &mut self.text);
            if read.as_ref().is_ok_and(|&length| length == 0) {
                return Ok(false);
            }
            self.number += 1;
            match read {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err(self.error("the file is cut short in this line"));
                }
                Err(error) => return Err(self.error(format!("it cannot be read: {error}"))),
                Ok(length) if length > MAX_LINE_BYTES => {
                    return Err(self.error("it is longer than any that weir writes"));
                }
                Ok(_) if self.text.trim_ascii().is_empty() => {}
                Ok(_) => return Ok(true),
            }
        }
    }

    /// Checks the line's `crc`, and takes that field out of it.
    fn verify(&mut self) -> Result<(), LineError> {
        let line = self.text.trim_ascii();
        let (object, field) = line.split_at(line.len().saturating_sub(CRC_BYTES));
        self.crc.update(object);
        if field == crc_field(&self.crc) {
            self.text = [object, b"}"].concat();
            return Ok(());
        }
        let is_cut = !self.text.ends_with(b"\n") && !field.starts_with(CRC_START);
        Err(self.error(if is_cut {
            "the file is cut short in this line"
        } else {
            "its checksum is wrong: it was changed or added, or the line before it was removed"
        }))
    }

    fn error(&self, cause: impl Into<String>) -> LineError {
        LineError {
            line: self.number.max(1),
            cause: cause.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> String {
        let header = Header::new("weir:1:", false, "2027-01-01T00:00:00Z".into());
        let mut writer = Writer::new(header);
        let stored = RawValue::from_string(r#"{"v":3,"reason":"é"}"#.into());
        writer.write(&Record::Override(stored.unwrap()));
        writer.write(&Record::Counter(CounterRecord {
            key: "fw:1mo:shop|user=ann".into(),
            used: 900,
            reset_ms: 5,
            as_of: 7,
            rate: 1000,
            capacity: 1000,
        }));
        writer.write(&Record::Lockout(LockoutRecord {
            key: "sl:60:shop|user=bob".into(),
            violations: 2,
            wait_ms: 5,
            as_of: 7,
        }));
        String::from_utf8(writer.finish()).unwrap()
    }

    fn read(text: &[u8]) -> Result<Totals, LineError> {
        let mut reader = Reader::new(text)?;
        while reader.next()?.is_some() {}
        Ok(reader.totals())
    }

    #[test]
    fn line_ends_and_blank_lines_change_nothing() {
        let text = sample();
        let totals = Totals {
            overrides: 1,
            counters: 1,
            lockouts: 1,
        };
        for saved in [
            text.clone(),
            text.replace('\n', "\r\n"),
            text.replace('\n', " \n\n  "),
            format!("\n{}", text.trim_end()),
        ] {
            assert_eq!(read(saved.as_bytes()).unwrap(), totals);
        }
    }

    #[test]
    fn a_file_that_is_cut_anywhere_is_refused_as_that() {
        let text = sample();
        for length in r#"{"weir_export":"#.len()..text.len() - 1 {
            let start = &text.as_bytes()[..length];
            let error = read(start).unwrap_err();
            let lines = start.trim_ascii_end().split(|&byte| byte == b'\n').count();
            assert_eq!(error.line, lines as u64);
            assert!(error.cause.contains("cut short"), "{length}: {error}");
        }
    }

    #[test]
    fn any_changed_byte_or_missing_or_repeated_line_is_refused_at_its_line() {
        let text = sample();
        let mut line = 1;
        for (index, byte) in text.bytes().enumerate() {
            let mut changed = text.clone().into_bytes();
            changed[index] ^= 1;
            assert_eq!(read(&changed).unwrap_err().line, line, "{index}");
            line += u64::from(byte == b'\n');
        }
        for index in 0..4 {
            let mut lines: Vec<_> = text.split_inclusive('\n').collect();
            lines.insert(index, lines[index]);
            let error = read(lines.concat().as_bytes()).unwrap_err();
            assert_eq!(error.line, index as u64 + 2);
            lines.drain(index..index + 2);
            let error = read(lines.concat().as_bytes()).unwrap_err();
            assert_eq!(error.line, index as u64 + 1);
        }
    }

    #[test]
    fn a_foreign_file_is_refused_with_the_cause() {
        let text = sample();
        for (file, message) in [
            (String::new(), "line 1: the file is empty"),
            ("user,used\n".into(), "line 1: this is not a file that"),
            ("x".repeat(1 << 20), "line 1: this is not a file that"),
            (
                text.replace(r#"n":1"#, r#"n":2"#),
                "line 1: this export has version 2",
            ),
            (
                text.repeat(2),
                "line 6: this follows the export's last line",
            ),
        ] {
            let error = read(file.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
    }
}
