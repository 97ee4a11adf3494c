//! The variables that name a store.

use super::{GoLaunch, RULES, shop, shop_on};
use crate::servers::{Cluster, Memcached, Process, Redis, Sentinels, free_port, program};
use crate::support::certificates::Authority;
use crate::support::wait::eventually;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::*;

#[track_caller]
fn counts(launch: Launch) -> Weir {
    let weir = launch.start();
    eventually("the store is up", || {
        weir.get("/health").json()["status"] == "ok"
    });
    let client = weir.client();
    assert_eq!(
        [(); 3].map(|()| client.hit("shop", descriptor("user", "ann")).allowed()),
        [true, true, false]
    );
    weir
}

#[test]
fn a_unix_socket_is_the_default_kind_and_keys_get_the_prefix() {
    let redis = Redis::start();
    counts(
        shop()
            .variables("REDIS_SOCKET_TYPE= CACHE_KEY_PREFIX=team:a_")
            .env("REDIS_URL", redis.socket()),
    );
    assert!(redis.keys()[0].starts_with("team:a_"), "{:?}", redis.keys());
}

#[test]
fn a_cluster() {
    let cluster = Cluster::start(3, 0);
    let seeds = format!(
        "{},{}",
        cluster.nodes[0].address(),
        cluster.nodes[1].address()
    );
    counts(shop().env("REDIS_TYPE", "cluster").env("REDIS_URL", seeds));
    assert_eq!(cluster.nodes.iter().flat_map(Redis::keys).count(), 1);
}

#[test]
fn sentinels() {
    let group = Sentinels::start();
    let url = group.url();
    let addresses = group.sentinels.each_ref().map(Redis::address).join(",");
    let master = url.rsplit('/').next().unwrap();
    counts(
        shop()
            .env("REDIS_TYPE", "SENTINEL")
            .env("REDIS_URL", format!("{master},{addresses}")),
    );
    assert_eq!(group.servers[0].keys().len(), 1);
}

#[test]
fn memcached_servers_are_shared_by_replicas() {
    let servers = [Memcached::start(), Memcached::start()];
    let hosts = servers.each_ref().map(Memcached::address).join(",");
    let launch = || {
        shop()
            .variables("BACKEND_TYPE=memcache WEIR_STORE_TIMEOUT=30s")
            .env("MEMCACHE_HOST_PORT", &hosts)
    };
    counts(launch());
    assert!(
        !launch()
            .start()
            .client()
            .hit("shop", descriptor("user", "ann"))
            .allowed()
    );
}

/// Where a server finds `ca`, `cert` and `key`. The certificate is not for the address that weir
/// dials.
fn tls_files() -> tempfile::TempDir {
    let authority = Authority::new("stores");
    let folder = tempfile::tempdir().unwrap();
    let identity = authority.issue(&["store.example"]);
    for (name, pem) in [
        ("ca", authority.pem()),
        ("cert", identity.certificate),
        ("key", identity.key),
    ] {
        std::fs::write(folder.path().join(name), pem).unwrap();
    }
    folder
}

fn tls_variables(prefix: &str, folder: &std::path::Path) -> String {
    let folder = folder.display();
    format!(
        "{prefix}_TLS=true {prefix}_TLS_CACERT={folder}/ca
         {prefix}_TLS_SKIP_HOSTNAME_VERIFICATION=true
         {prefix}_TLS_CLIENT_CERT={folder}/cert {prefix}_TLS_CLIENT_KEY={folder}/key"
    )
}

#[test]
fn mutual_tls_and_a_login() {
    let files = tls_files();
    let port = free_port();
    let folder = files.path().display();
    let config = format!(
        "port 0\ntls-port {port}\ntls-ca-cert-file {folder}/ca\ntls-cert-file {folder}/cert\n\
         tls-key-file {folder}/key\n\
         user limiter on >p@ss:%41 ~* +@all\n"
    );
    let redis = Redis::start_on(port, "redis-server", &config, &[]);
    let launch = shop_on(&redis).variables(&tls_variables("REDIS", files.path()));
    let weir = counts(
        launch
            .env("REDIS_AUTH", "limiter:p@ss:%41")
            .env("LOG_LEVEL", "trace"),
    );
    assert!(
        redis
            .query::<String>(&["CLIENT", "LIST"])
            .contains("user=limiter")
    );
    assert!(!weir.logs().contains("p@ss"));
}

