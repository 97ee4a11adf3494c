//! The flags that choose a store and say how to reach it. Neither help nor an error shows a secret.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{
    BoolishValueParser, NonEmptyStringValueParser, RangedU64ValueParser, TypedValueParser,
};
use clap::error::ErrorKind;

use crate::store::url::Secret;
use crate::store::{StoreSettings, StoreUrl};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreFlags {
    /// Where counters live: memory://, redis://HOST, redis+cluster://HOST,HOST, redis+sentinel://HOST,HOST/MASTER,
    /// redis+unix:///PATH, memcached://HOST,HOST, mongodb://HOST/DATABASE; for TLS, rediss or memcached+tls
    #[arg(long = "store", env = "WEIR_STORE", hide_env_values = true, default_value = "memory://", value_parser = UrlParser)]
    url: StoreUrl,

    /// How long a call to the store may take
    #[arg(long = "store-timeout", env = "WEIR_STORE_TIMEOUT", value_name = "DURATION", default_value = "100ms", value_parser = timeout)]
    timeout: Duration,

    /// The most counters kept in this process's memory
    #[arg(long, env = "WEIR_MAX_KEYS", value_name = "N", default_value = "1000000", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    max_keys: usize,

    /// A file that holds the store's password, read again for each new connection
    #[arg(long, env = "WEIR_STORE_PASSWORD_FILE", value_name = "FILE")]
    store_password_file: Option<PathBuf>,

    /// The CA certificates to trust for the store, in PEM [default: the system's]
    #[arg(long, env = "WEIR_STORE_TLS_CA", value_name = "FILE")]
    store_tls_ca: Option<PathBuf>,

    /// A client certificate to show to the store, in PEM
    #[arg(
        long,
        env = "WEIR_STORE_TLS_CERT",
        value_name = "FILE",
        requires = "store_tls_key"
    )]
    store_tls_cert: Option<PathBuf>,

    /// The private key of --store-tls-cert, in PEM
    #[arg(
        long,
        env = "WEIR_STORE_TLS_KEY",
        value_name = "FILE",
        requires = "store_tls_cert"
    )]
    store_tls_key: Option<PathBuf>,

    /// Accept a store certificate from a trusted CA whatever name it is for
    #[arg(long, env = "WEIR_STORE_TLS_SKIP_HOSTNAME", value_parser = BoolishValueParser::new())]
    store_tls_skip_hostname: bool,

    /// The ACL user for the Sentinels; the URL's user is for the master
    #[arg(long, env = "WEIR_STORE_SENTINEL_USER", value_name = "NAME")]
    store_sentinel_user: Option<String>,

    /// The password for the Sentinels
    #[arg(
        long,
        env = "WEIR_STORE_SENTINEL_PASSWORD",
        hide_env_values = true,
        value_name = "PASSWORD",
        value_parser = NonEmptyStringValueParser::new().map(Secret),
        allow_hyphen_values = true
    )]
    store_sentinel_password: Option<Secret>,

    /// A file that holds the password for the Sentinels, read again for each new connection
    #[arg(long, env = "WEIR_STORE_SENTINEL_PASSWORD_FILE", value_name = "FILE")]
    store_sentinel_password_file: Option<PathBuf>,

    /// A separate store for one-second windows; the other --store flags apply to it too
    #[arg(
        long,
        env = "WEIR_PER_SECOND_STORE",
        hide_env_values = true,
        value_name = "URL"
    )]
    per_second_store: Option<Secret>,

    /// Set by `weir compat`, where each store has its own login and timeout.
    #[arg(skip)]
    pub main: Option<StoreSettings>,
    #[arg(skip)]
    pub per_second: Option<StoreSettings>,
}

impl StoreFlags {
    pub(crate) fn main(&self) -> StoreSettings {
        let flags = self.clone();
        flags.main.unwrap_or(StoreSettings {
            url: flags.url,
            timeout: flags.timeout,
            max_keys: flags.max_keys,
            store_password_file: flags.store_password_file,
            store_tls_ca: flags.store_tls_ca,
            store_tls_cert: flags.store_tls_cert,
            store_tls_key: flags.store_tls_key,
            store_tls_skip_hostname: flags.store_tls_skip_hostname,
            store_sentinel_user: flags.store_sentinel_user,
            store_sentinel_password: flags.store_sentinel_password,
            store_sentinel_password_file: flags.store_sentinel_password_file,
        })
    }

    /// The store for one-second windows, if they have their own.
    pub(crate) fn per_second(&self) -> Result<Option<StoreSettings>, String> {
        let Some(Secret(url)) = &self.per_second_store else {
            return Ok(self.per_second.clone());
        };
        let url = url
            .parse()
            .map_err(|error| format!("--per-second-store: {error}"))?;
        Ok(Some(StoreSettings { url, ..self.main() }))
    }
}

fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if StoreSettings::TIMEOUTS.contains(&timeout) {
        Ok(timeout)
    } else {
        Err("it must be from 1ms to 1h".into())
    }
}

/// Clap's own parsers quote a bad value, and this one may hold a password.
#[derive(Clone)]
struct UrlParser;

impl TypedValueParser for UrlParser {
    type Value = StoreUrl;

    fn parse_ref(
        &self,
        command: &clap::Command,
        _: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<StoreUrl, clap::Error> {
        let refuse = |cause: &dyn std::fmt::Display| {
            clap::Error::raw(
                ErrorKind::ValueValidation,
                format!("invalid value for '--store <URL>': {cause}\n"),
            )
            .with_cmd(command)
        };
        value
            .to_str()
            .ok_or_else(|| refuse(&"it is not UTF-8"))?
            .parse()
            .map_err(|error| refuse(&error))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Debug, Parser)]
    struct Flags {
        #[command(flatten)]
        store: StoreFlags,
    }

    #[test]
    fn the_flags_default_to_the_default_settings() {
        assert_eq!(
            Flags::parse_from(["weir"]).store.main(),
            StoreSettings::default()
        );
    }

    #[test]
    fn a_bad_url_is_explained_and_not_quoted() {
        let error = Flags::try_parse_from(["weir", "--store", "redis://:hunter2@cache:port"])
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("--store") && error.contains("port is not a number"),
            "{error}"
        );
        assert!(!error.contains("hunter2"), "{error}");
    }

    #[test]
    fn values_that_could_never_work_are_refused() {
        for flag in [
            "--store-timeout=0s",
            "--store-timeout=2h",
            "--max-keys=0",
            "--store-tls-cert=cert.pem",
        ] {
            assert!(Flags::try_parse_from(["weir", flag]).is_err(), "{flag}");
        }
    }
}
