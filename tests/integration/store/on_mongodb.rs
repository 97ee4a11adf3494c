//! MongoDB, alone and behind TLS.

use std::fs;

use super::cas::{Server, hit, serve, the_policy_answers_during_an_outage};
use crate::servers::Mongodb;
use crate::support::certificates::Authority;
use crate::support::contention::two_instances_admit_exactly_the_limit;

#[test]
fn two_instances_are_exact() {
    two_instances_admit_exactly_the_limit(&Mongodb::start().url());
}

#[test]
fn it_is_killed_and_restarted_under_load() {
    let mut mongodb = Mongodb::start();
    the_policy_answers_during_an_outage(&mongodb.url(), "MongoDB", |state| match state {
        Server::Down => mongodb.process.kill(),
        Server::Up => mongodb.restart(),
    });
}

#[test]
fn it_freezes_and_thaws_under_load() {
    let mongodb = Mongodb::start();
    the_policy_answers_during_an_outage(&mongodb.url(), "MongoDB", |state| match state {
        Server::Down => mongodb.process.freeze(),
        Server::Up => mongodb.process.thaw(),
    });
}

#[test]
fn tls_comes_from_the_url() {
    let authority = Authority::new("database");
    let folder = tempfile::tempdir().unwrap();
    let identity = authority.issue(&["127.0.0.1"]);
    let [ca, both] = ["ca", "both"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&ca, authority.pem()).unwrap();
    fs::write(&both, identity.certificate + &identity.key).unwrap();
    let mongodb = Mongodb::start_with(&[
        "--tlsMode=requireTLS",
        "--tlsCAFile",
        &ca,
        "--tlsCertificateKeyFile",
        &both,
    ]);
    let url = format!(
        "{}?tls=true&tlsCAFile={ca}&tlsCertificateKeyFile={both}",
        mongodb.url()
    );
    assert_eq!(hit(&serve(&url, 5).start(), "a"), (true, 4));
    serve(&format!("{}?tls=true", mongodb.url()), 5)
        .start()
        .wait_for_log("UnknownIssuer");
    assert!(
        serve(&mongodb.url(), 5)
            .flag("--store-tls-ca", &ca)
            .refused()
            .contains("tlsCAFile")
    );
}

#[test]
fn a_url_that_cannot_work_is_refused_and_not_quoted() {
    for (url, cause) in [
        ("mongodb://weir:hunter2/limits", "not valid"),
        ("mongodb://a:hunter2@127.0.0.1:1/?w=0", "w=0"),
    ] {
        let log = serve(url, 5).refused();
        assert!(log.contains(cause) && !log.contains("hunter2"), "{log}");
    }
}