#[test]
fn one_second_windows_may_have_their_own_redis() {
    let compat = |main: &Redis, fast: &Redis| {
        let variables = "REDIS_PERSECOND=true REDIS_PERSECOND_SOCKET_TYPE=tcp";
        shop_on(main)
            .variables(variables)
            .env("REDIS_PERSECOND_URL", fast.address())
    };
    let serve = |main: &Redis, fast: &Redis| {
        Weir::serve(RULES)
            .store(&main.url())
            .flag("--per-second-store", fast.url())
    };
    for launch in [compat, serve] {
        let main = Redis::start();
        let fast = Redis::start();
        let weir = counts(launch(&main, &fast));
        assert!(fast.keys().is_empty());
        eventually("the other Redis holds the one-second counter", || {
            weir.client()
                .hit("shop", descriptor("burst", "ann"))
                .allowed()
                && fast.keys().len() == 1
        });
        assert!(
            main.keys().iter().all(|key| key.contains("user")),
            "{:?}",
            main.keys()
        );
    }
}

#[test]
fn the_user_may_be_in_the_url_and_the_password_beside_it_or_in_an_option() {
    for (url, auth) in [
        ("redis://limiter@HOST", "p@ss"),
        ("redis://HOST?username=limiter&password=p@ss", ""),
    ] {
        let redis = Redis::start();
        redis.run(&["ACL", "SETUSER", "limiter", "on", ">p@ss", "~*", "+@all"]);
        let _weir = counts(
            shop_on(&redis)
                .env("REDIS_URL", url.replace("HOST", &redis.address()))
                .env("REDIS_AUTH", auth),
        );
        assert!(
            redis
                .query::<String>(&["CLIENT", "LIST"])
                .contains("user=limiter"),
            "{url}"
        );
    }
}

#[test]
fn memcached_may_be_on_a_unix_socket() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("cache@1.sock");
    let mut command = std::process::Command::new(program("memcached"));
    let _memcached = Process::spawn(command.args(["--user=root", "--unix-socket"]).arg(&socket));
    counts(
        shop()
            .env("BACKEND_TYPE", "memcache")
            .env("MEMCACHE_HOST_PORT", socket),
    );
}

#[test]
fn a_login_file_is_followed_as_its_user_and_password_change() {
    let redis = Redis::start();
    for (user, password) in [("old", ">p:1"), ("new", ">p:2")] {
        redis.run(&["ACL", "SETUSER", user, "on", password, "~*", "+@all"]);
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("login");
    let launch = || shop_on(&redis).env("REDIS_AUTH_FILE", &file);
    assert!(launch().refused().contains("login: cannot be read"));
    std::fs::write(&file, " \n").unwrap();
    assert!(launch().refused().contains("login: holds no password"));

    std::fs::write(&file, " old:p:1\r\n").unwrap();
    let weir = counts(launch());
    let clients = || redis.query::<String>(&["CLIENT", "LIST"]);
    assert!(clients().contains("user=old"));
    std::fs::write(&file, "new:p:2").unwrap();
    eventually("every connection has logged in again", || {
        let clients = clients();
        clients.contains("user=new") && !clients.contains("user=old")
    });
    assert!(
        !weir
            .client()
            .hit("shop", descriptor("user", "ann"))
            .allowed()
    );
    assert!(!weir.logs().contains("p:1"));
}

#[test]
fn a_login_file_may_hold_a_password_alone() {
    let redis = Redis::start_on(free_port(), "redis-server", "requirepass hunter2\n", &[]);
    counts(
        shop_on(&redis)
            .file("login", "hunter2\n")
            .env("REDIS_AUTH_FILE", "login"),
    );
}
