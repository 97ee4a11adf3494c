//! What weir writes to standard error.

use std::process::Command;

use serde_json::Value;

use crate::servers::Redis;
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::{BINARY, Weir};
use crate::support::wire::{descriptor, request};

const RULES: &str = "
domain: test
descriptors:
  - { key: user, rate_limit: { unit: year, requests_per_unit: 9999 } }
";

#[test]
fn a_value_cannot_forge_a_log_line_in_either_format() {
    for format in ["text", "json"] {
        let weir = Weir::serve(RULES)
            .flag("--log-format", format)
            .arg("--log-unmatched")
            .start();
        weir.client().hit(
            "test",
            descriptor("missing\nFORGED", b"a\"}\r\nFORGED \x1b[31m\xff"),
        );
        weir.wait_for_log("missing");
        weir.write("rules/rules.yaml", "domain: test\nunknown_field: 1\n");
        weir.wait_for_log("unknown_field");
        let logs = weir.logs();
        assert!(
            !logs.contains(['\x1b', '\r']) && !logs.contains("\nFORGED"),
            "{logs}"
        );
        if format == "text" {
            let listening = format!(
                "listening grpc={} http={} admin={}",
                weir.grpc, weir.http, weir.admin
            );
            assert!(logs.contains(&listening), "{logs}");
            continue;
        }
        for line in logs.lines() {
            let line: Value = serde_json::from_str(line).expect(line);
            assert!(
                line["timestamp"].is_string() && line["level"].is_string(),
                "{line}"
            );
        }
    }
}

#[test]
fn unmatched_descriptors_are_sampled_and_private_values_stay_out() {
    let weir = Weir::serve(RULES)
        .arg("--log-unmatched")
        .arg("--hash-values")
        .start();
    let client = weir.client();
    let start = std::time::Instant::now();
    for _ in 0..300 {
        assert!(client.hit("test", descriptor("User", "private")).allowed());
    }
    weir.wait_for_log("keys=\"User\"");
    let logs = weir.logs();
    assert!(
        logs.matches("matched no rule").count() as u64 <= 1 + start.elapsed().as_secs(),
        "{logs}"
    );
    assert!(!logs.contains("private"), "{logs}");
}

#[test]
fn an_outage_logs_its_start_and_end_but_not_its_calls() {
    let mut redis = Redis::start();
    let weir = Weir::serve(RULES)
        .store(&redis.url())
        .flag("--on-store-failure", "error")
        .flag("--workers", "2")
        .start();
    let clients = [weir.client(), weir.client()];
    let call = request("test", [descriptor("user", "a")]);
    let calls = |succeed| {
        assert!(
            clients
                .iter()
                .cycle()
                .take(200)
                .all(|c| c.call(&call).is_ok() == succeed)
        )
    };
    let lines = || weir.logs().lines().count();

    let at_start = lines();
    calls(true);
    assert_eq!(lines(), at_start);

    redis.process.kill();
    calls(false);
    eventually("the outage is logged", || lines() > at_start);
    let in_outage = lines();
    assert!(
        weir.logs()
            .lines()
            .skip(at_start)
            .any(|line| line.contains("WARN") && line.contains(&redis.address()))
    );

    redis.restart();
    eventually("both workers are back", || {
        clients.iter().all(|client| client.call(&call).is_ok())
    });
    eventually("the recovery is logged", || lines() > in_outage);
    assert!(lines() <= at_start + 4, "each worker may say both once");
}

#[test]
fn a_password_reaches_no_log_and_no_reply() {
    let mut redis = Redis::start_with("redis-server", &["--requirepass", "right-secret"]);
    let serve = || {
        Weir::serve(RULES)
            .flag("--log-level", "trace")
            .flag("--on-store-failure", "error")
    };
    let url = |password| format!("redis://default:{password}@{}", redis.address());
    let weirs = [
        (serve().store(&url("right-secret")), true),
        (serve().store(&url("wrong-secret")), false),
        (
            serve()
                .store(&redis.url())
                .file("password", "right-secret\n")
                .flag("--store-password-file", "password"),
            true,
        ),
    ];
    let weirs = weirs.map(|(launch, works)| (launch.start(), works));
    let call = request("test", [descriptor("user", "a")]);
    let mut seen = Vec::new();
    for (weir, works) in &weirs {
        assert_eq!(weir.client().call(&call).is_ok(), *works);
    }
    redis.process.kill();
    for (weir, _) in &weirs {
        seen.push(format!("{:?}", weir.client().call(&call).unwrap_err()));
        seen.extend(["/health", "/metrics"].map(|path| weir.get(path).body));
        seen.extend([http::get(&weir.admin_url("/rlconfig")).body, weir.logs()]);
    }
    let address = redis.address();
    for url in [
        format!("redis://:bad-secret@{address}x"),
        format!("rediz://:bad-secret@{address}"),
    ] {
        seen.push(serve().store(&url).refused());
    }
    let mut help = Command::new(BINARY);
    let help = help
        .args(["serve", "--help"])
        .env("WEIR_STORE", format!("redis://:env-secret@{address}"))
        .output()
        .unwrap();
    seen.push(String::from_utf8(help.stdout).unwrap());
    for text in seen {
        assert!(!text.contains("-secret"), "{text}");
    }
}
