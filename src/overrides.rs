//! Overrides: what operators set for some subjects while weir runs, such as a block, a customer's
//! plan or a top-up. They take precedence over the rules and over a request's own `limit`.
//!
//! The first part does no I/O, and is all that a call uses:
//!
//! - [`scope`] says which subjects an override covers, and [`effect`] what it does to them.
//! - [`table`] is this process's copy of all overrides. It finds those that cover a descriptor,
//!   with the help of [`trie`] for ranges, "any value" and blocks that apply everywhere.
//! - [`ended`] keeps those that have just ended, for the settles of their holds.
//! - [`compose`] combines them with the rule into the limits that are in force.
//!
//! The second part, `storage`, belongs to the feature `server`. It keeps overrides in the store,
//! and keeps the table up to date.

mod compose;
mod effect;
mod ended;
mod scope;
#[cfg(feature = "server")]
pub(crate) mod storage;
mod table;
mod trie;

pub(crate) use compose::{InForce, LimitInForce, Origin, block_among, compose, scaled};
pub(crate) use effect::{Amendment, Effect, LimitRef, Override, OverrideId, TopUp, UndatedPeriod};
pub(crate) use scope::{Cover, Known, Scope, ScopeId};
pub(crate) use table::Overrides;
