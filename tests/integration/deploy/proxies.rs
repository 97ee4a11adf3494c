//! Each Envoy configuration is validated as it ships, and then run against weir with the rules that
//! go with it.

use std::process::Command;

use serde_json::{Value, json};

use super::container::{launch, start};
use super::{document, documents, items, of_kind, path, succeeds, text};
use crate::servers::{Cluster, Redis, program};
use crate::support::envoy::Envoy;
use crate::support::weir::Weir;

const MANAGER: &str = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config";

#[track_caller]
fn validate(config: &str) {
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    std::fs::write(&file, config).unwrap();
    succeeds(
        Command::new(program("envoy"))
            .args(["--mode", "validate", "--config-path"])
            .arg(file.path()),
    );
}

/// The first cluster is the application, for which weir's HTTP port stands in, and the second is
/// weir.
#[track_caller]
fn limits_requests(config: &str, weir: &Weir) {
    validate(config);
    let address = |text: &str| match text.split_once(':').unwrap() {
        ("unix", socket) => json!({ "pipe": { "path": weir.path(socket) } }),
        (host, port) => {
            json!({ "socket_address": { "address": host, "port_value": port.parse::<u16>().unwrap() } })
        }
    };
    let mut config = document(config);
    config.pointer_mut(MANAGER).unwrap()["http_filters"][0]["typed_config"]["timeout"] =
        json!("30s");
    let resources = &mut config["static_resources"];
    resources["listeners"][0]["address"] = address("127.0.0.1:0");
    for (index, target) in [&weir.http, &weir.grpc].into_iter().enumerate() {
        let endpoints = &mut resources["clusters"][index]["load_assignment"]["endpoints"][0];
        endpoints["lb_endpoints"][0]["endpoint"]["address"] = address(target);
    }

    let envoy = Envoy::start(&config.to_string());
    let get = || envoy.get("/healthcheck", &[("x-api-key", "alice")]);
    let first = get();
    assert!(
        first.status == 200 && first.header("x-ratelimit-remaining").is_some(),
        "{first:?}"
    );
    assert!((0..500).any(|_| get().status == 429));
    assert_eq!(weir.metric("weir_unmatched_total", &[]), 0.0);
}

#[test]
fn envoy_accepts_the_local_demo() {
    validate(&text("envoy/envoy.yaml"));
    validate(&text("envoy/rlqs.yaml"));
}

#[test]
fn the_compose_demo_limits_requests() {
    let service = &document(&text("compose/compose.yaml"))["services"]["weir"];
    let (rules, _) = service["volumes"][0]
        .as_str()
        .unwrap()
        .split_once(':')
        .unwrap();
    let rules = std::fs::read_dir(path("compose").join(rules)).unwrap();
    let rules: Vec<_> = rules
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap())
        .collect();
    let cluster = Cluster::start(3, 0);
    let store = format!("redis+cluster://{}", cluster.nodes[0].address());
    let weir = start(
        launch(&service["command"], &service["environment"], &store),
        &rules.join("---\n"),
    );
    limits_requests(&text("compose/envoy.yaml"), &weir);
}

#[test]
fn the_sidecar_limits_requests_over_its_socket() {
    let manifests = documents(&text("sidecar/pod.yaml"));
    let file = |name: &str| {
        manifests
            .iter()
            .find_map(|manifest| manifest["data"][name].as_str())
            .unwrap()
    };
    let container = &of_kind(&manifests, "Pod")["spec"]["initContainers"][0];
    let config = document(file("envoy.yaml"));
    let endpoint = &config["static_resources"]["clusters"][1]["load_assignment"]["endpoints"][0]["lb_endpoints"]
        [0];
    let socket = endpoint["endpoint"]["address"]["pipe"]["path"]
        .as_str()
        .unwrap();
    assert!(
        items(&container["args"]).any(|argument| *argument == format!("--grpc-addr=unix:{socket}"))
    );

    let redis = Redis::start();
    let weir = start(
        launch(&container["args"], &container["env"], &redis.url()),
        file("rules.yaml"),
    );
    limits_requests(file("envoy.yaml"), &weir);
}

#[test]
fn the_istio_patches_limit_requests() {
    let filter = document(&text("istio/envoyfilter.yaml"));
    let patch = |target: &str| -> Value {
        items(&filter["spec"]["configPatches"])
            .find(|each| each["applyTo"] == target)
            .unwrap()["patch"]["value"]
            .clone()
    };
    // Compose's Envoy stands for the gateway.
    let mut config = document(&text("compose/envoy.yaml"));
    config["static_resources"]["clusters"][1]["name"] =
        json!("outbound|8081||weir.weir.svc.cluster.local");
    let manager = config.pointer_mut(MANAGER).unwrap();
    manager["use_remote_address"] = json!(true);
    manager["http_filters"][0] = patch("HTTP_FILTER");
    let host = manager["route_config"]["virtual_hosts"][0]
        .as_object_mut()
        .unwrap();
    host.extend(patch("VIRTUAL_HOST").as_object().unwrap().clone());

    let values = document(&text("istio/values.yaml"));
    let launch = launch(
        &json!(["serve", "--rules=/etc/weir/rules"]),
        &Value::Null,
        "memory://",
    );
    let launch = items(&values["extraArgs"]).fold(launch, |launch, argument| {
        launch.arg(argument.as_str().unwrap())
    });
    limits_requests(
        &config.to_string(),
        &start(launch, values["rules"].as_str().unwrap()),
    );
}
