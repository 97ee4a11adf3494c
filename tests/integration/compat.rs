//! `weir compat` as a stand-in for the Go service.
