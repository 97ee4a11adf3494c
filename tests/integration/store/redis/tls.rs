//! TLS to Redis, with client certificates and their rotation.

use std::fs;

use tempfile::TempDir;

use super::traffic::*;
use crate::servers::{Cluster, Redis, free_port};
use crate::support::certificates::{Authority, Identity, self_signed};
use crate::support::weir::Launch;

/// Writes the files of a server that demands client certificates, and gives its settings.
fn tls_settings(
    authority: &Authority,
    identity: Identity,
) -> (TempDir, [(&'static str, String); 3]) {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("tls-cert-file", identity.certificate),
        ("tls-key-file", identity.key),
        ("tls-ca-cert-file", authority.pem()),
    ];
    let settings = files.map(|(setting, text)| {
        let path = folder.path().join(setting);
        fs::write(&path, text).unwrap();
        (setting, path.display().to_string())
    });
    (folder, settings)
}

/// Turns the server's port into a TLS port, or changes its certificates. The folder must be kept.
fn serve_tls(redis: &Redis, authority: &Authority, name: &str) -> TempDir {
    serve_tls_as(redis, authority, authority.issue(&[name]))
}

fn serve_tls_as(redis: &Redis, authority: &Authority, identity: Identity) -> TempDir {
    let (folder, settings) = tls_settings(authority, identity);
    let pairs = settings.iter().flat_map(|(setting, path)| [*setting, path]);
    redis.run(
        &["CONFIG", "SET"]
            .into_iter()
            .chain(pairs)
            .collect::<Vec<_>>(),
    );
    redis.run(&["CONFIG", "SET", "port", "0"]);
    redis.run(&["CONFIG", "SET", "tls-port", &redis.port.to_string()]);
    folder
}

fn trusting(url: &str, authority: &Authority) -> Launch {
    weir_on(url)
        .file("ca.pem", authority.pem())
        .flag("--store-tls-ca", "ca.pem")
}

fn certified(launch: Launch, authority: &Authority) -> Launch {
    let identity = authority.issue(&["weir"]);
    let launch = launch
        .file("cert.pem", identity.certificate)
        .file("key.pem", identity.key);
    launch
        .flag("--store-tls-cert", "cert.pem")
        .flag("--store-tls-key", "key.pem")
}

fn mutual(url: &str, authority: &Authority) -> Launch {
    certified(trusting(url, authority), authority)
}

#[test]
fn replaced_certificates_are_used_for_new_connections() {
    let redis = Redis::start();
    let first = Authority::new("first");
    let second = Authority::new("second");
    let _files = serve_tls(&redis, &first, "localhost");
    let weir = mutual(&format!("rediss://localhost:{}", redis.port), &first).start();
    let traffic = Traffic::of_new_users(&weir);
    traffic.until_served();

    // Halfway through the swap, the old pair stays in use.
    let identity = second.issue(&["weir"]);
    weir.write("cert.pem", identity.certificate);
    cut_connections(&redis);
    weir.wait_for_log("key.pem does not go with cert.pem");
    traffic.until_served();

    let _files = serve_tls(&redis, &second, "localhost");
    cut_connections(&redis);
    traffic.until_failing();
    weir.write("key.pem", identity.key);
    weir.write(
        "ca.pem",
        format!("\u{feff}{}", second.pem().replace('\n', "\r\n")),
    );
    traffic.until_served();
    traffic.stop().assert_counted_once([&redis]);
}

#[test]
fn the_servers_chain_is_always_checked_and_its_name_unless_told_not_to() {
    let redis = Redis::start();
    let authority = Authority::new("ours");
    let _files = serve_tls(&redis, &authority, "elsewhere.test");
    let url = format!("rediss://{}", redis.address());
    wait_for_outage(&mutual(&url, &authority).start(), "not valid for name");
    let stranger = certified(trusting(&url, &Authority::new("theirs")), &authority);
    wait_for_outage(
        &stranger.arg("--store-tls-skip-hostname").start(),
        "UnknownIssuer",
    );
    assert_every_algorithm_counts(
        &mutual(&url, &authority)
            .arg("--store-tls-skip-hostname")
            .start(),
    );
}

#[test]
fn a_self_signed_certificate_may_be_its_own_ca_file_for_its_name_and_until_it_expires() {
    let redis = Redis::start();
    let clients = Authority::new("clients");
    let start = |ca: &str| {
        mutual(&format!("rediss://{}", redis.address()), &clients)
            .file("ca.pem", ca)
            .start()
    };
    let serve = |host, until_year| {
        let identity = self_signed(host, until_year);
        (
            identity.certificate.clone(),
            serve_tls_as(&redis, &clients, identity),
        )
    };
    let (own, _files) = serve("127.0.0.1", 2999);
    assert_every_algorithm_counts(&start(&own));
    wait_for_outage(
        &start(&self_signed("127.0.0.1", 2999).certificate),
        "invalid peer certificate",
    );
    let (own, _files) = serve("elsewhere.test", 2999);
    wait_for_outage(&start(&own), "not valid for name");
    let (own, _files) = serve("127.0.0.1", 2001);
    wait_for_outage(&start(&own), "expired");
}

#[test]
fn without_a_ca_file_the_systems_roots_are_trusted() {
    let redis = Redis::start();
    let authority = Authority::new("system");
    let _files = serve_tls(&redis, &authority, "127.0.0.1");
    let launch =
        weir_on(&format!("rediss://{}", redis.address())).file("roots.pem", authority.pem());
    assert_every_algorithm_counts(
        &certified(launch.env("SSL_CERT_FILE", "roots.pem"), &authority).start(),
    );
}

#[test]
fn a_mismatch_about_tls_is_named() {
    let redis = Redis::start();
    let authority = Authority::new("ours");
    let url = format!("rediss://{}", redis.address());
    wait_for_outage(
        &mutual(&url, &authority)
            .flag("--store-timeout", "100ms")
            .start(),
        "does not speak TLS",
    );
    let _files = serve_tls(&redis, &authority, "127.0.0.1");
    wait_for_outage(&weir_on(&redis.url()).start(), "it may want TLS");
    wait_for_outage(&trusting(&url, &authority).start(), "a client certificate");
    assert!(
        trusting(&redis.url(), &authority)
            .refused()
            .contains("does not start with rediss")
    );
    assert!(
        trusting(&url, &authority)
            .file("ca.pem", "text")
            .refused()
            .contains("ca.pem: holds no PEM certificate")
    );
}

#[test]
fn a_cluster_may_announce_addresses_and_have_a_certificate_for_the_name_in_the_url() {
    let cluster = Cluster::start_with(
        "redis-server",
        &["--cluster-announce-ip", "127.0.0.1"],
        1,
        0,
    );
    let node = &cluster.nodes[0];
    let authority = Authority::new("ours");
    let _files = serve_tls(node, &authority, "localhost");
    node.run(&[
        "CONFIG",
        "SET",
        "tls-cluster",
        "yes",
        "cluster-announce-tls-port",
        &node.port.to_string(),
    ]);
    let weir = mutual(
        &format!("rediss+cluster://localhost:{}", node.port),
        &authority,
    )
    .start();
    assert_every_algorithm_counts(&weir);
    wait_for_nodes(&weir, [node.address()]);
}

#[test]
fn sentinels_and_their_master_are_both_reached_by_tls() {
    let master = Redis::start();
    let authority = Authority::new("ours");
    let port = free_port();
    let _files = serve_tls(&master, &authority, "127.0.0.1");
    let (_folder, settings) = tls_settings(&authority, authority.issue(&["127.0.0.1"]));
    let files = settings
        .map(|(setting, path)| format!("{setting} {path}\n"))
        .concat();
    let _sentinel = Redis::sentinel(
        &master,
        &format!("{files}tls-port {port}\ntls-replication yes\n"),
    );
    assert_every_algorithm_counts(
        &mutual(
            &format!("rediss+sentinel://127.0.0.1:{port}/main"),
            &authority,
        )
        .start(),
    );
}
