//! The variables of Redis and Memcached. Any of their values may hold a password, so no error quotes an address.

use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{Variables, srv};
use crate::config::Settings;
use crate::store::url::{HostPort, RedisServers, RedisUrl, Secret};
use crate::store::{StoreSettings, StoreUrl};

/// What a store URL would misread in a path.
const IN_URL: &AsciiSet = &CONTROLS.add(b'%').add(b'@').add(b'?');
const REDIS_TIMEOUT: Duration = Duration::from_secs(10);
/// That of the Go service's client library.
const MEMCACHED_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) fn apply(variables: &Variables, settings: &mut Settings) -> Result<(), String> {
    if variables.has_flag("store") {
        return Ok(());
    }
    let base = settings.stores.main();
    if variables.choice("BACKEND_TYPE", &["redis", "memcache"])? == "memcache" {
        settings.stores.main = Some(memcached(variables, base)?);
        return Ok(());
    }
    settings.stores.main = Some(redis(
        variables,
        "REDIS",
        "/var/run/nutcracker/ratelimit.sock",
        base.clone(),
    )?);
    if !variables.has_flag("per-second-store") && variables.is_on("REDIS_PERSECOND", false)? {
        let socket = "/var/run/nutcracker/ratelimitpersecond.sock";
        settings.stores.per_second = Some(redis(variables, "REDIS_PERSECOND", socket, base)?);
    }
    Ok(())
}

fn redis(
    variables: &Variables,
    prefix: &str,
    socket: &str,
    mut store: StoreSettings,
) -> Result<StoreSettings, String> {
    let name = |suffix: &str| format!("{prefix}_{suffix}");
    let mut url = redis_url(
        variables,
        prefix,
        variables.text(&name("URL")).unwrap_or(socket).trim(),
    )?;
    // In the Go service, the login in a Sentinel's URL is for that Sentinel.
    let has_sentinels = matches!(url.servers, RedisServers::Sentinel { .. });
    let sentinel_login = has_sentinels
        .then(|| variables.text(&name("SENTINEL_AUTH")).map(login))
        .flatten();
    if has_sentinels && (url.password.is_some() || sentinel_login.is_some()) {
        let (user, password) = sentinel_login.unzip();
        store.store_sentinel_user = user.flatten().or(url.user.take().map(|user| user.0));
        store.store_sentinel_password = password.or(url.password.take());
    }
    if let Some((user, password)) = variables.text(&name("AUTH")).map(login) {
        (url.user, url.password) = (
            user.map(Secret).or(url.user.filter(|_| !has_sentinels)),
            Some(password),
        );
    }
    url.tls |= variables.is_on(&name("TLS"), false)?;
    if url.tls && matches!(url.servers, RedisServers::Unix(_)) {
        return Err(format!(
            "{prefix}_TLS needs {prefix}_SOCKET_TYPE=tcp: weir has no TLS on a unix socket"
        ));
    } else if url.tls {
        // Both Redis servers use the same files.
        add_tls_files(variables, "REDIS", &mut store)?;
    }
    if !variables.has_flag("store-timeout") {
        store.timeout = match variables
            .duration(&name("TIMEOUT"))?
            .unwrap_or(REDIS_TIMEOUT)
        {
            Duration::ZERO => REDIS_TIMEOUT,
            timeout => timeout.clamp(
                *StoreSettings::TIMEOUTS.start(),
                *StoreSettings::TIMEOUTS.end(),
            ),
        };
    }
    Ok(StoreSettings {
        url: StoreUrl::Redis(url),
        ..store
    })
}

fn redis_url(variables: &Variables, prefix: &str, text: &str) -> Result<RedisUrl, String> {
    let kind = variables.choice(
        &format!("{prefix}_TYPE"),
        &["single", "cluster", "sentinel"],
    )?;
    let socket_type = variables.choice(
        &format!("{prefix}_SOCKET_TYPE"),
        &["unix", "tcp", "tcp4", "tcp6"],
    )?;
    let url = match kind {
        "single" if socket_type != "unix" => server(text).map(|(url, _)| url),
        "single" if text.contains(':') && !text.starts_with(['/', '.']) => Err(format!(
            "it is not a socket's path; for a host, set {prefix}_SOCKET_TYPE=tcp"
        )),
        "single" => {
            let servers = RedisServers::Unix(text.into());
            Ok(RedisUrl {
                servers,
                tls: false,
                user: None,
                password: None,
                database: 0,
                scripts: true,
            })
        }
        "cluster" => several(text, RedisServers::Cluster),
        _ => match text.split_once(',') {
            Some((master, list)) => several(list, |sentinels| RedisServers::Sentinel {
                sentinels,
                master: master.trim().into(),
            }),
            None => Err(
                "expected the master's name and the Sentinels, as in mymaster,host:26379".into(),
            ),
        },
    };
    url.map_err(|cause| format!("{prefix}_URL: {cause}"))
}

