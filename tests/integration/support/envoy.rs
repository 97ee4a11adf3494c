//! A real Envoy, configured by changing `deploy/envoy/envoy.yaml`, so that the tests also cover
//! that file.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{self, Reply};
use super::wait::{eventually, eventually_some};
use crate::servers::{Process, program};

const TEMPLATE: &str = include_str!("../../../deploy/envoy/envoy.yaml");
const QUOTA_TEMPLATE: &str = include_str!("../../../deploy/envoy/rlqs.yaml");

const FRONT: &str = "/static_resources/listeners/0";
const APP: &str = "/static_resources/listeners/1";
const APP_CLUSTER: &str = "/static_resources/clusters/0";
const WEIR_CLUSTER: &str = "/static_resources/clusters/1";
const MANAGER: &str = "/filter_chains/0/filters/0/typed_config";
const ROUTE: &str = "/route_config/virtual_hosts/0/routes/0";

/// Each method takes a YAML mapping, whose fields are added to one part of the configuration or
/// replace those there.
pub(crate) struct Config(Value);

/// Killed when dropped, and its log is printed if the test has failed.
pub(crate) struct Envoy {
    front: String,
    admin: String,
    process: Process,
    folder: TempDir,
}

impl Config {
    /// The rate limit filter: `domain`, `rate_limits` and so on.
    pub(crate) fn filter(self, yaml: &str) -> Self {
        self.set(
            &format!("{FRONT}{MANAGER}/http_filters/0/typed_config"),
            parse(yaml),
        )
    }

    /// Puts another HTTP filter first. `filter` then changes that one.
    pub(crate) fn first_filter(mut self, yaml: &str) -> Self {
        let filters = self
            .0
            .pointer_mut(&format!("{FRONT}{MANAGER}/http_filters"))
            .unwrap();
        filters.as_array_mut().unwrap().insert(0, parse(yaml));
        self
    }

    /// The connection manager that clients reach: `use_remote_address`, `tracing` and so on.
    pub(crate) fn manager(self, yaml: &str) -> Self {
        self.set(&format!("{FRONT}{MANAGER}"), parse(yaml))
    }

    /// The one route that clients take.
    pub(crate) fn route(self, yaml: &str) -> Self {
        self.set(&format!("{FRONT}{MANAGER}{ROUTE}"), parse(yaml))
    }

    /// The route on which the stand-in application answers.
    pub(crate) fn app(self, yaml: &str) -> Self {
        self.set(&format!("{APP}{MANAGER}{ROUTE}"), parse(yaml))
    }

    /// Sends requests to this `host:port`, in place of the stand-in application.
    pub(crate) fn upstream(self, address: &str) -> Self {
        self.endpoints(APP_CLUSTER, &[address])
    }

    /// weir's cluster: `health_checks`, `transport_socket` and so on.
    pub(crate) fn cluster(self, yaml: &str) -> Self {
        self.set(WEIR_CLUSTER, parse(yaml))
    }

    /// Adds a cluster of one gRPC server.
    pub(crate) fn grpc_cluster(mut self, name: &str, address: &str) -> Self {
        let clusters = self.0["static_resources"]["clusters"]
            .as_array_mut()
            .unwrap();
        let pointer = format!("/static_resources/clusters/{}", clusters.len());
        clusters.push(parse(TEMPLATE).pointer(WEIR_CLUSTER).unwrap().clone());
        self.set(&pointer, json!({ "name": name }))
            .endpoints(&pointer, &[address])
    }

    #[track_caller]
    pub(crate) fn start(self) -> Envoy {
        Envoy::start(&self.0.to_string())
    }

    fn endpoints(self, cluster: &str, addresses: &[&str]) -> Self {
        let endpoints: Vec<_> = addresses
            .iter()
            .map(|at| json!({ "endpoint": { "address": address(at) } }))
            .collect();
        self.set(
            &format!("{cluster}/load_assignment/endpoints/0"),
            json!({ "lb_endpoints": endpoints }),
        )
    }

