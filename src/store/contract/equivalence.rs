//! A store, given batches, agrees verdict for verdict with the Rust `step`, given one operation at a time.

use proptest::prop_assert_eq;

use super::Rig;
use super::generate::{Receipts, history, runner};
use crate::algorithm::State;
use crate::model::{Algorithm, Key, Millis};

const CASES: u32 = 150;

/// `after_batch` gets the key and the time at which it must expire, 0 if it must be gone.
pub(super) fn check(rig: &Rig, algorithms: &[Algorithm], after_batch: impl Fn(&Key, Millis)) {
    for &algorithm in algorithms {
        let outcome = runner(CASES).run(&history(algorithm), |history| {
            let (key, window) = (rig.new_key(history.meter), history.meter.window);
            let (mut state, mut receipts) = (State::unused(algorithm), Receipts::default());
            for (now, planned) in history.batches {
                let (mut operations, mut expected) = (Vec::new(), Vec::new());
                for operation in planned {
                    let operation = receipts.fill(operation, now);
                    let verdict = state.step(window, &operation, now);
                    receipts.keep(verdict.receipt);
                    operations.push(operation);
                    expected.push(verdict);
                }
                prop_assert_eq!(
                    rig.apply(&key, now, &operations).to_vec(),
                    expected,
                    "at {}",
                    now
                );
                after_batch(&key, state.expires(window));
            }
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{algorithm:?}: {failure}"));
    }
}
