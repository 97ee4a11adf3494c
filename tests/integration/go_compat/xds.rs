//! Rules from an xDS server.

use nix::sys::signal::Signal;
use prost_types::{Any, Struct};
use tonic::Code;

use super::control_plane::{ControlPlane, Policy, Rule, Stream, TYPE_URL, resource, rule};
use super::{GoLaunch, standard};
use crate::support::certificates::Authority;
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::*;

fn serve(server: &ControlPlane) -> Launch {
    Weir::command(&["serve"])
        .flag("--xds-addr", server.address())
        .flag("--xds-backoff", "20ms")
}

fn subscribed(server: &ControlPlane) -> Stream {
    let mut stream = server.accept().unwrap();
    let first = stream.request();
    assert_eq!(
        (&*first.type_url, &*first.version, &*first.nonce),
        (TYPE_URL, "", "")
    );
    stream
}

fn users(limit: u32) -> Vec<Any> {
    vec![resource("shop", vec![rule("user", limit, YEAR)])]
}

#[test]
fn good_rules_are_acknowledged_and_bad_ones_leave_the_last_in_force() {
    let server = ControlPlane::start();
    let weir = serve(&server).start();
    let client = weir.client();
    let mut stream = subscribed(&server);
    let hit = || client.call(&request("shop", [descriptor("user", "ann")]));
    assert_eq!(
        (weir.get("/healthcheck").status, hit().unwrap_err().code()),
        (503, Code::Unavailable)
    );

    let ack = stream.push("1", users(10));
    assert_eq!((&*ack.version, ack.error), ("1", None));
    assert_eq!(
        (weir.get("/healthcheck").status, hit().unwrap().verdict()),
        (200, (true, 9))
    );

    let no_unit = vec![resource("shop", vec![rule("user", 1, 0)])];
    let cases = [
        (no_unit.clone(), "shop/user: error: `unit` is missing"),
        (no_unit, "`unit` is missing"),
        (
            vec![Any {
                type_url: TYPE_URL.into(),
                value: vec![0xff],
            }],
            "resource 1: error: failed to decode",
        ),
        (
            vec![Any {
                type_url: "other".into(),
                value: Vec::new(),
            }],
            "its type is",
        ),
    ];
    for (resources, cause) in cases {
        let nack = stream.push("2", resources);
        assert!(
            nack.version == "1" && nack.error.as_ref().unwrap().message.contains(cause),
            "{nack:?}"
        );
    }
    assert_eq!(hit().unwrap().verdict(), (true, 8));
    assert_eq!(
        weir.metric("weir_rule_reloads_total", &[("result", "error")]),
        3.0,
        "a repeat is not counted"
    );

    assert_eq!(stream.push("3", users(3)).error, None);
    assert_eq!(hit().unwrap().verdict(), (true, 0));
    assert_eq!(stream.push("4", Vec::new()).version, "4");
    assert_eq!(hit().unwrap().status().limit(), None);
}

#[test]
fn the_rules_stay_while_the_server_is_away() {
    let server = ControlPlane::start();
    let weir = serve(&server).start();
    subscribed(&server).push("1", users(10));
    weir.wait_for_log("no stream from the xDS server");
    assert_eq!(
        weir.client()
            .hit("shop", descriptor("user", "ann"))
            .verdict(),
        (true, 9)
    );
    assert_eq!(weir.get("/healthcheck").status, 200);

    // A server that has restarted numbers its versions from the beginning.
    subscribed(&server).push("1", users(5));
    assert_eq!(
        weir.client()
            .hit("shop", descriptor("user", "ann"))
            .verdict(),
        (true, 3)
    );
}

