//! weir on real Redis servers that fail, move or refuse it, mostly under steady load.

mod access;
mod cluster;
mod proxy;
mod refusing;
mod relay;
mod sentinel;
mod single;
mod tls;
mod traffic;
