//! The environment, read as the Go service reads it, except that an empty value counts as unset.
//!
//! It notes what was read: a known variable that nothing asked for has had no effect.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::time::Duration;

/// Every variable of the Go service.
pub(super) const KNOWN: &str = "
    HOST PORT DEBUG_HOST DEBUG_PORT GRPC_HOST GRPC_PORT GRPC_UDS GRPC_MAX_CONNECTION_AGE GRPC_MAX_CONNECTION_AGE_GRACE
    GRPC_SERVER_USE_TLS GRPC_SERVER_TLS_CERT GRPC_SERVER_TLS_KEY GRPC_CLIENT_TLS_CACERT GRPC_CLIENT_TLS_SAN
    LOG_LEVEL LOG_FORMAT HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED

    CONFIG_TYPE FORCE_START_WITHOUT_INITIAL_CONFIG MERGE_DOMAIN_CONFIG
    RUNTIME_ROOT RUNTIME_SUBDIRECTORY RUNTIME_APPDIRECTORY RUNTIME_IGNOREDOTFILES RUNTIME_WATCH_ROOT
    CONFIG_GRPC_XDS_NODE_ID CONFIG_GRPC_XDS_NODE_METADATA CONFIG_GRPC_XDS_SERVER_URL
    CONFIG_GRPC_XDS_SERVER_CONNECT_RETRY_INTERVAL CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS
    CONFIG_GRPC_XDS_SERVER_USE_TLS CONFIG_GRPC_XDS_CLIENT_TLS_CERT CONFIG_GRPC_XDS_CLIENT_TLS_KEY
    CONFIG_GRPC_XDS_SERVER_TLS_CACERT CONFIG_GRPC_XDS_SERVER_TLS_SAN XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES
    XDS_CLIENT_BACKOFF_INITIAL_INTERVAL XDS_CLIENT_BACKOFF_MAX_INTERVAL XDS_CLIENT_BACKOFF_RANDOM_FACTOR
    XDS_CLIENT_BACKOFF_JITTER

    CACHE_KEY_PREFIX SHADOW_MODE QUOTA_MODE NEAR_LIMIT_RATIO STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT
    USE_CALENDAR_MONTH_RATE_LIMIT EXPIRATION_JITTER_MAX_SECONDS LOCAL_CACHE_SIZE_IN_BYTES RESPONSE_DYNAMIC_METADATA
    LIMIT_RESPONSE_HEADERS_ENABLED LIMIT_LIMIT_HEADER LIMIT_REMAINING_HEADER LIMIT_RESET_HEADER

    BACKEND_TYPE REDIS_TYPE REDIS_SOCKET_TYPE REDIS_URL REDIS_AUTH REDIS_SENTINEL_AUTH REDIS_TIMEOUT REDIS_TLS
    REDIS_TLS_CLIENT_CERT REDIS_TLS_CLIENT_KEY REDIS_TLS_CACERT REDIS_TLS_SKIP_HOSTNAME_VERIFICATION
    REDIS_HEALTH_CHECK_ACTIVE_CONNECTION REDIS_POOL_SIZE REDIS_POOL_ON_EMPTY_BEHAVIOR REDIS_PIPELINE_WINDOW
    REDIS_PIPELINE_LIMIT REDIS_CLUSTER_PIPELINE_PARALLELISM REDIS_CLOSE_CONNECTION_ON_READONLY_ERROR
    REDIS_STARTUP_INITIAL_INTERVAL REDIS_STARTUP_MAX_INTERVAL REDIS_STARTUP_MAX_ELAPSED_TIME
    REDIS_PERSECOND REDIS_PERSECOND_TYPE REDIS_PERSECOND_SOCKET_TYPE REDIS_PERSECOND_URL REDIS_PERSECOND_AUTH
    REDIS_PERSECOND_SENTINEL_AUTH REDIS_PERSECOND_TIMEOUT REDIS_PERSECOND_TLS REDIS_PERSECOND_POOL_SIZE
    REDIS_PERSECOND_POOL_ON_EMPTY_BEHAVIOR REDIS_PERSECOND_PIPELINE_WINDOW REDIS_PERSECOND_PIPELINE_LIMIT
    REDIS_PERSECOND_CLUSTER_PIPELINE_PARALLELISM
    MEMCACHE_HOST_PORT MEMCACHE_SRV MEMCACHE_SRV_REFRESH MEMCACHE_MAX_IDLE_CONNS MEMCACHE_TLS
    MEMCACHE_TLS_CLIENT_CERT MEMCACHE_TLS_CLIENT_KEY MEMCACHE_TLS_CACERT MEMCACHE_TLS_SKIP_HOSTNAME_VERIFICATION

    DISABLE_STATS USE_STATSD STATSD_HOST STATSD_PORT STATSD_PROTOCOL STATS_FLUSH_INTERVAL EXTRA_TAGS USE_DOG_STATSD
    USE_DOG_STATSD_MOGRIFIERS USE_PROMETHEUS PROMETHEUS_ADDR PROMETHEUS_PATH PROMETHEUS_MAPPER_YAML
    PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS TRACING_ENABLED TRACING_SERVICE_NAME TRACING_SERVICE_NAMESPACE
    TRACING_SERVICE_INSTANCE_ID TRACING_EXPORTER_PROTOCOL TRACING_SAMPLING_RATE";

