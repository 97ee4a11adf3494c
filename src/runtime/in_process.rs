//! Counting on `memory://`, which answers at once and never fails, and so needs no queue, cache or policy.

use super::stores::Stores;
use crate::decide::{Check, Counting};
use crate::model::{Answer, Key, Operation, Source, StoreError, Verdict};

pub(super) struct InProcess<'a>(pub &'a Stores);

impl Counting for InProcess<'_> {
    fn knows_denied(&self, _check: &Check) -> bool {
        false
    }

    fn ask(
        &mut self,
        _index: usize,
        check: &Check,
        operation: Operation,
    ) -> Option<Result<Answer, StoreError>> {
        Some(Ok(Answer::new(
            self.locally(&check.key, &operation),
            Source::Store,
        )))
    }

    fn owe(&mut self, key: &Key, operation: Operation, _used: u64) {
        self.locally(key, &operation);
    }

    fn locally(&mut self, key: &Key, operation: &Operation) -> Verdict {
        self.0
            .of(key.meter())
            .apply_now(key, operation)
            .unwrap_or_default()
    }
}
