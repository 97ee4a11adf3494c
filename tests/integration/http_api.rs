//! Decisions over HTTP, and the admin API.
