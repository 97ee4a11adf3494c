//! Limits that an operator set for single subjects. They beat the rules and a request's own `limit`.

use crate::model::{Entry, Limit};

#[derive(Default)]
pub(crate) struct Overrides {}

impl Overrides {
    /// Runs for every descriptor of every call.
    pub(super) fn get(&self, _domain: &[u8], _entries: &[Entry]) -> Option<Limit> {
        None
    }
}
