//! One override as the store holds it: a line of JSON with a format version.
//!
//! A page is a set of such lines, which are added and removed but never rewritten. So writers need no lock, and
//! removing a lapsed record cannot remove its successor. Of a subject's records, the highest revision counts.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::decide::overrides::SubjectId;
use crate::model::{Algorithm, Align, Entry, Millis, RateLimit, Window};

const FORMAT_VERSION: u32 = 1;
/// The end of the year 9999, after which a time cannot be written as a date.
const LAST_TIME: Millis = 253_402_300_799_999;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub id: SubjectId,
    pub revision: u64,
    pub domain: String,
    /// For people to read: decisions go by `id`.
    pub entries: Vec<(String, String)>,
    /// Whether `entries` has digests in place of values.
    pub hashed: bool,
    pub limit: RateLimit,
    pub set_at: Millis,
    pub expires_at: Option<Millis>,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    v: u32,
    id: String,
    revision: u64,
    domain: String,
    entries: Vec<(String, String)>,
    hashed: bool,
    algorithm: String,
    limit: u64,
    burst: Option<u64>,
    window_seconds: u64,
    set_at: Millis,
    expires_at: Option<Millis>,
}

impl Record {
    /// An override that starts now and lasts for `lifetime`, or until it is removed.
    pub(crate) fn new(
        domain: &str,
        entries: &[Entry],
        hashed: bool,
        limit: RateLimit,
        lifetime: Option<Millis>,
    ) -> Self {
        let set_at = super::now();
        Self {
            id: SubjectId::of(domain.as_bytes(), entries),
            revision: 0,
            domain: domain.into(),
            entries: shown_entries(entries, hashed),
            hashed,
            limit,
            set_at,
            expires_at: lifetime.map(|lifetime| set_at + lifetime),
        }
    }

    pub(super) fn is_live(&self, now: Millis) -> bool {
        self.expires_at.is_none_or(|expiry| now < expiry)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let Self { id, revision, domain, entries, hashed, limit, set_at, expires_at } = self.clone();
        let stored = Stored {
            v: FORMAT_VERSION,
            id: id.to_string(),
            revision,
            domain,
            entries,
            hashed,
            algorithm: limit.meter.algorithm.name().into(),
            limit: limit.requests_per_unit,
            burst: limit.burst,
            window_seconds: limit.meter.window.seconds(),
            set_at,
            expires_at,
        };
        // Strings and numbers always serialize.
        serde_json::to_vec(&stored).unwrap_or_default()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let stored = serde_json::from_slice::<Stored>(bytes).ok().filter(|stored| stored.v == FORMAT_VERSION)?;
        let algorithm = Algorithm::ALL.into_iter().find(|algorithm| algorithm.name() == stored.algorithm)?;
        let window = Window::of_seconds(stored.window_seconds, Align::Epoch)?;
        let limit = RateLimit { burst: stored.burst, ..RateLimit::new(algorithm, stored.limit, window) };
        let Stored { revision, domain, entries, hashed, set_at, expires_at, .. } = stored;
        let record = Self { id: stored.id.parse().ok()?, revision, domain, entries, hashed, limit, set_at, expires_at };
        (limit.check().is_ok() && set_at.max(expires_at.unwrap_or(0)) <= LAST_TIME).then_some(record)
    }
}

/// Entries as they may be stored and logged.
pub(crate) fn shown_entries(entries: &[Entry], hashed: bool) -> Vec<(String, String)> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let shown = |value: &[u8]| if hashed { digest(value) } else { text(value) };
    entries.iter().map(|entry| (text(&entry.key), shown(&entry.value))).collect()
}

/// As the value appears in the names of its counters.
fn digest(value: &[u8]) -> String {
    Sha256::digest(value)[..16].iter().fold("#".into(), |text, byte| format!("{text}{byte:02x}"))
}

/// A record, and the bytes by which it is removed.
type Line = (Arc<Record>, Vec<u8>);

/// What was on a page at one time.
pub(super) struct Contents {
    /// Oldest first.
    subjects: BTreeMap<SubjectId, Vec<Line>>,
    read_at: Millis,
}

impl Contents {
    /// A line that cannot be read may be a later version's, so it is left where it is.
    pub(super) fn decode(page: usize, lines: Vec<Vec<u8>>, read_at: Millis) -> Self {
        static WARNED: Once = Once::new();
        let mut subjects = BTreeMap::<_, Vec<_>>::new();
        for line in lines {
            match Record::decode(&line).filter(|record| record.id.page() == page) {
                Some(record) => subjects.entry(record.id).or_default().push((Arc::new(record), line)),
                None => WARNED.call_once(|| tracing::warn!(page, "ignoring an override in an unknown format")),
            }
        }
        for records in subjects.values_mut() {
            records.sort_by(|(a, a_line), (b, b_line)| (a.revision, a_line).cmp(&(b.revision, b_line)));
        }
        Self { subjects, read_at }
    }

    pub(super) fn live(&self) -> impl Iterator<Item = &Arc<Record>> {
        let newest = self.subjects.values().filter_map(|records| Some(&records.last()?.0));
        newest.filter(|record| record.is_live(self.read_at))
    }

    pub(super) fn next_revision(&self, id: SubjectId) -> u64 {
        let newest = self.subjects.get(&id).and_then(|records| records.last());
        newest.map_or(1, |(record, _)| record.revision.saturating_add(1))
    }

    /// The lines that no longer count, and all those of `replaced`.
    pub(super) fn obsolete(&self, replaced: Option<SubjectId>) -> Vec<Vec<u8>> {
        let lines = self.subjects.iter().flat_map(|(id, records)| {
            let stays = Some(*id) != replaced && records.last().is_some_and(|(last, _)| last.is_live(self.read_at));
            &records[..records.len() - usize::from(stays)]
        });
        lines.map(|(_, line)| line.clone()).collect()
    }
}
