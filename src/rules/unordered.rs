//! Matching entries that have no order, as the id of an RLQS bucket has none.

use super::tree::{Domain, Level};
use super::{MAX_LEVELS, Rule};
use crate::model::Entry;

impl Domain {
    /// The ids of the rules that the entries reach in any order, lowest first. The entries' keys must differ.
    pub(crate) fn find_unordered(&self, entries: &[Entry]) -> Vec<usize> {
        let mut found = Vec::new();
        if entries.len() <= MAX_LEVELS {
            self.search(&self.top, entries, (1 << entries.len()) - 1, &mut found);
        }
        found.sort_unstable();
        found
    }

    /// `unused` has a bit for each entry that is not on the way to `level`. No node is visited twice.
    fn search(&self, level: &Level, entries: &[Entry], unused: u32, found: &mut Vec<usize>) {
        for (index, entry) in entries
            .iter()
            .enumerate()
            .filter(|(index, _)| unused & 1 << index != 0)
        {
            match (self.child(level, entry), unused & !(1 << index)) {
                (Some(node), 0) => found.extend(node.rule),
                (Some(node), unused) => self.search(&node.below, entries, unused, found),
                (None, _) => {}
            }
        }
    }
}

impl Rule {
    /// Puts entries that reach this rule in the order of its path.
    pub(crate) fn arrange(&self, entries: &mut [Entry]) {
        entries.sort_by_key(|entry| {
            self.path
                .iter()
                .position(|step| step.key.as_bytes() == entry.key)
        });
    }
}
