//! What weir writes to standard error.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Command;

use serde_json::{Value, json};

use crate::servers::{Redis, free_port};
use crate::support::wait::eventually;
use crate::support::weir::{BINARY, Weir};
use crate::support::wire::{descriptor, request};
use crate::support::{api, http};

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
fn by_default_each_wrong_key_order_and_domain_is_explained_once_and_without_values() {
    let weir = Weir::serve(api::RULES).start();
    let client = weir.client();
    for number in 0..100 {
        let value = format!("private-{number}");
        client.hit("shop", descriptor("User", &value));
        client.hit("shops", descriptor("user", &value));
        client.hit(
            "default",
            descriptor("endpoint", &value).and("client_id", &value),
        );
    }
    for cause in [
        "`user` differs in letter case",
        "unknown domain `shops`",
        "the entries are in the wrong order; client_id,endpoint reaches a rule",
    ] {
        weir.wait_for_log(cause);
    }
    eventually("they are in the metrics", || {
        weir.metric("weir_unmatched_key_lists", &[("cause", "shape")]) == 3.0
    });
    let logs = weir.logs();
    assert_eq!(logs.matches("matched no rule").count(), 3, "{logs}");
    assert!(!logs.contains("private"), "{logs}");
}

#[test]
fn only_a_hundred_lists_of_keys_are_explained_at_a_time() {
    let weir = Weir::serve(RULES).start();
    let descriptors = (0..300).map(|number| descriptor(format!("key{number}"), "a"));
    weir.client().ask("test", descriptors);
    weir.wait_for_log("any more are only counted");
    assert_eq!(weir.logs().matches("matched no rule").count(), 100);
    assert_eq!(weir.metric("weir_unmatched_total", &[]), 300.0);
}

#[test]
fn log_unmatched_adds_values_unless_they_are_hashed() {
    for is_hashed in [false, true] {
        let launch = Weir::serve(RULES).arg("--log-unmatched");
        let weir = launch
            .env("WEIR_HASH_VALUES", is_hashed.to_string())
            .start();
        weir.client().hit("test", descriptor("User", "private"));
        weir.wait_for_log("keys=\"User\"");
        assert_eq!(weir.logs().contains("private"), !is_hashed);
    }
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
    // The lost counter has lines of its own, and so have the polls that a long outage fails.
    let is_of_the_outage = |line: &&str| {
        ![" lost", "replicas", "overrides"]
            .iter()
            .any(|word| line.contains(word))
    };
    let lines = || weir.logs().lines().filter(is_of_the_outage).count();

    weir.wait_for_log("the store may lose counts");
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
            .filter(is_of_the_outage)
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
    let mut redis = Redis::start_with("redis-server", &["--requirepass", "right-hunter2"]);
    let serve = || {
        Weir::serve(RULES)
            .flag("--log-level", "trace")
            .flag("--on-store-failure", "error")
    };
    let url = |password| format!("redis://default:{password}@{}", redis.address());
    let weirs = [
        (serve().store(&url("right-hunter2")), true),
        (serve().store(&url("wrong-hunter2")), false),
        (
            serve()
                .store(&redis.url())
                .file("password", "right-hunter2\n")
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
        format!("redis://:bad-hunter2@{address}x"),
        format!("rediz://:bad-hunter2@{address}"),
    ] {
        seen.push(serve().store(&url).refused());
    }
    let mut help = Command::new(BINARY);
    let help = help
        .args(["serve", "--help"])
        .env("WEIR_STORE", format!("redis://:env-hunter2@{address}"))
        .output()
        .unwrap();
    seen.push(String::from_utf8(help.stdout).unwrap());
    for text in seen {
        assert!(!text.contains("-hunter2"), "{text}");
    }
}

#[test]
fn direction_marks_and_control_characters_are_escaped_in_the_audit_log() {
    for format in ["text", "json"] {
        let weir = Weir::serve(api::RULES).flag("--log-format", format).start();
        let subject = api::shop("user", "a\u{202e}b\u{9b}c\u{2028}d");
        api::ok(api::post(&weir, "/reset", &subject));
        let logs = weir.logs();
        assert!(logs.contains(r"a\u202eb\u009bc\u2028d"), "{logs}");
    }
}

#[test]
fn a_log_that_nobody_reads_stops_nothing_and_its_losses_are_counted() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    assert!(
        Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    // Open for writing too, so that neither side waits for the other to open it.
    let reader = File::options().read(true).write(true).open(&pipe).unwrap();
    let http_address = format!("127.0.0.1:{}", free_port());
    let admin_address = format!("127.0.0.1:{}", free_port());
    let mut weir = Weir::serve(api::RULES)
        .env("PIPE", &pipe)
        .through(&["/bin/sh", "-c", r#"exec "$0" "$@" 2>"$PIPE""#])
        .flag("--http-addr", &http_address)
        .flag("--admin-addr", &admin_address)
        .spawn();
    weir.http = http_address;
    weir.admin = admin_address;
    eventually("it listens", || {
        http::try_send(http::build("GET", &weir.admin_url("/config"))).is_ok()
    });

    // Each audit line has about 1 MiB, so 16 of them fill the queue.
    let value = "x".repeat(1 << 20);
    for number in 0..20 {
        let reason = json!({"reason": format!("number {number}")});
        let body = api::with(api::shop("user", &value), reason);
        api::ok(api::post(&weir, "/reset", &body));
    }
    assert_eq!(weir.get("/healthcheck").status, 200);
    assert_eq!(weir.metric("weir_log_lines_dropped_total", &[]), 4.0);

    let mut audit_lines = 0;
    for line in BufReader::new(reader).lines() {
        let line = line.unwrap();
        if line.contains("log lines were dropped") {
            assert!(line.ends_with("lines=4"), "{line}");
            break;
        }
        audit_lines += usize::from(line.contains("reason=\"number"));
    }
    assert_eq!(audit_lines, 16);
}
