//! Parses the URL that names a store, such as `redis+cluster://a:6379,b:6379`.
//!
//! It is parsed by hand, because it may list several hosts and a password may be pasted without
//! escapes. A mistyped URL can have its password anywhere, so an error quotes no part of it, and a
//! parsed URL is displayed without its user and password.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::net::Address;
pub(crate) use crate::net::HostPort;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum StoreUrl {
    #[default]
    Memory,
    Redis(RedisUrl),
    Memcached(MemcachedUrl),
    /// The whole URL, for MongoDB's driver to read.
    Mongodb(Secret),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RedisUrl {
    pub servers: RedisServers,
    pub tls: bool,
    /// Secret too, because some clients read `redis://word@host` as a password.
    pub user: Option<Secret>,
    pub password: Option<Secret>,
    pub database: u32,
    /// False where Lua is forbidden.
    pub scripts: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RedisServers {
    /// One server or proxy. It may turn out to be a node of a cluster.
    Single(HostPort),
    Unix(PathBuf),
    Cluster(Vec<HostPort>),
    Sentinel {
        sentinels: Vec<HostPort>,
        master: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MemcachedUrl {
    pub servers: Vec<Address>,
    pub tls: bool,
}

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum UrlError {
    #[error(
        "a store URL starts with memory://, redis://, rediss://, redis+unix://, redis+cluster://, \
         rediss+cluster://, \
         redis+sentinel://, rediss+sentinel://, memcached://, memcached+tls://, mongodb:// or \
         mongodb+srv://"
    )]
    Scheme,
    #[error(
        "a host is missing or is not a name or address; write IPv6 in brackets, as in [::1]:6379"
    )]
    Host,
    #[error("a port is not a number from 1 to 65535")]
    Port,
    #[error("redis:// takes one host; for several, use redis+cluster:// or redis+sentinel://")]
    SeveralHosts,
    #[error("the database is not a number")]
    Database,
    #[error("a Redis Cluster has database 0 only")]
    ClusterDatabase,
    #[error("the master's name is missing, as in redis+sentinel://host:26379/mymaster")]
    MasterName,
    #[error("the socket's path must be absolute, as in redis+unix:///run/redis.sock")]
    SocketPath,
    #[error(
        "the options of a Redis URL are scripts=on, scripts=off, db=NUMBER, username=NAME and \
         password=PASSWORD"
    )]
    Option,
    #[error("percent-encoded text is not UTF-8; write a percent sign as %25")]
    Encoding,
    #[error("nothing may follow memory://")]
    AfterMemory,
    #[error(
        "a Memcached URL has hosts, ports and socket paths only, and no login or options; for \
         TLS, use memcached+tls://"
    )]
    MemcachedExtras,
    #[error("weir has no TLS on a unix socket")]
    TlsOnSocket,
}

impl FromStr for StoreUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        // A value taken from a Kubernetes Secret often ends in a newline.
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").ok_or(UrlError::Scheme)?;
        match scheme.to_ascii_lowercase().as_str() {
            "memory" if rest.is_empty() => Ok(Self::Memory),
            "memory" => Err(UrlError::AfterMemory),
            "memcached" => memcached(rest, false),
            "memcached+tls" => memcached(rest, true),
            "mongodb" | "mongodb+srv" => Ok(Self::Mongodb(Secret(text.to_owned()))),
            scheme => redis(scheme, rest).map(Self::Redis),
        }
    }
}

fn memcached(rest: &str, tls: bool) -> Result<StoreUrl, UrlError> {
    if rest.contains(['@', '?']) {
        return Err(UrlError::MemcachedExtras);
    }
    let server = |text: &str| match text.trim() {
        path if path.starts_with(['/', '.']) && tls => Err(UrlError::TlsOnSocket),
        path if path.starts_with(['/', '.']) => Ok(Address::Unix(decode(path)?.into())),
        host => host_port(host, 11211).map(Address::Tcp),
    };
    let servers = rest
        .trim_end_matches('/')
        .split(',')
        .map(server)
        .collect::<Result<_, _>>()?;
    Ok(StoreUrl::Memcached(MemcachedUrl { servers, tls }))
}

