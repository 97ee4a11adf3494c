//! `weir export` and `weir import`, and the routes behind them.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

use crate::servers::{Cluster, Memcached, Nutcracker, Redis};
use crate::support::api::*;
use crate::support::certificates::Authority;
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::{BINARY, Launch, Weir};
use crate::support::wire::descriptor;

/// Only `short` has a window that may end during a test, or fade by a whole hit.
const RULES: &str = "
domain: shop
descriptors:
  - { key: user, rate_limit: { unit: year, requests_per_unit: 5, algorithm: sliding_log } }
  - { key: fixed, rate_limit: { unit: year, requests_per_unit: 9 } }
  - { key: first, rate_limit: { unit: hour, requests_per_unit: 9, align: first_hit } }
  - key: zoned
    rate_limit: { unit: year, requests_per_unit: 9, align: calendar, timezone: Asia/Tokyo }
  - { key: counter, rate_limit: { unit: year, requests_per_unit: 9, algorithm: sliding_counter } }
  - { key: bucket, rate_limit: { unit: year, requests_per_unit: 9, algorithm: token_bucket } }
  - key: short
    rate_limit: { unit: minute, requests_per_unit: 1, align: first_hit, lockout: [1h] }
";
const LONG: [&str; 6] = ["user", "fixed", "first", "zoned", "counter", "bucket"];
const ALL: &str = "3 overrides, 6 counters and 1 lockout";
/// A value with every character that a key escapes.
const VALUE: &str = "ann {é}|=~#%\"";

fn on(url: &str) -> Launch {
    Weir::serve(RULES).store(url)
}

fn start(launch: Launch) -> Weir {
    let weir = launch.start();
    weir.wait_until_ready();
    weir
}

fn command(admin: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments).args(["--admin-addr", admin]);
    command.env_clear();
    command
}

fn run(weir: &Weir, arguments: &[&str]) -> Output {
    let mut command = command(&weir.admin, arguments);
    command.current_dir(weir.path("")).output().unwrap()
}

#[track_caller]
fn success(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: Output, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    let has_failed = output.status.code() == Some(2);
    assert!(has_failed && message.contains(cause), "{cause}: {output:?}");
}

pub(crate) fn export(weir: &Weir) -> String {
    success(run(weir, &["export"]))
}

fn try_import(weir: &Weir, file: impl AsRef<[u8]>, flags: &[&str]) -> Output {
    weir.write("backup", file);
    run(weir, &[&["import", "backup"], flags].concat())
}

#[track_caller]
pub(crate) fn import(weir: &Weir, file: impl AsRef<[u8]>) -> String {
    success(try_import(weir, file, &[]))
}

fn usage(weir: &Weir, key: &str) -> Value {
    ok(check(weir, &with(shop(key, VALUE), json!({"cost": 0}))))
}

fn used(weir: &Weir) -> [u64; 6] {
    LONG.map(|key| usage(weir, key)["requests_in_window"].as_u64().unwrap())
}

/// Spends 3 of each long limit, locks a client out, and sets three overrides.
fn fill(weir: &Weir) {
    let client = weir.client();
    for key in LONG {
        assert!(client.hit("shop", descriptor(key, VALUE).cost(3)).allowed());
    }
    while client.hit("shop", descriptor("short", VALUE)).allowed() {}
    let top_up = json!({"add": 2, "reference": "order", "expires_in_seconds": 3600});
    let block = json!({"block": true, "reason": "abuse"});
    for body in [
        yearly("plan", 9),
        with(shop("user", "topped"), top_up),
        with(shop("user", "blocked"), block),
    ] {
        ok(post(weir, "/config", &body));
    }
    eventually("the lockout is stored", || {
        export(weir).contains("violations")
    });
}

#[track_caller]
fn assert_has_counts(weir: &Weir) {
    assert_eq!(used(weir), [3; 6]);
    let ends_in = usage(weir, "first")["reset_after"].as_u64().unwrap();
    assert!((3400..=3600).contains(&ends_in), "{ends_in}");
    let locked = check(weir, &shop("short", VALUE)).json();
    assert!(locked["retry_after"].as_u64() > Some(3400), "{locked}");
}

#[track_caller]
fn assert_is_filled(weir: &Weir) {
    assert_has_counts(weir);
    let limits = ["plan", "topped", "blocked"].map(|user| grpc_limit(weir, user));
    assert_eq!(limits, [9, 7, 0]);
    let listed = ok(get(weir, "/counters?filter=short"));
    assert_eq!(listed["counters"][0]["locked_out"], true);
}

fn filled_export() -> String {
    let weir = start(on("memory://"));
    fill(&weir);
    export(&weir)
}

#[test]
fn everything_moves_from_store_to_store_and_from_prefix_to_prefix() {
    let cluster = Cluster::start(3, 0);
    let valkey = Redis::start_with("valkey-server", &[]);
    let mut file = filled_export();
    for (url, prefix) in [
        (cluster.url(), "weir"),
        (valkey.url(), "team a"),
        (valkey.url() + "?scripts=off", "b"),
        ("memory://".into(), "weir"),
    ] {
        let weir = start(on(&url).flag("--key-prefix", prefix));
        assert_eq!(import(&weir, &file), format!("imported {ALL}\n"));
        assert_is_filled(&weir);
        file = export(&weir);
    }
}

