//! `weir replay`, on a log that a real Envoy wrote and on logs as people keep them.

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::api::{get, ok, post, with};
use crate::support::envoy::Envoy;
use crate::support::wait::eventually;
use crate::support::weir::{BINARY, Weir};

const RULES: &str = "domain: d
normalize: { user: [lowercase] }
descriptors:
- { key: user, rate_limit: { unit: minute, requests_per_unit: 2 } }
- key: remote_address
  rate_limit: { unit: hour, requests_per_unit: 1, algorithm: token_bucket, burst: 9 }
";

/// A folder with `rules.yaml`, the same with a limit of 3 as `today.yaml`, and `log`.
fn folder(rules: &str, log: impl AsRef<[u8]>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rules.yaml"), rules).unwrap();
    fs::write(
        folder.path().join("today.yaml"),
        rules.replace("unit: 2", "unit: 3"),
    )
    .unwrap();
    fs::write(folder.path().join("log"), log).unwrap();
    folder
}

/// The log is also the standard input.
fn command(folder: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command
        .args(["replay", "--rules", "rules.yaml"])
        .args(arguments.split(' '))
        .env_clear()
        .current_dir(folder);
    command.stdin(fs::File::open(folder.path().join("log")).unwrap());
    command
}

#[track_caller]
fn report(rules: &str, log: impl AsRef<[u8]>, arguments: &str) -> Value {
    let output = command(
        &folder(rules, log),
        &format!("--json --domain d {arguments}"),
    )
    .output()
    .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

fn totals(report: &Value) -> [u64; 4] {
    ["calls", "allowed", "denied", "skipped"].map(|field| report[field].as_u64().unwrap())
}

fn line(second: u32, user: &str) -> String {
    format!(
        r#"{{"start_time":"2024-01-01T00:{:02}:{:02}.000Z","user":"{user}"}}"#,
        second / 60,
        second % 60
    ) + "\n"
}

/// Ann makes four calls in the first minute and one in the next; Bob makes one.
fn log() -> String {
    [
        line(1, "ann"),
        line(2, "Ann"),
        line(3, "bob"),
        line(4, "ann"),
        line(59, "ann"),
        line(60, "ann"),
    ]
    .concat()
}

#[test]
fn an_envoys_log_gives_the_counts_that_the_service_decided() {
    let rules = RULES.replace("unit: minute,", "unit: hour, align: first_hit,");
    let weir = Weir::serve(&rules).start();
    let logs = tempfile::tempdir().unwrap();
    let path = logs.path().join("access.log");
    let manager = format!(
        "use_remote_address: true
access_log:
- name: file
  typed_config:
    '@type': type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog
    path: {}
    log_format:
      json_format:
        start_time: '%START_TIME%'
        user: '%REQ(x-user)%'
        peer: '%DOWNSTREAM_REMOTE_ADDRESS%'",
        path.display()
    );
    let filter = "domain: d
rate_limits:
- actions: [{ request_headers: { header_name: x-user, descriptor_key: user } }]
- actions: [{ remote_address: {} }]";
    let envoy = Envoy::in_front_of(&[&weir.grpc])
        .manager(&manager)
        .filter(filter)
        .start();
    let users = [
        "ann", "Ann", "ANN", "", "b\"o\\b", "b\"o\\b", "b\"o\\b", "", "cy", "di", "", "ed",
    ];
    let request = |user: &str| {
        envoy
            .get("/", &[("x-user", user)][..usize::from(!user.is_empty())])
            .status
    };
    let denied = users
        .map(request)
        .iter()
        .filter(|&&status| status == 429)
        .count() as u64;
    assert_eq!(denied, 3);
    eventually("Envoy has written its log", || {
        fs::read_to_string(&path).unwrap().matches('\n').count() == 12
    });

    let report = report(
        &rules,
        fs::read(&path).unwrap(),
        "--descriptor user=user --descriptor remote_address=peer log",
    );
    assert_eq!(totals(&report), [12, 12 - denied, denied, 0]);
    for (index, rule) in ["user", "remote_address"].into_iter().enumerate() {
        let decided = weir.metric(
            "weir_decisions_total",
            &[("rule", rule), ("outcome", "denied")],
        );
        assert_eq!(
            report["rules"][index]["denied"].as_f64(),
            Some(decided),
            "{rule}"
        );
    }
}

#[test]
fn the_report_says_who_is_denied_and_what_would_admit_them() {
    let crowd: String = (0..98).map(|user| line(70, &user.to_string())).collect();
    let folder = folder(RULES, log() + &crowd + "starting\n");
    let output = command(
        &folder,
        "--domain d --descriptor user=user --against today.yaml -",
    )
    .output()
    .unwrap();
    let page = include_str!("../../../docs/cli.md")
        .split("```text\n")
        .nth(1)
        .unwrap();
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        page.split("```").next().unwrap()
    );

    let report = report(
        RULES,
        log(),
        "--descriptor user=user --against today.yaml log",
    );
    assert_eq!(
        report["most_denied"],
        json!([{"subject": "user=ann", "calls": 5, "denied": 2}])
    );
    assert_eq!(
        report["against"]["subjects"],
        json!([{"subject": "user=ann", "calls": 5, "denied": 1}])
    );
    // `admits_all` is the lowest limit that denies nobody.
    let all = report["rules"][0]["limits"][0]["admits_all"]
        .as_u64()
        .unwrap();
    let denied = |limit| {
        self::report(
            &RULES.replace("unit: 2", &format!("unit: {limit}")),
            log(),
            "--descriptor user=user log",
        )
    };
    assert_eq!(
        [all - 1, all].map(|limit| totals(&denied(limit))[2]),
        [1, 0]
    );
}

