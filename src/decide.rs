//! One call as a state machine.

pub(crate) mod overrides;
