//! Runs weir as a manifest would, with only its addresses and paths changed.

use serde_json::Value;

use super::{items, text};
use crate::support::weir::{self, Launch, Weir};

/// Where the manifests mount rules, once `local` has moved it.
pub(super) const RULES: &str = "etc/weir/rules/rules.yaml";

/// `store` stands for the manifest's, which must still be a URL that weir reads.
pub(super) fn launch(arguments: &Value, environment: &Value, store: &str) -> Launch {
    let mut launch = Weir::command(&[]);
    for argument in items(arguments).map(|argument| argument.as_str().unwrap()) {
        launch = match argument.split_once('=') {
            Some((flag, value)) => launch.flag(flag, local(flag, value, store)),
            None => launch.arg(argument),
        };
    }
    for variable in items(environment) {
        let [name, value] = ["name", "value"].map(|field| variable[field].as_str().unwrap());
        launch = launch.env(name, local(name, value, store));
    }
    launch.file("run/weir/.keep", "")
}

fn local(name: &str, value: &str, store: &str) -> String {
    if matches!(name, "--store" | "WEIR_STORE") {
        // Flags are read in order, and the help ends the run before anything is dialled.
        let output = weir::run(["serve", "--store", value, "--workers", "1", "--help"]);
        assert!(output.status.success(), "{output:?}");
        store.into()
    } else if value.starts_with("0.0.0.0:") {
        "127.0.0.1:0".into()
    } else {
        value
            .replace("/etc/weir/", "etc/weir/")
            .replace("/run/weir/", "run/weir/")
    }
}

/// Rules that ship must load without even a warning.
#[track_caller]
pub(super) fn start(launch: Launch, rules: &str) -> Weir {
    let weir = launch.file(RULES, rules).start();
    let output = weir::run(["validate".as_ref(), weir.path(RULES).as_os_str()]);
    assert!(
        output.status.success() && !format!("{output:?}").contains("warning:"),
        "{output:?}"
    );
    weir
}

#[test]
fn the_image_and_the_examples_follow_the_crates_versions() {
    assert!(text("Dockerfile").contains(concat!(
        "FROM rust:",
        env!("CARGO_PKG_RUST_VERSION"),
        "-"
    )));
    assert!(text("helm/weir/Chart.yaml").contains(concat!(
        "appVersion: ",
        env!("CARGO_PKG_VERSION"),
        "\n"
    )));
    for file in ["sidecar/pod.yaml", "envoy-gateway/values.yaml"] {
        assert!(
            text(file).contains(concat!("/weir:", env!("CARGO_PKG_VERSION"), "\n")),
            "{file}"
        );
    }
}
