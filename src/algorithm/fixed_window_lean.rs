//! Which batches fixed_window_lean.lua may take: those that come to one change of an open window's count, provided
//! that the count stays within bounds. That path reads no clock and judges no operation.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::fixed_window::{SAME_WINDOW, end_of_window};
use crate::model::{
    Action, Align, MAX_COUNT, Millis, Operation, Overdraft, RECEIPT_SLACK, Unit, Window,
};

/// Whether a server's clock has ever been far from the process's. One that is off by just a whole window would pass
/// for the same, so no window is then told by its time left.
#[derive(Default)]
pub(crate) struct Skew(AtomicBool);

impl Skew {
    pub(super) fn see(&self, server: Millis, process: Millis) {
        if server.abs_diff(process) > Unit::Minute.seconds() * 1000 / 2 {
            self.0.store(true, Relaxed);
        }
    }
}

pub(super) struct Lean {
    pub change: i64,
    /// The window's end, if an operation must know which window it is in.
    pub end: Option<Millis>,
    /// The least and the most for the count afterwards, and then for the window's time left. `None` if any will do.
    pub bounds: Option<[u64; 4]>,
}

impl Lean {
    pub(super) fn of(
        window: Window,
        operations: &[Operation],
        now: Millis,
        skew: &Skew,
    ) -> Option<Self> {
        let (mut added, mut taken, mut capacity, mut end) = (0, 0, None, None);
        for operation @ &Operation {
            action,
            cost,
            allowance,
        } in operations
        {
            match action {
                Action::Charge if allowance.overdraft == Overdraft::Charge => added += cost,
                Action::Charge | Action::Reserve if cost > 0 && operation.can_ever_fit() => {
                    added += cost;
                    capacity = Some(allowance.capacity.min(capacity.unwrap_or(MAX_COUNT)));
                }
                Action::Late(time) if time >= now => added += cost,
                Action::GiveBack(receipt)
                    if receipt.abs_diff(expected_end(window, now)?) < SAME_WINDOW / 2 =>
                {
                    taken += cost
                }
                _ => return None,
            }
            if action != Action::Charge && end.is_none() {
                end = Some(expected_end(window, now).filter(|_| !skew.0.load(Relaxed))?);
            }
        }
        // In whatever order they come, every charge fits, and the count never falls to 0, which would close the window.
        let (least, most) = (
            added + u64::from(taken > 0),
            capacity.unwrap_or(MAX_COUNT).checked_sub(taken)?,
        );
        let [soonest, latest] = end.map_or([0, MAX_COUNT], |end| {
            [
                (end - now).saturating_sub(RECEIPT_SLACK),
                end - now + RECEIPT_SLACK,
            ]
        });
        let bounds =
            (capacity.is_some() || end.is_some()).then_some([least, most, soonest, latest]);
        (added + taken > 0 && least <= most).then_some(Self {
            change: added as i64 - taken as i64,
            end,
            bounds,
        })
    }
}

/// The script takes its window for this one if the time left agrees. It could agree by chance if the call were held
/// up by just a whole window, so only windows of a minute or more are told apart in this way. See also [`Skew`].
fn expected_end(window: Window, now: Millis) -> Option<Millis> {
    (window.align() != Align::FirstHit && window.seconds() >= Unit::Minute.seconds())
        .then(|| end_of_window(window, now))
}
