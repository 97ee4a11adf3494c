//! The time, as it is handed to code that may not read a clock.

use super::Millis;

/// A duration, or a time on a worker's steady clock, in microseconds.
pub(crate) type Micros = u64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    /// For deadlines. It never steps.
    pub steady: Micros,
    /// For the window in which a cost was spent.
    pub unix: Millis,
}
