//! The flags for metrics under the names of envoyproxy/ratelimit.

use std::path::PathBuf;
use std::time::Duration;

use super::mapper::Mapper;
use crate::config::flags::{interval, key_value};
use crate::net::Address;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Metrics under the names of envoyproxy/ratelimit")]
pub(crate) struct StatsSettings {
    /// Serve them to Prometheus here
    #[arg(long, env = "WEIR_GO_METRICS_ADDR", value_name = "ADDR")]
    pub go_metrics_addr: Option<Address>,

    /// The path that Prometheus scrapes
    #[arg(long, env = "WEIR_GO_METRICS_PATH", value_name = "PATH", default_value = "/metrics", value_parser = path)]
    pub go_metrics_path: String,

    /// A statsd_exporter mapping file that names them for Prometheus
    #[arg(
        long,
        env = "WEIR_GO_METRICS_MAPPING",
        value_name = "FILE",
        requires = "go_metrics_addr"
    )]
    pub go_metrics_mapping: Option<PathBuf>,

    /// Send them to this statsd server
    #[arg(long, env = "WEIR_STATSD_ADDR", value_name = "HOST:PORT", value_parser = host_port)]
    pub statsd_addr: Option<String>,

    /// How to send them
    #[arg(
        long,
        env = "WEIR_STATSD_PROTOCOL",
        value_name = "PROTOCOL",
        default_value = "tcp",
        ignore_case = true
    )]
    pub statsd_protocol: StatsdProtocol,

    /// How often to send them
    #[arg(long, env = "WEIR_STATSD_INTERVAL", value_name = "DURATION", default_value = "10s", value_parser = interval)]
    pub statsd_interval: Duration,

    /// A tag for each of them
    #[arg(long, env = "WEIR_STATS_TAG", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = key_value)]
    pub stats_tag: Vec<(String, String)>,

    /// Whether to report `over_limit_with_local_cache`.
    #[arg(skip)]
    pub local_cache: bool,

    /// Whether the default Prometheus names give the response time in milliseconds.
    #[arg(skip)]
    pub milliseconds: bool,

    /// Renames stats for DogStatsD.
    #[arg(skip)]
    pub mogrifiers: Mapper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum StatsdProtocol {
    Tcp,
    Udp,
    /// UDP, with tags in DogStatsD's form
    Dogstatsd,
}

fn path(text: &str) -> Result<String, &'static str> {
    if text.starts_with('/') {
        Ok(text.into())
    } else {
        Err("it must start with /")
    }
}

fn host_port(text: &str) -> Result<String, &'static str> {
    if let Ok(Address::Tcp(address)) = text.parse() {
        Ok(address.to_string())
    } else {
        Err("expected HOST:PORT")
    }
}