pub(super) struct Variables {
    values: BTreeMap<String, String>,
    read: RefCell<BTreeSet<String>>,
    remarks: RefCell<Vec<String>>,
}

impl Variables {
    pub(super) fn new(values: impl IntoIterator<Item = (String, String)>) -> Self {
        let values = values
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .collect();
        Self {
            values,
            read: RefCell::default(),
            remarks: RefCell::default(),
        }
    }

    /// Whether the `WEIR_*` variable of a flag is set.
    pub(super) fn has_flag(&self, flag: &str) -> bool {
        self.values
            .contains_key(&format!("WEIR_{}", flag.replace('-', "_").to_uppercase()))
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.read.borrow_mut().insert(name.into());
        self.values.get(name).map(String::as_str)
    }

    /// Not for secrets: the error quotes the value.
    pub(super) fn parse<T: FromStr>(
        &self,
        name: &str,
        expected: &str,
    ) -> Result<Option<T>, String> {
        let parse = |text: &str| {
            text.trim()
                .parse()
                .map_err(|_| format!("{name} is {text:?}; expected {expected}"))
        };
        self.text(name).map(parse).transpose()
    }

    /// One of `choices`, in any case. The first is the default.
    pub(super) fn choice(
        &self,
        name: &str,
        choices: &[&'static str],
    ) -> Result<&'static str, String> {
        let text = self.text(name).unwrap_or(choices[0]);
        let found = choices
            .iter()
            .copied()
            .find(|choice| choice.eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("{name} is {text:?}; expected one of {}", choices.join(", ")))
    }

    pub(super) fn is_on(&self, name: &str, default: bool) -> Result<bool, String> {
        let Some(text) = self.text(name) else {
            return Ok(default);
        };
        match text.trim().to_ascii_lowercase().as_str() {
            "true" | "t" | "1" => Ok(true),
            "false" | "f" | "0" => Ok(false),
            _ => Err(format!("{name} is {text:?}; expected true or false")),
        }
    }

    pub(super) fn duration(&self, name: &str) -> Result<Option<Duration>, String> {
        Ok(self
            .parse::<humantime::Duration>(name, "a duration, such as 10s")?
            .map(Into::into))
    }

    pub(super) fn list(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.text(name)
            .unwrap_or_default()
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
    }

    /// `key:value,key:value`. The values may be secrets.
    pub(super) fn pairs(&self, name: &str) -> Result<Vec<(&str, &str)>, String> {
        let pairs = self
            .list(name)
            .map(|pair| pair.split_once(':').filter(|(key, _)| !key.is_empty()));
        pairs
            .collect::<Option<_>>()
            .ok_or_else(|| format!("{name} must have the form key:value,key:value"))
    }

    /// A certificate and its key, which are of use only together.
    pub(super) fn identity(&self, cert: &str, key: &str) -> Result<Option<(&str, &str)>, String> {
        match (self.text(cert), self.text(key)) {
            (Some(_), None) | (None, Some(_)) => {
                Err(format!("set both {cert} and {key}, or neither"))
            }
            (cert, key) => Ok(cert.zip(key)),
        }
    }

    /// Keeps a warning until logging has started.
    pub(super) fn remark(&self, text: impl Into<String>) {
        self.remarks.borrow_mut().push(text.into());
    }

    pub(super) fn remarks(&self) -> Vec<String> {
        let read = self.read.borrow();
        let idle = KNOWN
            .split_whitespace()
            .filter(|&name| self.values.contains_key(name) && !read.contains(name));
        self.remarks
            .borrow()
            .iter()
            .cloned()
            .chain(idle.map(|name| format!("{name} has no effect here")))
            .collect()
    }
}
