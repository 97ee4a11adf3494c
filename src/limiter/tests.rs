//! The decision path, on a controlled clock.
