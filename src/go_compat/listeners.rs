//! The variables of the listeners and of gRPC's TLS.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};

use super::{CommandLine, Variables};
use crate::net::HostPort;

pub(super) fn add_flags(variables: &Variables, flags: &mut CommandLine) -> Result<(), String> {
    let tcp = |prefix: &str, default_port: u16| {
        let port = variables
            .parse(&format!("{prefix}PORT"), "a port number")?
            .unwrap_or(default_port);
        Ok::<_, String>(listening_address(
            variables.text(&format!("{prefix}HOST")).unwrap_or_default(),
            port,
        ))
    };
    flags.set("http-addr", tcp("", 8080)?);
    flags.set("admin-addr", tcp("DEBUG_", 6070)?);
    match variables.text("GRPC_UDS") {
        Some(path) => flags.set("grpc-addr", format!("unix:{path}")),
        None => flags.set("grpc-addr", tcp("GRPC_", 8081)?),
    }
    flags.copy_duration("max-connection-age", "GRPC_MAX_CONNECTION_AGE")?;
    flags.switch("health-needs-store", "REDIS_HEALTH_CHECK_ACTIVE_CONNECTION")?;
    if variables.is_on("GRPC_SERVER_USE_TLS", false)? {
        add_tls_flags(variables, flags)?;
    }
    Ok(())
}

fn add_tls_flags(variables: &Variables, flags: &mut CommandLine) -> Result<(), String> {
    if variables.text("GRPC_UDS").is_some() {
        return Err("GRPC_SERVER_USE_TLS needs a TCP port: weir has no TLS on GRPC_UDS".into());
    }
    let identity = variables.identity("GRPC_SERVER_TLS_CERT", "GRPC_SERVER_TLS_KEY")?;
    let (cert, key) =
        identity.ok_or("GRPC_SERVER_USE_TLS needs GRPC_SERVER_TLS_CERT and GRPC_SERVER_TLS_KEY")?;
    flags.set("grpc-tls-cert", cert);
    flags.set("grpc-tls-key", key);
    if variables.text("GRPC_CLIENT_TLS_CACERT").is_some() {
        flags.copy("grpc-tls-client-ca", "GRPC_CLIENT_TLS_CACERT");
        flags.copy("grpc-tls-client-san", "GRPC_CLIENT_TLS_SAN");
    } else if variables.text("GRPC_CLIENT_TLS_SAN").is_some() {
        return Err("GRPC_CLIENT_TLS_SAN cannot be checked without GRPC_CLIENT_TLS_CACERT".into());
    } else if variables.text("GRPC_SERVER_TLS_CA_CERT").is_some() {
        // Envoy Gateway sets it, and the Go service does not read it either.
        variables.remark("GRPC_SERVER_TLS_CA_CERT has no effect; GRPC_CLIENT_TLS_CACERT requires client certificates");
    }
    Ok(())
}

/// Go takes each spelling of "any address" for IPv4 and IPv6 at once, or for the one that the machine has.
pub(super) fn listening_address(host: &str, port: u16) -> String {
    let can_bind = |address: Ipv6Addr| TcpListener::bind((address, 0)).is_ok();
    let host = match host.trim().trim_matches(['[', ']']) {
        "::" if can_bind(Ipv6Addr::UNSPECIFIED) => "::",
        "" | "0.0.0.0" if can_bind(Ipv4Addr::LOCALHOST.to_ipv6_mapped()) => "::",
        "" | "::" => "0.0.0.0",
        host => host,
    };
    join(host, port)
}

pub(super) fn join(host: &str, port: u16) -> String {
    HostPort {
        host: host.trim_matches(['[', ']']).into(),
        port,
    }
    .to_string()
}
