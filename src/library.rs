//! The crate's public API: an adapter over `runtime`, as the gRPC and HTTP services are.
//!
//! Whatever is exported from here must keep working, so its types are opaque or non-exhaustive, and its
//! signatures name nothing but the standard library, `http`, `http-body` and `tower`.

mod algorithm;
mod decision;
mod error;
mod hold;
mod layer;
mod limit;
mod limiter;
mod rules;
mod store;

pub use algorithm::Algorithm;
pub use decision::{Decision, Usage};
pub use error::{Error, ErrorKind};
pub use hold::Hold;
pub use layer::{RateLimitBody, RateLimitLayer, RateLimitService};
pub use limit::Limit;
pub use limiter::{BlockingLimiter, Limiter};
pub use rules::Rules;
pub use store::{Store, StoreBuilder};

/// That a public type can be shared between threads is a promise too.
const _: () = {
    const fn shareable<T: Clone + Send + Sync + 'static>() {}
    shareable::<(
        Store,
        StoreBuilder,
        Rules,
        Limit,
        Limiter,
        BlockingLimiter,
        Decision,
        Error,
        RateLimitLayer,
    )>();
};