#[test]
fn every_field_of_a_resource_counts() {
    let server = ControlPlane::start();
    let weir = serve(&server)
        .arg("--response-metadata")
        .arg("--all-or-nothing=false")
        .start();
    let policy = Policy {
        unit: YEAR,
        requests_per_unit: 5,
        ..Policy::default()
    };
    let tier = Struct {
        fields: [("tier".into(), "gold".into())].into(),
    };
    let mut rules = vec![
        Rule {
            policy: Some(Policy {
                name: "basic".into(),
                ..policy.clone()
            }),
            ..rule("basic", 0, 0)
        },
        Rule {
            policy: Some(Policy {
                replaces: vec!["basic".into()],
                ..policy
            }),
            ..rule("gold", 0, 0)
        },
        Rule {
            policy: Some(Policy {
                unlimited: true,
                ..Policy::default()
            }),
            ..rule("staff", 0, 0)
        },
        Rule {
            shadow_mode: true,
            ..rule("trial", 0, DAY)
        },
        Rule {
            quota_mode: true,
            ..rule("quota", 0, DAY)
        },
        Rule {
            detailed_metric: true,
            metadata: Some(tier.clone()),
            ..rule("user", 1, YEAR)
        },
    ];
    rules.extend((SECOND..=WEEK).map(|unit| Rule {
        value: unit.to_string(),
        ..rule("unit", 9, unit)
    }));
    assert_eq!(
        subscribed(&server)
            .push("1", vec![resource("shop", rules)])
            .error,
        None
    );

    let client = weir.client();
    let reply = client.ask(
        "shop",
        ["basic", "gold", "staff", "trial", "quota", "user"].map(|key| descriptor(key, "x")),
    );
    assert_eq!(
        reply.verdicts(),
        [
            (OK, 0),
            (OK, 4),
            (OK, u32::MAX),
            (OK, 0),
            (OVER_LIMIT, 0),
            (OK, 0)
        ]
    );
    assert_eq!(
        reply.dynamic_metadata.unwrap().fields["metadata"],
        tier.fields.into()
    );
    assert_eq!(
        weir.metric("weir_decisions_total", &[("rule", "user_x")]),
        1.0
    );
    for unit in SECOND..=WEEK {
        assert_eq!(
            client
                .hit("shop", descriptor("unit", unit.to_string()))
                .status()
                .limit(),
            Some((9, unit))
        );
    }
    let dump = http::get(&weir.admin_url("/rlconfig")).body;
    assert!(
        dump.contains(
            "shop.quota: unit=DAY requests_per_unit=0, shadow_mode: false, quota_mode: true"
        ),
        "{dump}"
    );
}

#[test]
fn a_server_with_another_name_is_not_trusted_unless_that_name_is_given() {
    let authority = Authority::new("mesh");
    let identity = authority.issue(&["weir"]);
    let launch = |server: &ControlPlane| {
        let files = [
            ("ca", &authority.pem()),
            ("cert", &identity.certificate),
            ("key", &identity.key),
        ];
        files.iter().fold(serve(server), |launch, (name, pem)| {
            launch
                .file(name, pem)
                .flag(&format!("--xds-tls-{name}"), name)
        })
    };
    let server = ControlPlane::start_tls(&authority, "control.example");
    let weir = launch(&server).start();
    assert!(server.accept().is_err());
    weir.wait_for_log("not valid for name");

    let server = ControlPlane::start_tls(&authority, "control.example");
    let _weir = launch(&server)
        .flag("--xds-tls-name", "control.example")
        .start();
    assert_eq!(subscribed(&server).push("1", users(1)).version, "1");
}

#[test]
fn without_a_forced_start_the_listeners_wait_for_rules() {
    let launch = |server: &ControlPlane| {
        standard()
            .env(
                "CONFIG_GRPC_XDS_SERVER_URL",
                format!("dns:///{}", server.address()),
            )
            .variables(
                "WEIR_STORE=memory:// CONFIG_TYPE=GRPC_XDS_SOTW
             CONFIG_GRPC_XDS_NODE_METADATA=zone=a=b,junk
             CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS=Authorization:hunter2,x-team:edge",
            )
    };
    let server = ControlPlane::start();
    let weir = launch(&server).spawn();
    let mut stream = server.accept().unwrap();
    assert_eq!(
        [&stream.headers["authorization"], &stream.headers["x-team"]],
        ["hunter2", "edge"]
    );
    let node = stream.request().node.unwrap();
    assert_eq!(
        (&*node.id, node.metadata.unwrap().fields),
        ("default", [("zone".into(), "a=b".into())].into())
    );
    assert!(
        stream
            .push("1", vec![resource("", Vec::new())])
            .error
            .is_some()
    );
    assert!(!weir.logs().contains("listening"));
    stream.push("2", users(1));
    eventually("weir listens", || weir.logs().contains("listening"));
    assert!(!weir.logs().contains("hunter2"));

    let server = ControlPlane::start();
    let mut weir = launch(&server).spawn();
    let _stream = subscribed(&server);
    weir.signal(Signal::SIGTERM);
    assert!(weir.wait().success());
}
