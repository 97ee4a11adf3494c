//! The command line.

mod check;
mod explain;
mod validate;
