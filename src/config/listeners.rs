//! The flags of the listeners.

use std::path::PathBuf;
use std::time::Duration;

use crate::config::flags::duration;
use crate::net::Address;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Listeners")]
pub(crate) struct ListenerSettings {
    /// For Envoy: HOST:PORT or unix:PATH
    #[arg(
        long,
        env = "WEIR_GRPC_ADDR",
        value_name = "ADDR",
        default_value = "127.0.0.1:8081"
    )]
    pub grpc_addr: Address,

    /// For decisions over HTTP, health and /metrics
    #[arg(
        long,
        env = "WEIR_HTTP_ADDR",
        value_name = "ADDR",
        default_value = "127.0.0.1:8080"
    )]
    pub http_addr: Address,

    /// For the rule dump, counters, overrides and the console
    #[arg(
        long,
        env = "WEIR_ADMIN_ADDR",
        value_name = "ADDR",
        default_value = "127.0.0.1:6070"
    )]
    pub admin_addr: Address,

    /// For health and /metrics alone, so that a scraper need not reach a port that can spend limits
    #[arg(long, env = "WEIR_METRICS_ADDR", value_name = "ADDR")]
    pub metrics_addr: Option<Address>,

    /// The time between failing health checks and closing, on SIGTERM
    #[arg(long, env = "WEIR_DRAIN", value_name = "DURATION", default_value = "5s", value_parser = duration)]
    pub drain: Duration,

    /// Ping a silent gRPC connection after this long, and close it if no answer comes as soon again; 0 is never
    #[arg(long, env = "WEIR_KEEPALIVE", value_name = "DURATION", default_value = "60s", value_parser = duration)]
    pub keepalive: Duration,

    /// Ask gRPC clients to reconnect after about this long, which spreads them over new replicas; 0 is never
    #[arg(long, env = "WEIR_MAX_CONNECTION_AGE", value_name = "DURATION", default_value = "24h", value_parser = duration)]
    pub max_connection_age: Duration,

    /// Serve gRPC over TLS with this certificate chain, in PEM
    #[arg(
        long,
        env = "WEIR_GRPC_TLS_CERT",
        value_name = "FILE",
        requires = "grpc_tls_key"
    )]
    pub grpc_tls_cert: Option<PathBuf>,

    /// The private key of --grpc-tls-cert, in PEM
    #[arg(
        long,
        env = "WEIR_GRPC_TLS_KEY",
        value_name = "FILE",
        requires = "grpc_tls_cert"
    )]
    pub grpc_tls_key: Option<PathBuf>,

    /// Require of gRPC clients a certificate from one of these CAs, in PEM
    #[arg(
        long,
        env = "WEIR_GRPC_TLS_CLIENT_CA",
        value_name = "FILE",
        requires = "grpc_tls_cert"
    )]
    pub grpc_tls_client_ca: Option<PathBuf>,

    /// Require that certificate to be for one of these DNS names, addresses or URIs
    #[arg(
        long,
        env = "WEIR_GRPC_TLS_CLIENT_SAN",
        value_name = "NAME",
        value_delimiter = ',',
        requires = "grpc_tls_client_ca"
    )]
    pub grpc_tls_client_san: Vec<String>,
}
