//! Where rules come from.

mod files;

pub(crate) use files::{Files, Select, Watcher};
