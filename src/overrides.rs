//! Live overrides, kept in the store.

pub(crate) struct Book {}
