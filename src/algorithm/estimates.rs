//! What the open holds of one id were charged, oldest first, so that any replica can settle them.
//!
//! The key names the counter and the id, so there is usually one. Each is forgotten one window after it was noted.

use super::Moment;
use super::slots::MAX_REPEATS;
use crate::model::{Action, Millis, Operation, Verdict};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Estimates {
    /// When each lapses, its cost, and the counter's receipt for that cost.
    pub open: Vec<[u64; 3]>,
}

impl Estimates {
    /// `GiveBack` ends the oldest hold, and reports its cost as `used`, with its receipt. Both are 0 if there is none.
    pub(super) fn step(&mut self, operation: &Operation, at: Moment) -> Verdict {
        self.open.retain(|&[lapse, ..]| lapse > at.now);
        let mut verdict = Verdict {
            admitted: true,
            ..Verdict::default()
        };
        match operation.action {
            Action::Hold(receipt) if self.open.len() < MAX_REPEATS => {
                self.open.push([
                    self.expires().max(at.now + at.window.millis()),
                    operation.cost,
                    receipt,
                ]);
            }
            Action::GiveBack(_) if !self.open.is_empty() => {
                [_, verdict.used, verdict.receipt] = self.open.remove(0)
            }
            _ => {}
        }
        verdict
    }

    pub(super) fn expires(&self) -> Millis {
        self.open.last().map_or(0, |&[lapse, ..]| lapse)
    }
}