#[test]
fn a_log_works_as_it_was_saved() {
    let lines = || {
        log()
            .lines()
            .map(String::from)
            .collect::<Vec<_>>()
            .into_iter()
    };
    let each = |change: fn(String) -> String| lines().map(change).collect::<String>().into_bytes();
    for saved in [
        format!("\u{feff}{}", log().replace('\n', "\r\n \r\n")).into_bytes(),
        format!("\u{feff}{}", log())
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect(),
        log().trim_end().into(),
        lines().rev().collect::<Vec<_>>().join("\n").into_bytes(),
        each(|line| format!("[pod/envoy-1/envoy] 2024-05-05T00:00:00.1Z {line}\n")),
        each(|line| line.replace("T00:", "T09:").replace('Z', "+0900") + "\n"),
        each(|line| {
            line.replace("ann", "\\u0061nn")
                .replace('{', "{\"other\":{\"user\":[1]},")
                + "\n"
        }),
        log()
            .replace("bob", "b?b")
            .bytes()
            .map(|byte| if byte == b'?' { 0xff } else { byte })
            .collect(),
    ] {
        let report = report(RULES, &saved, "--descriptor user=user log");
        assert_eq!(
            totals(&report),
            [6, 4, 2, 0],
            "{}",
            String::from_utf8_lossy(&saved)
        );
    }
    let others = [
        "[2024-01-01 00:00:01.000][1][warning][config] a {brace\n",
        "{\"level\":\"info\"}\n",
        "{\"start_time\":\"2024-01-01T00:00:01Z\",\"user\":null}\n",
        &line(1, "-"),
        &line(1, &"x".repeat(3 << 20)),
        &log(),
        &line(1, "cut")[..30],
    ];
    let report = report(RULES, others.concat(), "--descriptor user=user log");
    assert_eq!(totals(&report), [6, 4, 2, 6]);
    assert_eq!(
        report["skipped_because"],
        json!({"not_json": 3, "no_time": 1, "no_descriptor": 2})
    );
    assert_eq!(report["warnings"], json!(["cannot read lines 1, 5, 12"]));
}

