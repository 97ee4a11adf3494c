//! Where rules come from.

mod files;
mod xds;

pub(crate) use files::{RuleFiles, Select, Watcher};
pub(crate) use xds::{Xds, XdsSettings};
