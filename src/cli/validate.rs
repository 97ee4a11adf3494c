//! `weir validate`.
