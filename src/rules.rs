//! Rules: what a file says, its validation, and the immutable tree that descriptors are matched against.

mod rule;

pub(crate) use rule::{NamedLimit, Place, Rule, Selector, Step};
