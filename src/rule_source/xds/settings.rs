//! The flags for taking rules from an xDS server.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser as Switch;

use crate::config::flags::{interval, key_value};
use crate::net::Address;
use crate::rules::MAX_BYTES;
use crate::store::url::Secret;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Rules from xDS")]
pub(crate) struct XdsSettings {
    /// Take the rules from this xDS server: HOST:PORT or unix:PATH
    #[arg(
        long,
        env = "WEIR_XDS_ADDR",
        value_name = "ADDR",
        conflicts_with = "rules"
    )]
    pub xds_addr: Option<Address>,

    /// The node whose rules to ask for
    #[arg(
        long,
        env = "WEIR_XDS_NODE_ID",
        value_name = "ID",
        default_value = "default"
    )]
    pub xds_node_id: String,

    /// An item of the node's metadata
    #[arg(long, env = "WEIR_XDS_NODE_METADATA", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = key_value)]
    pub xds_node_metadata: Vec<(String, String)>,

    /// A header to send to the server
    #[arg(
        long,
        env = "WEIR_XDS_HEADER",
        hide_env_values = true,
        value_name = "NAME:VALUE",
        value_delimiter = ','
    )]
    pub xds_header: Vec<Secret>,

    /// The first wait before connecting again; each further one is twice as long
    #[arg(long, env = "WEIR_XDS_BACKOFF", value_name = "DURATION", default_value = "1s", value_parser = interval)]
    pub xds_backoff: Duration,

    /// The longest such wait
    #[arg(long, env = "WEIR_XDS_MAX_BACKOFF", value_name = "DURATION", default_value = "10s", value_parser = interval)]
    pub xds_max_backoff: Duration,

    /// The largest message to accept
    #[arg(long, env = "WEIR_XDS_MAX_BYTES", value_name = "N", default_value_t = MAX_BYTES)]
    pub xds_max_bytes: usize,

    /// Connect over TLS; each of the flags below implies it
    #[arg(long, env = "WEIR_XDS_TLS", value_parser = Switch::new())]
    pub xds_tls: bool,

    /// The CA certificates to trust for the server, in PEM [default: the system's]
    #[arg(long, env = "WEIR_XDS_TLS_CA", value_name = "FILE")]
    pub xds_tls_ca: Option<PathBuf>,

    /// A client certificate to show to the server, in PEM
    #[arg(
        long,
        env = "WEIR_XDS_TLS_CERT",
        value_name = "FILE",
        requires = "xds_tls_key"
    )]
    pub xds_tls_cert: Option<PathBuf>,

    /// The private key of --xds-tls-cert, in PEM
    #[arg(
        long,
        env = "WEIR_XDS_TLS_KEY",
        value_name = "FILE",
        requires = "xds_tls_cert"
    )]
    pub xds_tls_key: Option<PathBuf>,

    /// The name that the server's certificate must be for [default: the host of --xds-addr]
    #[arg(long, env = "WEIR_XDS_TLS_NAME", value_name = "NAME")]
    pub xds_tls_name: Option<String>,
}

impl XdsSettings {
    pub(crate) fn uses_tls(&self) -> bool {
        self.xds_tls
            || self.xds_tls_ca.is_some()
            || self.xds_tls_cert.is_some()
            || self.xds_tls_name.is_some()
    }
}
