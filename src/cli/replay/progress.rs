//! One line on a terminal's standard error that says how far a long task is. It is gone when the task ends.

use std::io::{self, IsTerminal, Write};

/// A few hundredths of a second of work.
const STEPS_PER_LINE: u64 = 20_000;

pub(super) struct Progress {
    task: &'static str,
    total: Option<u64>,
    steps: u64,
    on_terminal: bool,
}

impl Progress {
    pub(super) fn new(task: &'static str, total: Option<u64>) -> Self {
        Self {
            task,
            total,
            steps: 0,
            on_terminal: io::stderr().is_terminal(),
        }
    }

    /// Counts one call. `done` is in the unit of the total.
    pub(super) fn step(&mut self, done: u64) {
        self.steps += 1;
        if self.on_terminal && self.steps.is_multiple_of(STEPS_PER_LINE) {
            let share = self
                .total
                .map(|total| format!(", {}%", (done * 100 / total.max(1)).min(100)));
            _ = write!(
                io::stderr(),
                "\r{}: {} calls{}",
                self.task,
                self.steps,
                share.unwrap_or_default()
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_terminal && self.steps >= STEPS_PER_LINE {
            _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