#[test]
#[cfg(feature = "mongodb")]
fn everything_moves_in_and_out_on_mongodb() {
    let mongodb = crate::servers::Mongodb::start();
    let weir = start(on(&mongodb.url()));
    import(&weir, filled_export());
    assert_is_filled(&weir);
    let other = start(on("memory://"));
    import(&other, export(&weir));
    assert_is_filled(&other);
}

#[test]
fn an_import_lowers_nothing_replaces_no_later_override_and_can_be_repeated() {
    let file = filled_export();
    let redis = Redis::start();
    let weir = start(on(&redis.url()));
    let client = weir.client();
    client.hit("shop", descriptor("fixed", VALUE).cost(8));
    client.hit("shop", descriptor("bucket", VALUE).cost(1));
    ok(post(&weir, "/config", &yearly("plan", 4)));

    let preview = success(try_import(&weir, &file, &["--dry-run"]));
    assert!(preview.starts_with("would import 2 overrides, 6 counters and 1 lockout\nkept 1 "));
    assert_eq!(used(&weir), [0, 8, 0, 0, 0, 1]);
    for kept in ["kept 1 override ", "kept 3 overrides "] {
        assert!(import(&weir, &file).contains(kept));
        assert_eq!(used(&weir), [3, 8, 3, 3, 3, 3]);
        assert_eq!(
            ["plan", "topped"].map(|user| grpc_limit(&weir, user)),
            [4, 7]
        );
    }
    weir.wait_for_log(r#"audit="import""#);
}

#[test]
fn an_export_from_before_an_edit_is_carried_into_the_new_limits_at_every_replica() {
    let file = filled_export();
    let edited = RULES
        .replace("domain: shop", "domain: shop\nsecret: [bucket]")
        .replace("Asia/Tokyo", "Europe/Paris")
        .replace("algorithm: sliding_counter", "algorithm: sliding_log");
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| start(Weir::serve(&edited).store(&redis.url())));
    let expected = {
        let same = start(on("memory://"));
        import(&same, &file);
        used(&same)
    };
    for _ in 0..2 {
        import(&one, &file);
        eventually("the other replica has the counts", || {
            used(&other) == expected
        });
        assert_eq!(used(&one), expected);
    }
}

#[test]
fn what_was_spent_before_an_edit_is_exported_under_the_new_limit_and_only_once() {
    let edited = RULES.replace("unit: year", "unit: year, unit_multiplier: 2");
    let edited = edited.replace("unit: minute", "unit: minute, unit_multiplier: 2");
    let redis = Redis::start();
    let source = start(on(&redis.url()));
    fill(&source);
    source.write("rules/rules.yaml", &edited);
    eventually("the edit is in force", || {
        usage(&source, "user")["window_seconds"] == 2 * YEAR_SECONDS
    });
    let file = export(&source);

    let fresh = start(Weir::serve(&edited));
    for weir in [&fresh, &source] {
        import(weir, &file);
        assert_has_counts(weir);
    }
}

