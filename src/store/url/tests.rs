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
