//! `weir explain`.
