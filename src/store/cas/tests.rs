//! The compare-and-swap stores, on real servers.