#[test]
fn times_costs_and_values_may_be_nested_numbers_or_fixed() {
    for (last_of_minute, first_of_next) in [
        ("1704067259.999", "1704067260"),
        ("1704067259999", "1704067260000000000"),
    ] {
        let line = |time| format!("{{\"request\":{{\"at\":{time},\"tokens\":\"2\"}}}}\n");
        let log = [last_of_minute, first_of_next, first_of_next]
            .map(line)
            .concat();
        let report = report(
            RULES,
            log,
            "--descriptor user==all --time request.at --cost request.tokens log",
        );
        assert_eq!(totals(&report), [3, 2, 1, 0]);
    }
}

#[test]
fn a_log_that_cannot_mean_what_the_flags_say_is_an_error() {
    for (log, arguments, cause) in [
        (
            log(),
            "d --descriptor user=usr",
            "no line has the field `usr`; the fields are `start_time`, `user`; did you mean",
        ),
        (
            log(),
            "d --descriptor user=user --time at",
            "`at`, which --time names",
        ),
        (
            log(),
            "d --descriptor user=user --time user",
            "the time `ann` is neither",
        ),
        (log(), "d --descriptor user", "KEY=FIELD"),
        (log(), "e --descriptor user=user", "unknown domain `e`"),
        (
            line(1, "-"),
            "d --descriptor user=user",
            "`user` is always null",
        ),
        (
            "[2024-01-01T00:00:00Z] \"GET / HTTP/1.1\" 200\n".into(),
            "d --descriptor user=user",
            "formats of Envoy and Istio, and nginx's",
        ),
        (
            log().replace('\n', "\r"),
            "d --descriptor user=user",
            "one object on each line",
        ),
        (
            format!("[{}]", log().trim_end().replace('\n', ",")),
            "d --descriptor user=user",
            "one object on each line",
        ),
        ("\n".into(), "d --descriptor user=user", "the log is empty"),
    ] {
        let output = command(&folder(RULES, log), &format!("--domain {arguments} log"))
            .output()
            .unwrap();
        let says_why = String::from_utf8_lossy(&output.stderr).contains(cause);
        assert!(
            output.status.code() == Some(2) && output.stdout.is_empty() && says_why,
            "{output:?}"
        );
    }
    let warnings = &report(RULES, log(), "--descriptor usr=user log")["warnings"];
    assert!(
        warnings[0]
            .as_str()
            .unwrap()
            .starts_with("6 descriptors reached no rule, such as usr=ann"),
        "{warnings}"
    );
}

#[test]
fn slots_that_a_replay_cannot_free_get_a_warning() {
    let rules = RULES.replace(
        "unit: minute, requests_per_unit: 2",
        "concurrent: 2, max_hold: 30s",
    );
    let report = report(&rules, log(), "--descriptor user=user log");
    assert_eq!(totals(&report), [6, 5, 1, 0]);
    assert!(
        report["warnings"][0]
            .as_str()
            .unwrap()
            .contains("frees no slot"),
        "{report}"
    );
    assert_eq!(report["rules"][0]["limits"][0]["admits_all"], 3);
}

#[test]
fn a_terminal_shows_progress() {
    let folder = folder(RULES, line(1, "ann").repeat(20_000));
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut command = command(&folder, "--domain d --descriptor user=user log");
    assert!(
        command
            .stderr(terminal.slave)
            .stdout(Stdio::null())
            .status()
            .unwrap()
            .success()
    );
    let mut screen = fs::File::from(terminal.master);
    let mut shown = String::new();
    while !shown.contains("deciding") || !shown.ends_with("\x1b[K") {
        let mut bytes = [0; 200];
        let length = screen.read(&mut bytes).unwrap();
        shown += str::from_utf8(&bytes[..length]).unwrap();
        // With no writer left, a read past the end fails and does not wait.
        command.stderr(Stdio::null());
    }
    assert_eq!(
        shown,
        "\rreading: 20000 calls, 100%\r\x1b[K\rdeciding: 20000 calls, 100%\r\x1b[K"
    );
}

