//! Where rules come from.

mod files;
mod xds;

pub(crate) use files::{Files, Select, Watcher};
pub(crate) use xds::Xds;