fn redis(scheme: &str, rest: &str) -> Result<RedisUrl, UrlError> {
    let (tls, kind) = match scheme.strip_prefix("rediss") {
        Some(kind) => (true, kind),
        None => (false, scheme.strip_prefix("redis").ok_or(UrlError::Scheme)?),
    };
    // The last `@` ends the password, which therefore needs no escapes but for `%`. A login option
    // may hold one too.
    let login_option = ["?password=", "&password=", "?username=", "&username="]
        .iter()
        .filter_map(|name| rest.find(name));
    let at = rest[..login_option.min().unwrap_or(rest.len())]
        .rfind('@')
        .filter(|_| !rest.starts_with('/'));
    let (login, rest) = at.map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
    let (user, password) = login
        .split_once(':')
        .map_or((login, None), |(user, password)| (user, Some(password)));
    let (place, options) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, path) = place.split_once('/').unwrap_or((place, ""));
    let (servers, mut database) = match kind {
        "" if authority.contains(',') => return Err(UrlError::SeveralHosts),
        "" => (RedisServers::Single(host_port(authority, 6379)?), path),
        "+cluster" => (RedisServers::Cluster(hosts(authority, 6379)?), path),
        "+sentinel" => match path.split_once('/').unwrap_or((path, "")) {
            ("", _) => return Err(UrlError::MasterName),
            (master, database) => (
                RedisServers::Sentinel {
                    sentinels: hosts(authority, 26379)?,
                    master: decode(master)?,
                },
                database,
            ),
        },
        "+unix" if tls => return Err(UrlError::Scheme),
        "+unix" if !authority.is_empty() || path.is_empty() => return Err(UrlError::SocketPath),
        "+unix" => (RedisServers::Unix(decode(place)?.into()), ""),
        _ => return Err(UrlError::Scheme),
    };
    let mut scripts = true;
    let mut option_user = None;
    let mut option_password = None;
    // As in any URL's query, `+` stands for a space.
    let option_secret = |text: &str| {
        decode(&text.replace('+', " "))
            .map(|text| Some(Secret(text)).filter(|text| !text.0.is_empty()))
    };
    for option in options.split('&').filter(|option| !option.is_empty()) {
        match option.split_once('=') {
            Some(("scripts", "on")) => scripts = true,
            Some(("scripts", "off")) => scripts = false,
            Some(("db", number)) => database = number,
            Some(("username", text)) => option_user = option_secret(text)?,
            Some(("password", text)) => option_password = option_secret(text)?,
            _ => return Err(UrlError::Option),
        }
    }
    let database = if database.is_empty() {
        0
    } else {
        database.parse().map_err(|_| UrlError::Database)?
    };
    if database != 0 && matches!(servers, RedisServers::Cluster(_)) {
        return Err(UrlError::ClusterDatabase);
    }
    // `:@` is what a template leaves of an unset password, while `user:@` is a user who needs none.
    let password = password.filter(|_| login != ":");
    let user = Some(user).filter(|user| !user.is_empty());
    let secret = |text: Option<&str>| text.map(|text| decode(text).map(Secret)).transpose();
    let user = secret(user)?.or(option_user);
    let password = secret(password)?.or(option_password);
    Ok(RedisUrl {
        servers,
        tls,
        user,
        password,
        database,
        scripts,
    })
}

fn decode(text: &str) -> Result<String, UrlError> {
    percent_decode_str(text)
        .decode_utf8()
        .map(Into::into)
        .map_err(|_| UrlError::Encoding)
}

fn hosts(list: &str, default_port: u16) -> Result<Vec<HostPort>, UrlError> {
    list.split(',')
        .map(|text| host_port(text.trim(), default_port))
        .collect()
}

fn host_port(text: &str, default_port: u16) -> Result<HostPort, UrlError> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|&port| port != 0)),
        None => (text, Some(default_port)),
    };
    let is_name = !host.is_empty()
        && host
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let host = match host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
    {
        Some(address) if address.parse::<Ipv6Addr>().is_ok() => address,
        None if is_name => host,
        _ => return Err(UrlError::Host),
    };
    Ok(HostPort {
        host: host.to_owned(),
        port: port.ok_or(UrlError::Port)?,
    })
}

