//! The public Rust API and its examples.