const THREE_A_MINUTE: &str = "domain: d
descriptors:
- { key: client, rate_limit: { unit: minute, requests_per_unit: 3, align: first_hit } }
- { key: remote_address, rate_limit: { unit: minute, requests_per_unit: 3, align: first_hit } }
";

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn an_envoys_default_text_log_gives_the_counts_that_the_service_decided() {
    let rules = THREE_A_MINUTE.replace("minute", "hour");
    let weir = Weir::serve(&rules).start();
    let logs = tempfile::tempdir().unwrap();
    let path = logs.path().join("access.log");
    let manager = format!(
        "use_remote_address: true
xff_num_trusted_hops: 1
access_log:
- name: file
  typed_config:
    '@type': type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog
    path: {}",
        path.display()
    );
    let envoy = Envoy::in_front_of(&[&weir.grpc])
        .manager(&manager)
        .filter("domain: d\nrate_limits: [{ actions: [{ remote_address: {} }] }]")
        .start();
    // Two clients come through a balancer. One of them also claims ever new addresses.
    let mut denied = 0;
    for number in 0..5 {
        let forwarded = format!("203.0.113.{number}, 198.51.100.7");
        let headers = [("user-agent", r#"a" "b"#), ("x-forwarded-for", &forwarded)];
        denied += u64::from(envoy.get("/a?b=c", &headers).status == 429);
        denied += u64::from(
            envoy
                .get("/", &[("x-forwarded-for", "198.51.100.6")])
                .status
                == 429,
        );
    }
    assert_eq!(denied, 4);
    eventually("Envoy has written its log", || {
        fs::read_to_string(&path).unwrap().matches('\n').count() == 10
    });

    let arguments = "--descriptor remote_address=x_forwarded_for --trusted-hops 1 log";
    let report = report(&rules, fs::read(&path).unwrap(), arguments);
    assert_eq!(totals(&report), [10, 6, 4, 0]);
    let most_denied = json!([
        {"subject": "remote_address=198.51.100.6", "calls": 5, "denied": 2},
        {"subject": "remote_address=198.51.100.7", "calls": 5, "denied": 2},
    ]);
    assert_eq!(report["most_denied"], most_denied);
}

#[test]
fn one_client_behind_several_balancers_is_one_client_in_every_format() {
    let formats = [
        (
            r#"{"start_time":"2024-01-01T00:00:SSZ","xff":"LIST"}"#,
            "xff",
        ),
        (
            r#"[2024-01-01T00:00:SS.000Z] "GET / HTTP/2" 200 - 0 1 2 1 "LIST" "a" "b" "c" "d""#,
            "x_forwarded_for",
        ),
        (
            concat!(
                r#"[2024-01-01T00:00:SS.000Z] "GET / HTTP/2" 200 - via_upstream - "-" 0 1 2 1 "#,
                r#""LIST" "a" "b" "c" "d" outbound|80||e - 10.0.0.1:80 100.64.0.1:5000 - default"#,
            ),
            "x_forwarded_for",
        ),
        (
            r#"10.0.0.1 - - [01/Jan/2024:09:00:SS +0900] "GET / HTTP/1.1" 200 1 "-" "a" "LIST""#,
            "http_x_forwarded_for",
        ),
    ];
    for (format, field) in formats {
        let mut log = String::new();
        for second in 10..22 {
            let list = format!("198.51.100.7,100.64.0.{}", second % 4);
            log += &format
                .replace("SS", &second.to_string())
                .replace("LIST", &list);
            log += "\r\n";
        }
        let totals_with = |arguments: String| totals(&report(THREE_A_MINUTE, &log, &arguments));
        for key in ["client", "remote_address"] {
            assert_eq!(
                totals_with(format!("--descriptor {key}={field} log")),
                [12, 3, 9, 0],
                "{format}"
            );
        }
        let last = format!("--descriptor client={field} --trusted-hops 0 log");
        assert_eq!(totals_with(last), [12, 12, 0, 0], "{format}");
    }
}

#[test]
fn nginxs_local_time_is_read_with_its_offset() {
    // The first three are in one minute, and the last is in the next.
    let times = [
        "31/Dec/2023:19:00:01 -0500",
        "01/Jan/2024:00:00:02 +0000",
        "01/Jan/2024:05:30:59 +0530",
        "01/Jan/2024:00:01:00 +0000",
    ];
    let line = |time| format!("192.0.2.1 - - [{time}] \"GET / HTTP/1.1\" 200 1 \"-\" \"curl\"\n");
    let report = report(
        RULES,
        times.map(line).concat(),
        "--descriptor user=remote_addr log",
    );
    assert_eq!(totals(&report), [4, 3, 1, 0]);
}

#[test]
fn gzip_is_read_whole_from_a_file_or_a_pipe() {
    // Rotated logs are often joined without being unpacked.
    let joined = [gzip(&log()), gzip(&line(5, "ann"))].concat();
    for source in ["log", "-"] {
        let report = report(RULES, &joined, &format!("--descriptor user=user {source}"));
        assert_eq!(totals(&report), [7, 4, 3, 0]);
    }
    let folder = folder(RULES, &joined[..joined.len() - 12]);
    let output = command(&folder, "--domain d --descriptor user=user log")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot read log"));
}

#[test]
fn an_empty_value_is_absent_and_only_the_first_unreadable_lines_are_listed() {
    let log = line(1, "").repeat(3) + &log() + &"starting\n\n".repeat(12);
    let report = report(RULES, log, "--descriptor user=user log");
    assert_eq!(totals(&report), [6, 4, 2, 15]);
    let warning = "cannot read lines 10, 12, 14, 16, 18, 20, 22, 24, 26, 28 and 2 more";
    assert_eq!(report["warnings"], json!([warning]));
}

#[test]
fn the_overrides_of_an_export_apply_and_part_of_an_export_is_refused() {
    let weir = Weir::serve(RULES).arg("--hash-values").start();
    for (user, terms) in [
        ("Ann", json!({"scale": 2})),
        ("bob", json!({"block": true})),
    ] {
        let subject = json!({"domain": "d", "entries": [{"key": "user", "value": user}]});
        ok(post(&weir, "/config", &with(subject, terms)));
    }
    let first = ok(get(&weir, "/config?page_size=1"));
    let second = ok(get(
        &weir,
        &format!("/config?after={}", first["next"].as_str().unwrap()),
    ));
    let line = |user| {
        format!(
            "{}\n",
            json!({"start_time": "2024-01-01T00:00:00Z", "user": user})
        )
    };
    let folder = folder(RULES, line("ann").repeat(5) + &line("bob").repeat(2));
    let replay = |export: String| {
        fs::write(folder.path().join("export"), export).unwrap();
        let arguments = "--json --domain d --descriptor user=user --overrides export log";
        command(&folder, arguments).output().unwrap()
    };
    let export = get(&weir, "/export").body;
    for file in [format!("\u{feff}{first}\r\n{second:#}"), export.clone()] {
        let report: Value = serde_json::from_slice(&replay(file).stdout).unwrap();
        assert_eq!([&report["allowed"], &report["denied"]], [4, 3]);
    }

    let last_line = export.lines().count();
    let cut_short = format!("export: line {last_line}: the file is cut short");
    for (export, cause) in [
        (export[..export.len() - 9].into(), cut_short.as_str()),
        (first.to_string(), "export: it has only 1 of 2 overrides"),
        (
            r#"{"error": "the admin token is wrong"}"#.into(),
            "not a reply of GET /config",
        ),
        (String::new(), "it is empty"),
    ] {
        let output = replay(export);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && message.contains(cause),
            "{message}"
        );
    }
}
