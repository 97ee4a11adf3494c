//! weir in the Go service's place: its variables, routes, stats and xDS.

mod carry_over;
mod control_plane;
mod deployments;
mod neighbours;
mod quota_groups;
mod replies;
mod stats;
mod stores;
mod xds;

use crate::servers::Redis;
use crate::support::weir::{Launch, Weir};

/// Its windows are years, so that a test seldom meets the end of one.
const RULES: &str = "
domain: shop
descriptors:
  - key: user
    rate_limit: { unit: year, requests_per_unit: 2 }
  - key: path
    value: /login
    descriptors:
      - key: address
        detailed_metric: true
        rate_limit: { unit: year, requests_per_unit: 10 }
  - key: staff
    rate_limit: { unlimited: true }
  - key: burst
    rate_limit: { unit: second, requests_per_unit: 1000 }
";

trait GoLaunch {
    /// `NAME=value`, separated by white space. A later value beats an earlier one.
    fn variables(self, text: &str) -> Self;
}

impl GoLaunch for Launch {
    fn variables(self, text: &str) -> Self {
        let pairs = text
            .split_whitespace()
            .map(|pair| pair.split_once('=').unwrap());
        pairs.fold(self, |launch, (name, value)| launch.env(name, value))
    }
}

/// `ratelimit`, with nothing but its listeners changed.
fn ratelimit() -> Launch {
    Weir::command(&[]).invoked_as("ratelimit").variables(
        "HOST=127.0.0.1 PORT=0 GRPC_HOST=127.0.0.1 GRPC_PORT=0 DEBUG_HOST=127.0.0.1 DEBUG_PORT=0",
    )
}

/// With the variables that nearly every deployment has. The caller names a store.
fn standard() -> Launch {
    ratelimit().variables(
        "RUNTIME_ROOT=data RUNTIME_SUBDIRECTORY=ratelimit RUNTIME_WATCH_ROOT=false
         RUNTIME_IGNOREDOTFILES=true
         REDIS_SOCKET_TYPE=tcp USE_STATSD=false LOG_LEVEL=info",
    )
}

fn shop() -> Launch {
    standard().file("data/ratelimit/config/shop.yaml", RULES)
}

pub(crate) fn shop_on(redis: &Redis) -> Launch {
    shop().env("REDIS_URL", redis.address())
}

/// The URL of the listener for the Go service's Prometheus names.
fn go_metrics_url(weir: &Weir, path: &str) -> String {
    let logs = weir.logs();
    let rest = logs
        .split_once("serving the metrics of envoyproxy/ratelimit address=")
        .expect("that listener")
        .1;
    format!("http://{}{path}", rest.lines().next().unwrap())
}