/// An export of this many counters, which takes several batches.
fn large_export(count: usize) -> String {
    let weir = start(on("memory://"));
    fill(&weir);
    let client = weir.client();
    for first in (0..count).step_by(50) {
        let users = (first..first + 50).map(|user| descriptor("fixed", format!("{user:090}")));
        assert!(client.ask("shop", users).allowed());
    }
    export(&weir)
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_changes_nothing() {
    let file = large_export(8000);
    let lines: Vec<_> = file.split_inclusive('\n').collect();
    assert!(file.len() > 1 << 20);
    let last = lines.len() - 1;
    let edited = lines[last - 1].replace(r#""used":"#, r#""used":1"#);
    let redis = Redis::start();
    let weir = start(on(&redis.url()));
    let keys = redis.keys().len();
    for (bad, cause) in [
        (
            lines[..last].concat(),
            format!("line {last}: the file is cut short"),
        ),
        (
            file.replace(lines[last - 1], &edited),
            format!("line {last}: its checksum is wrong"),
        ),
        (
            file.replace(lines[2], ""),
            "line 3: its checksum is wrong".into(),
        ),
        (
            RULES.into(),
            "line 2: this is not a file that `weir export` wrote".into(),
        ),
        (
            get(&weir, "/config").body,
            "line 1: this is not a file".into(),
        ),
    ] {
        let expected = format!("error: backup: {cause}");
        assert_fails(try_import(&weir, &bad, &[]), &expected);
        let reply = http::send(http::build("POST", &weir.admin_url("/import")).body(bad));
        assert!(
            reply.status == 400 && reply.body.contains(&cause),
            "{reply:?}"
        );
    }
    let hashing = start(on(&redis.url()).arg("--hash-values"));
    let cause = "line 3: it was exported without --hash-values";
    assert_fails(try_import(&hashing, format!("\n\n{file}"), &[]), cause);
    assert_eq!(redis.keys().len(), keys);

    assert!(import(&weir, &file).contains("8006 counters"));
    assert_eq!(export(&weir).lines().count(), lines.len());
}

#[test]
fn a_file_is_read_as_shells_and_editors_save_it() {
    let file = filled_export();
    let windows = format!("\u{feff}{}", file.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(file.as_bytes()).unwrap();
    for bytes in [windows.into_bytes(), utf16, gzip.finish().unwrap()] {
        let weir = start(on("memory://"));
        let mut command = command(&weir.admin, &["import", "-"]);
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(&bytes).unwrap();
        let summary = success(child.wait_with_output().unwrap());
        assert_eq!(summary, format!("imported {ALL}\n"));
        assert_is_filled(&weir);
    }
}

#[test]
fn a_store_that_cannot_list_or_hold_overrides_says_so_and_takes_the_rest() {
    let file = filled_export();
    let memcached = Memcached::start();
    let weir = start(on(&memcached.url()));
    assert_fails(try_import(&weir, &file, &[]), "`--only counters` imports");
    assert_eq!(used(&weir), [0; 6]);
    success(try_import(&weir, &file, &["--only", "counters"]));
    assert_has_counts(&weir);
    assert_fails(run(&weir, &["export"]), "Memcached cannot list its keys");

    let servers = [Redis::start(), Redis::start()];
    let proxy = Nutcracker::start(&servers, None);
    let weir = start(on(&proxy.url()));
    import(&weir, &file);
    assert_has_counts(&weir);
    let overrides = success(run(&weir, &["export", "--only", "overrides"]));
    assert_eq!(overrides.matches(r#"{"override":"#).count(), 3);
    assert_fails(run(&weir, &["export"]), "the store failed");
}

#[test]
fn a_key_that_is_a_digest_moves_only_under_its_own_prefix_and_that_is_said() {
    let rules = "{ domain: shop, descriptors: [{ key: a, descriptors: [{ key: b, \
        rate_limit: { unit: year, requests_per_unit: 1 } }] }] }";
    let entry = |key| json!({"key": key, "value": " ".repeat(90)});
    let subject = json!({"domain": "shop", "entries": [entry("a"), entry("b")]});
    let source = start(Weir::serve(rules));
    ok(check(&source, &subject));
    let file = export(&source);
    for (prefix, status) in [("weir", 429), ("other", 200)] {
        let weir = start(Weir::serve(rules).flag("--key-prefix", prefix));
        let output = try_import(&weir, &file, &[]);
        let warns = output.stderr.starts_with(b"warning: left out 1 line");
        assert_eq!(
            (warns, check(&weir, &subject).status),
            (status == 200, status)
        );
    }
}

#[test]
fn both_need_a_token_that_writes_and_work_over_tls_and_a_unix_socket() {
    let authority = Authority::new("ca");
    let identity = authority.issue(&["127.0.0.1"]);
    let launch = on("memory://")
        .file("tokens", "viewer read look\nops write touch\n")
        .flag("--admin-token-file", "tokens")
        .file("ca", authority.pem())
        .file("cert", identity.certificate)
        .file("key", identity.key)
        .flag("--admin-tls-cert", "cert")
        .flag("--admin-tls-key", "key");
    let weir = start(launch);
    for verb in ["export", "import"] {
        let with = |flags: &[&str]| {
            run(
                &weir,
                &[&[verb, "file", "--admin-tls-ca", "ca"], flags].concat(),
            )
        };
        assert_fails(with(&[]), "it needs a token");
        assert_fails(with(&["--admin-token", "look"]), "needs `write`");
        success(with(&["--admin-token-file", "tokens"]));
    }
    weir.wait_for_log(r#"caller="ops at "#);

    let weir = start(on("memory://").flag("--admin-addr", "unix:admin.sock"));
    assert!(export(&weir).contains(r#"{"end":"#));
}

#[test]
fn a_file_is_private_and_is_replaced_only_by_a_whole_export() {
    let mut redis = Redis::start();
    let weir = start(on(&redis.url()));
    fill(&weir);
    redis.run(&["SADD", "weir:1:fw:31536000:shop|fixed=bob", "foreign"]);
    let output = run(&weir, &["export", "file"]);
    weir.wait_for_log("leaves out keys that hold no counter");
    assert_eq!(output.stderr, format!("exported {ALL}\n").as_bytes());
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let whole = read(&weir.path("file"));
    let mode = weir.path("file").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    // The listing starts well, and then a counter cannot be read.
    redis.run(&["ACL", "SETUSER", "default", "-evalsha"]);
    assert_fails(run(&weir, &["export", "file"]), "log has the cause");
    weir.wait_for_log("an export was broken off");
    redis.process.kill();
    assert_fails(run(&weir, &["export", "file"]), "the store failed");
    assert_eq!(read(&weir.path("file")), whole);
}
