//! The last entry by which a descriptor says that it is a hold or a settle. It is no part of the subject.

use std::borrow::Cow;

use super::{Domain, RuleSet};
use crate::model::{Entry, HoldId, Intent, Request};

const HOLD: &[u8] = b"weir.hold";
const SETTLE: &[u8] = b"weir.settle";

impl RuleSet {
    /// Turns those entries into intents. A refund, a dry run or a reset only loses its entry.
    pub(super) fn take_off_holds(&self, request: &mut Cow<Request>) {
        for index in 0..request.descriptors.len() {
            let entries = &request.descriptors[index].entries;
            if !entries.last().is_some_and(is_marker) {
                continue;
            }
            let Some(intent) = self
                .domain(&request.domain)
                .and_then(|domain| domain.marked(&domain.normalize(entries)))
            else {
                continue;
            };
            let descriptor = &mut request.to_mut().descriptors[index];
            descriptor.entries.pop();
            if descriptor.intent == Intent::Charge {
                descriptor.intent = intent;
            }
        }
    }
}

fn is_marker(entry: &Entry) -> bool {
    entry.key == HOLD || entry.key == SETTLE
}

impl Domain {
    /// What the last entry asks for, unless a rule has its key at that level.
    pub(super) fn marked(&self, entries: &[Entry]) -> Option<Intent> {
        let (last, subject) = entries.split_last().filter(|(last, _)| is_marker(last))?;
        let level = subject.iter().try_fold(&self.top, |level, entry| {
            Some(&self.child(level, entry)?.below)
        });
        let intent = if last.key == HOLD {
            Intent::Hold
        } else {
            Intent::Settle
        };
        level
            .is_none_or(|level| !level.contains_key(&last.key[..]))
            .then(|| intent(HoldId::of(&last.value)))
    }
}
