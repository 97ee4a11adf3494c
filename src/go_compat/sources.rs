//! The variables that say where rules come from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{CommandLine, Variables};
use crate::rule_source::Select;
use crate::rules::MAX_BYTES;

pub(super) fn add_flags(variables: &Variables, flags: &mut CommandLine) -> Result<Select, String> {
    // A domain may always span files.
    variables.is_on("MERGE_DOMAIN_CONFIG", true)?;
    if variables.has_flag("rules") || variables.has_flag("xds-addr") {
        return Ok(Select::Standard);
    }
    match variables.choice("CONFIG_TYPE", &["FILE", "GRPC_XDS_SOTW"])? {
        "FILE" => add_file_flags(variables, flags),
        _ => add_xds_flags(variables, flags).map(|()| Select::Standard),
    }
}

/// Changes are noticed in the same way in both watch modes, but the modes select different files.
fn add_file_flags(variables: &Variables, flags: &mut CommandLine) -> Result<Select, String> {
    let subdirectory = variables.text("RUNTIME_SUBDIRECTORY");
    let application = variables.text("RUNTIME_APPDIRECTORY").unwrap_or("config");
    let skip_hidden = variables.is_on("RUNTIME_IGNOREDOTFILES", false)?;
    let watch_root = variables.is_on("RUNTIME_WATCH_ROOT", true)?;

    // Go joins an absolute part like any other.
    let mut folder = PathBuf::from(
        variables
            .text("RUNTIME_ROOT")
            .unwrap_or("/srv/runtime_data/current"),
    );
    let parts = subdirectory
        .into_iter()
        .chain(Some(application).filter(|_| !watch_root));
    folder.extend(parts.map(|part| part.trim_start_matches('/')));
    flags.set("rules", folder.display());

    if watch_root && subdirectory.is_none() {
        variables
            .remark("no rules will load: set RUNTIME_SUBDIRECTORY, or RUNTIME_WATCH_ROOT=false");
        return Ok(Select::Custom(Arc::new(|_| false)));
    }
    let prefix = if watch_root {
        format!("{application}.")
    } else {
        String::new()
    };
    Ok(Select::Custom(Arc::new(move |path: &Path| {
        let hidden = path
            .iter()
            .any(|part| part.as_encoded_bytes().starts_with(b"."));
        !(skip_hidden && hidden)
            && path
                .to_string_lossy()
                .replace('/', ".")
                .starts_with(&prefix)
    })))
}

fn add_xds_flags(variables: &Variables, flags: &mut CommandLine) -> Result<(), String> {
    let target = variables
        .text("CONFIG_GRPC_XDS_SERVER_URL")
        .unwrap_or("localhost:18000")
        .trim();
    flags.set(
        "xds-addr",
        target
            .trim_start_matches("dns:///")
            .trim_start_matches("passthrough:///"),
    );
    flags.copy("xds-node-id", "CONFIG_GRPC_XDS_NODE_ID");
    for entry in variables
        .list("CONFIG_GRPC_XDS_NODE_METADATA")
        .filter(|entry| entry.contains('='))
    {
        flags.set("xds-node-metadata", entry);
    }
    for (name, value) in variables.pairs("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS")? {
        flags.set("xds-header", format!("{name}:{value}"));
    }
    flags.copy_duration("xds-backoff", "XDS_CLIENT_BACKOFF_INITIAL_INTERVAL")?;
    flags.copy_duration("xds-max-backoff", "XDS_CLIENT_BACKOFF_MAX_INTERVAL")?;
    if let Some(bytes) =
        variables.parse::<usize>("XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES", "a number of bytes")?
    {
        flags.set("xds-max-bytes", if bytes == 0 { MAX_BYTES } else { bytes });
    }
    if flags.switch("xds-tls", "CONFIG_GRPC_XDS_SERVER_USE_TLS")? {
        flags.copy("xds-tls-ca", "CONFIG_GRPC_XDS_SERVER_TLS_CACERT");
        flags.copy("xds-tls-name", "CONFIG_GRPC_XDS_SERVER_TLS_SAN");
        let identity = variables.identity(
            "CONFIG_GRPC_XDS_CLIENT_TLS_CERT",
            "CONFIG_GRPC_XDS_CLIENT_TLS_KEY",
        )?;
        if let Some((cert, key)) = identity {
            flags.set("xds-tls-cert", cert);
            flags.set("xds-tls-key", key);
        }
    }
    Ok(())
}
