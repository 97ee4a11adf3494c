//! Overrides that were stored under a spelling which the rules have since stopped using, such as
//! `Ann` before `normalize` made it `ann`. Their ids are stored data, so they stay, and this finds
//! them by today's id.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

use super::SubjectId;

/// A subject's id today, and the id that its override is stored under.
pub(crate) type Respelling = (SubjectId, SubjectId);

#[derive(Default)]
pub(crate) struct Respelled {
    pairs: RwLock<BTreeSet<Respelling>>,
    /// Saves calls the lock in the usual case, where there are none.
    any: AtomicBool,
}

impl Respelled {
    /// The first answer of `find` for the stored ids that mean this subject. Every replica tries
    /// them in one order.
    pub(crate) fn find<T>(
        &self,
        today: SubjectId,
        find: impl Fn(SubjectId) -> Option<T>,
    ) -> Option<T> {
        if !self.any.load(Relaxed) {
            return None;
        }
        let pairs = self.pairs.read();
        let of_subject = pairs
            .range((today, SubjectId::default())..)
            .take_while(|(id, _)| *id == today);
        of_subject.map(|&(_, stored)| stored).find_map(find)
    }

    pub(crate) fn replace(&self, old: &[Respelling], new: &[Respelling]) {
        if old != new {
            let mut pairs = self.pairs.write();
            old.iter().for_each(|pair| _ = pairs.remove(pair));
            pairs.extend(new);
            self.any.store(!pairs.is_empty(), Relaxed);
        }
    }
}
