//! The programs in `examples/`, run as their comments say.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::servers::{Process, Redis, program};
use crate::support::http;
use crate::support::weir::Weir;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const SEVEN_LOGINS: [u16; 7] = [200, 200, 200, 200, 200, 429, 429];

/// `cargo test` builds examples only when no target is named, and does not say where they are.
fn build_gateway() -> String {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args([
            "build",
            "--locked",
            "--example",
            "gateway",
            "--message-format",
            "json",
        ])
        .current_dir(ROOT);
    cargo.args(cfg!(feature = "mongodb").then_some("--all-features"));
    // Build scripts watch these, so leaving them set would rebuild dependencies.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]
            .iter()
            .any(|start| name.to_string_lossy().starts_with(start))
        {
            cargo.env_remove(name);
        }
    }
    let output = cargo.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let mut messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    messages
        .find_map(|message| Some(message.unwrap()["executable"].as_str()?.to_owned()))
        .unwrap()
}

#[test]
fn the_gateway_admits_five_logins_and_without_its_store_keeps_only_the_api_open() {
    let mut redis = Redis::start();
    let mut command = Command::new(build_gateway());
    let mut gateway = Process::spawn(
        command
            .args([&redis.url(), "127.0.0.1:0"])
            .stdout(Stdio::piped()),
    );
    let url = BufReader::new(gateway.child().stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let login = || http::send(http::build("POST", &format!("{url}/login"))).status;
    let api = || http::send(http::build("GET", &format!("{url}/api")).header("x-api-key", "alice"));

    assert_eq!([(); 7].map(|()| login()), SEVEN_LOGINS);
    assert_eq!(api().header("x-ratelimit-remaining"), Some("19"));
    assert!((0..200).any(|_| api().status == 429));

    redis.process.kill();
    assert_eq!(http::get(&format!("{url}/api")).status, 400);
    // A denial is remembered for up to a second.
    crate::support::wait::eventually("logins fail closed", || login() == 503);
    crate::support::wait::eventually("the API fails open", || api().status == 200);
}

#[test]
fn the_python_client_admits_five_logins_blocking_and_async() {
    let weir = Weir::serve_path(format!("{ROOT}/config")).start();
    for arguments in [&["alice"][..], &["bob", "--async"]] {
        let mut python = Command::new(program("grpc-python"));
        python
            .arg(format!("{ROOT}/examples/client.py"))
            .args(["--addr", &weir.grpc])
            .args(arguments);
        let output = python.env("no_grpc_proxy", "127.0.0.1").output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(
            text.lines()
                .map(|line| line[..3].parse::<u16>().unwrap())
                .collect::<Vec<_>>(),
            SEVEN_LOGINS
        );
        assert!(text.starts_with("200 remaining=4\n"), "{text}");
    }
}