    fn set(mut self, pointer: &str, fields: Value) -> Self {
        let Value::Object(fields) = fields else {
            panic!("not a mapping: {fields}")
        };
        self.0
            .pointer_mut(pointer)
            .expect(pointer)
            .as_object_mut()
            .unwrap()
            .extend(fields);
        self
    }
}

impl Envoy {
    /// The demo, asking weir at these addresses (`host:port` or `unix:PATH`), with a timeout fit
    /// for a busy machine.
    pub(crate) fn in_front_of(weirs: &[&str]) -> Config {
        Config(parse(TEMPLATE))
            .set(FRONT, json!({ "address": address("127.0.0.1:0") }))
            .set(APP, json!({ "address": address("unix:app.sock") }))
            .endpoints(APP_CLUSTER, &["unix:app.sock"])
            .endpoints(WEIR_CLUSTER, weirs)
            .filter("timeout: 30s")
    }

    /// The example of RLQS, which has no stand-in application.
    pub(crate) fn with_quotas_from(weirs: &[&str]) -> Config {
        let mut config = parse(QUOTA_TEMPLATE);
        // Puts weir's cluster where the demo has it.
        config["static_resources"]["clusters"]
            .as_array_mut()
            .unwrap()
            .insert(0, json!({ "name": "app" }));
        Config(config)
            .set(FRONT, json!({ "address": address("127.0.0.1:0") }))
            .endpoints(WEIR_CLUSTER, weirs)
    }

    /// Starts any configuration, in YAML or JSON. Requests go to its first listener, which may have
    /// port 0.
    #[track_caller]
    pub(crate) fn start(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut config = parse(config);
        config["admin"] = json!({ "address": address("127.0.0.1:0") });
        fs::write(folder.path().join("envoy.json"), config.to_string()).unwrap();
        let mut command = Command::new(program("envoy"));
        command.args([
            "-c",
            "envoy.json",
            "--admin-address-path",
            "admin",
            "--concurrency",
            "1",
        ]);
        command
            .args(["--disable-hot-restart", "--log-level", "warn"])
            .current_dir(&folder);
        command
            .stdin(Stdio::null())
            .stderr(File::create(folder.path().join("log")).unwrap());
        let process = Process::spawn(&mut command);
        let mut envoy = Self {
            front: String::new(),
            admin: String::new(),
            process,
            folder,
        };
        envoy.admin = eventually_some("Envoy has an admin address", || {
            assert_eq!(
                envoy.process.exit_status(),
                None,
                "Envoy ended at its start"
            );
            fs::read_to_string(envoy.folder.path().join("admin"))
                .ok()
                .filter(|address| !address.is_empty())
        });
        eventually("Envoy is ready", || envoy.admin("/ready").status == 200);
        let name = config
            .pointer(&format!("{FRONT}/name"))
            .and_then(Value::as_str)
            .expect("a named listener");
        let listeners = envoy.admin("/listeners").body;
        let front = listeners
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix("::"));
        envoy.front = front.expect("the listener is open").to_owned();
        envoy
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.front)
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        let add =
            |request: RequestBuilder, &(name, value): &(&str, &str)| request.header(name, value);
        http::send(
            headers
                .iter()
                .fold(http::build("GET", &self.url(path)), add),
        )
    }

    pub(crate) fn admin(&self, path: &str) -> Reply {
        http::get(&format!("http://{}{path}", self.admin))
    }

    /// A counter or gauge, such as `cluster.ratelimit.membership_healthy`; 0 until Envoy has made
    /// it.
    pub(crate) fn stat(&self, name: &str) -> u64 {
        let stats = self.admin(&format!("/stats?filter={name}")).body;
        stats
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
            .map_or(0, |n| n.parse().unwrap())
    }
}

impl Drop for Envoy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            eprintln!("---- the log of Envoy ----\n{log}");
        }
    }
}

#[track_caller]
fn parse(yaml: &str) -> Value {
    serde_saphyr::from_str(yaml).unwrap()
}

fn address(text: &str) -> Value {
    if let Some(path) = text.strip_prefix("unix:") {
        return json!({ "pipe": { "path": path } });
    }
    let (host, port) = text.rsplit_once(':').unwrap();
    json!({ "socket_address": { "address": host, "port_value": port.parse::<u16>().unwrap() } })
}