fn list(hosts: &[HostPort]) -> String {
    hosts
        .iter()
        .map(HostPort::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Memory => f.write_str("memory://"),
            Self::Redis(url) => url.fmt(f),
            Self::Memcached(MemcachedUrl { servers, tls }) => {
                let servers: Vec<_> = servers.iter().map(Address::label).collect();
                write!(
                    f,
                    "memcached{}://{}",
                    if *tls { "+tls" } else { "" },
                    servers.join(",")
                )
            }
            // Its options can hold secrets too.
            Self::Mongodb(_) => f.write_str("mongodb://..."),
        }
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.tls { "rediss" } else { "redis" })?;
        match &self.servers {
            RedisServers::Single(host) => write!(f, "://{host}"),
            RedisServers::Unix(path) => write!(f, "+unix://{}", path.display()),
            RedisServers::Cluster(hosts) => write!(f, "+cluster://{}", list(hosts)),
            RedisServers::Sentinel { sentinels, master } => {
                write!(f, "+sentinel://{}/{master}", list(sentinels))
            }
        }?;
        match (self.database, self.scripts) {
            (0, true) => Ok(()),
            (0, false) => f.write_str("?scripts=off"),
            (database, true) => write!(f, "?db={database}"),
            (database, false) => write!(f, "?db={database}&scripts=off"),
        }
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<secret>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redis(text: &str) -> RedisUrl {
        match text.parse() {
            Ok(StoreUrl::Redis(url)) => url,
            other => panic!("{text} gave {other:?}"),
        }
    }

    #[test]
    fn urls_are_shown_in_full_but_for_the_login() {
        for (typed, shown) in [
            ("memory://", "memory://"),
            ("redis://cache", "redis://cache:6379"),
            (" REDIS://cache:1/\n", "redis://cache:1"),
            ("rediss://me:hunter2@[::1]/3", "rediss://[::1]:6379?db=3"),
            (
                "redis://hunter2@[::1]:7?scripts=off",
                "redis://[::1]:7?scripts=off",
            ),
            (
                "redis+unix:///run/redis@1.sock",
                "redis+unix:///run/redis@1.sock",
            ),
            (
                "redis+unix://:hunter2@/run/r.sock?db=2&scripts=off",
                "redis+unix:///run/r.sock?db=2&scripts=off",
            ),
            ("rediss+cluster://a:1, b/0", "rediss+cluster://a:1,b:6379"),
            (
                "redis+sentinel://:hunter2@a,b:2/main/4",
                "redis+sentinel://a:26379,b:2/main?db=4",
            ),
            ("memcached://a,b:2", "memcached://a:11211,b:2"),
            (
                "memcached:///run/M.sock,b",
                "memcached:///run/M.sock,b:11211",
            ),
            (
                "redis://cache:1?password=me@hunter2&db=2",
                "redis://cache:1?db=2",
            ),
            ("memcached+tls://a", "memcached+tls://a:11211"),
            ("mongodb://me:hunter2@a/limits", "mongodb://..."),
        ] {
            let url: StoreUrl = typed.parse().unwrap();
            assert_eq!(url.to_string(), shown);
            assert!(!format!("{url:?}").contains("hunter2"));
        }
    }

    #[test]
    fn a_password_may_be_escaped_or_pasted_as_it_is() {
        for (login, user, password) in [
            (":p%40ss%25", None, Some("p@ss%")),
            ("me:a/b?c#d@e:f,g+=", Some("me"), Some("a/b?c#d@e:f,g+=")),
            ("me:", Some("me"), Some("")),
            ("me", Some("me"), None),
            (":", None, None),
        ] {
            let url = redis(&format!("redis://{login}@cache/1"));
            let secret = |text: Option<&str>| text.map(|text| Secret(text.into()));
            assert_eq!(
                (url.user, url.password, url.database),
                (secret(user), secret(password), 1),
                "{login}"
            );
        }
    }

    #[test]
    fn a_login_may_be_given_as_options_and_one_before_the_host_wins() {
        for (typed, user, password) in [
            ("cache:1?password=p@ss+%2B", None, Some("p@ss +")),
            ("cache?username=me&password=word", Some("me"), Some("word")),
            (
                "you@cache?username=me&password=word",
                Some("you"),
                Some("word"),
            ),
            (":first@cache?password=second", None, Some("first")),
            ("cache?username=&password=", None, None),
        ] {
            let url = redis(&format!("redis://{typed}"));
            let secret = |text: Option<&str>| text.map(|text| Secret(text.into()));
            assert_eq!(
                (url.user, url.password),
                (secret(user), secret(password)),
                "{typed}"
            );
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (typed, error) in [
            ("cache:6379", UrlError::Scheme),
            ("http://cache", UrlError::Scheme),
            ("rediss+unix:///r.sock", UrlError::Scheme),
            ("memory://big", UrlError::AfterMemory),
            ("redis://", UrlError::Host),
            ("redis://::1", UrlError::Host),
            ("redis://:hunter2", UrlError::Host),
            ("redis+cluster://a,,b", UrlError::Host),
            ("redis://me:hunter2", UrlError::Port),
            ("redis://cache:0", UrlError::Port),
            ("redis://cache:65536", UrlError::Port),
            ("redis://a,b", UrlError::SeveralHosts),
            ("redis://cache/one", UrlError::Database),
            ("redis+cluster://a/1", UrlError::ClusterDatabase),
            ("redis+sentinel://a", UrlError::MasterName),
            ("redis+unix://run/r.sock", UrlError::SocketPath),
            ("redis://cache?secret=hunter2", UrlError::Option),
            ("memcached+tls:///run/m.sock", UrlError::TlsOnSocket),
            ("redis://:%ff@cache", UrlError::Encoding),
        ] {
            assert_eq!(typed.parse::<StoreUrl>(), Err(error), "{typed}");
        }
    }
}