/// `host:port`, or a `redis://` URL.
fn server(text: &str) -> Result<(RedisUrl, HostPort), String> {
    let text = match text.trim() {
        text if text.contains("://") => text.into(),
        text if text.starts_with(':') && !text.contains('@') => format!("redis://localhost{text}"),
        text => format!("redis://{text}"),
    };
    if let StoreUrl::Redis(url) = text
        .parse::<StoreUrl>()
        .map_err(|error| error.to_string())?
        && let RedisServers::Single(host) = url.servers.clone()
    {
        return Ok((url, host));
    }
    Err("expected HOST:PORT or a redis:// URL".into())
}

/// The login is that of the first server.
fn several(
    list: &str,
    servers: impl FnOnce(Vec<HostPort>) -> RedisServers,
) -> Result<RedisUrl, String> {
    let each = list
        .split(',')
        .filter(|text| !text.trim().is_empty())
        .map(server);
    let (urls, hosts): (Vec<_>, Vec<_>) = each.collect::<Result<_, _>>()?;
    Ok(RedisUrl {
        servers: servers(hosts),
        ..urls.into_iter().next().ok_or("it names no server")?
    })
}

/// `password`, or `user:password`.
fn login(auth: &str) -> (Option<String>, Secret) {
    let (user, password) = auth.split_once(':').unwrap_or(("", auth));
    (
        Some(user.to_owned()).filter(|user| !user.is_empty()),
        Secret(password.into()),
    )
}

fn memcached(variables: &Variables, mut store: StoreSettings) -> Result<StoreSettings, String> {
    // To the Go service, whatever has a slash is a socket's path.
    let server = |text: &str| match text.contains('/') && !text.contains("://") {
        true => {
            format!(
                "{}{}",
                if text.starts_with(['/', '.']) {
                    ""
                } else {
                    "./"
                },
                utf8_percent_encode(text, IN_URL)
            )
        }
        false => text.to_owned(),
    };
    let listed: Vec<_> = variables.list("MEMCACHE_HOST_PORT").map(server).collect();
    let hosts = match (variables.text("MEMCACHE_SRV"), listed.is_empty()) {
        (None, false) => listed.join(","),
        (Some(name), true) => srv::servers(name.trim())
            .map_err(|error| format!("MEMCACHE_SRV: {error}"))?
            .join(","),
        _ => return Err("set either MEMCACHE_HOST_PORT or MEMCACHE_SRV".into()),
    };
    let mut scheme = "memcached";
    if variables.is_on("MEMCACHE_TLS", false)? {
        scheme = "memcached+tls";
        add_tls_files(variables, "MEMCACHE", &mut store)?;
    }
    store.url = format!("{scheme}://{hosts}")
        .parse()
        .map_err(|error| format!("MEMCACHE_HOST_PORT: {error}"))?;
    if !variables.has_flag("store-timeout") {
        store.timeout = MEMCACHED_TIMEOUT;
    }
    Ok(store)
}

fn add_tls_files(
    variables: &Variables,
    prefix: &str,
    store: &mut StoreSettings,
) -> Result<(), String> {
    let name = |suffix: &str| format!("{prefix}_TLS_{suffix}");
    if store.store_tls_ca.is_none() {
        store.store_tls_ca = variables.text(&name("CACERT")).map(Into::into);
    }
    if store.store_tls_cert.is_none() {
        let identity = variables.identity(&name("CLIENT_CERT"), &name("CLIENT_KEY"))?;
        (store.store_tls_cert, store.store_tls_key) = identity
            .map(|(cert, key)| (cert.into(), key.into()))
            .unzip();
    }
    store.store_tls_skip_hostname |= variables.is_on(&name("SKIP_HOSTNAME_VERIFICATION"), false)?;
    Ok(())
}
