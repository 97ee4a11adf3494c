//! What was on a stored page at one time.
//!
//! A page is a set of lines, which are added and removed but never rewritten. So writers need no
//! lock, and removing a lapsed record cannot remove its successor. Of a subject's records, the
//! highest revision counts.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use super::Record;
use crate::model::Millis;
use crate::overrides::SubjectId;

/// A record, and the bytes by which it is removed.
type Line = (Arc<Record>, Vec<u8>);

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
                Some(record) => subjects
                    .entry(record.id)
                    .or_default()
                    .push((Arc::new(record), line)),
                None => WARNED.call_once(|| {
                    tracing::warn!(page, "ignoring an override in an unknown format")
                }),
            }
        }
        subjects.values_mut().for_each(|lines| put_in_order(lines));
        Self { subjects, read_at }
    }

    pub(super) fn live(&self) -> impl Iterator<Item = &Arc<Record>> {
        let newest = self
            .subjects
            .values()
            .filter_map(|records| Some(&records.last()?.0));
        newest.filter(|record| record.is_live(self.read_at))
    }

    pub(super) fn next_revision(&self, id: SubjectId) -> u64 {
        let revisions = self
            .subjects
            .get(&id)
            .into_iter()
            .flatten()
            .map(|(record, _)| record.revision);
        revisions.max().unwrap_or(0).saturating_add(1)
    }

    /// The lines that no longer count, and all those of `replaced`.
    pub(super) fn obsolete(&self, replaced: Option<SubjectId>) -> Vec<Vec<u8>> {
        let lines = self.subjects.iter().flat_map(|(id, records)| {
            let stays = Some(*id) != replaced
                && records
                    .last()
                    .is_some_and(|(last, _)| last.is_live(self.read_at));
            &records[..records.len() - usize::from(stays)]
        });
        lines.map(|(_, line)| line.clone()).collect()
    }
}

/// A replica that knows only version 1 numbers its record without seeing one of version 2. So
/// between the newest of each version, the time decides and not the revision.
fn put_in_order(lines: &mut [Line]) {
    lines.sort_by(|(a, a_line), (b, b_line)| (a.revision, a_line).cmp(&(b.revision, b_line)));
    let newest = |version| {
        lines
            .iter()
            .rposition(|(record, _)| record.version() == version)
    };
    if let (Some(one), Some(two)) = (newest(1), newest(2))
        && lines[one].0.set_at > lines[two].0.set_at
    {
        lines[one..].rotate_left(1);
    }
}
