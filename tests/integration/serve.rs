//! Health checks, draining and restarts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGINT, SIGTERM};
use tonic::Code;

use crate::servers::{Redis, free_port};
use crate::support::envoy::Envoy;
use crate::support::grpc::Client;
use crate::support::load::Load;
use crate::support::wait::eventually;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::{Request, descriptor, request};

const LIMIT: usize = 1_000_000;

fn serve_with_defaults(redis: &Redis) -> Launch {
    let rule =
        format!("{{ key: api_key, rate_limit: {{ unit: year, requests_per_unit: {LIMIT} }} }}");
    Weir::serve(&format!("domain: demo\ndescriptors: [{rule}]")).store(&redis.url())
}

fn serve(redis: &Redis) -> Launch {
    serve_with_defaults(redis).flag("--on-store-failure", "error")
}

fn hit() -> Request {
    request("demo", [descriptor("api_key", "alice")])
}

fn hits_counted(redis: &Redis) -> usize {
    let weir = serve(redis).start();
    LIMIT
        - weir
            .client()
            .hit("demo", descriptor("api_key", "alice").cost(0))
            .verdict()
            .1 as usize
}

/// The two gRPC names, then `/healthcheck`.
fn health(weir: &Weir) -> [bool; 3] {
    let client = weir.client();
    [
        client.serving("").unwrap(),
        client.serving("ratelimit").unwrap(),
        weir.get("/healthcheck").status == 200,
    ]
}

#[test]
fn a_replica_that_has_never_reached_its_store_is_live_and_answers_but_is_not_ready() {
    let mut away = Redis::start();
    away.process.kill();
    let locked = Redis::start_with("redis-server", &["--requirepass", "sesame"]);
    let unreadable = Redis::start();
    unreadable.run(&["ACL", "SETUSER", "default", "-getrange"]);
    let start = |redis: &Redis| serve_with_defaults(redis).start();
    let fleet = [&away, &locked, &unreadable].map(start);
    for (weir, cause) in fleet.iter().zip(["store", "store", "overrides"]) {
        eventually(cause, || weir.get("/healthcheck").body.contains(cause));
        assert_eq!(health(weir), [false; 3]);
        assert_eq!(weir.get("/live").status, 200);
        assert!(weir.client().call(&hit()).unwrap().allowed());
    }

    away.restart();
    unreadable.run(&["ACL", "SETUSER", "default", "+getrange"]);
    for weir in [&fleet[0], &fleet[2]] {
        eventually("it is ready", || health(weir) == [true; 3]);
    }
    assert_eq!(health(&fleet[1]), [false; 3]);
}

#[test]
fn once_ready_health_checks_ignore_the_store_and_health_reports_it() {
    let mut redis = Redis::start();
    let weir = serve(&redis).start();
    eventually("it is ready", || health(&weir) == [true; 3]);
    assert_eq!(
        weir.client().serving("other").unwrap_err().code(),
        Code::NotFound
    );
    let report = weir.get("/health");
    assert_eq!(
        (report.status, &report.json()["status"]),
        (200, &"ok".into())
    );

    redis.process.kill();
    eventually("/health fails, with no call to prompt it", || {
        weir.get("/health").status == 503
    });
    let report = weir.get("/health").json();
    assert_eq!(
        (&report["status"], &report["nodes"][0]["up"]),
        (&"down".into(), &false.into())
    );
    assert_eq!(report["nodes"][0]["address"], redis.address());
    assert!(report["nodes"][0]["error"].is_string(), "{report}");
    assert_eq!(health(&weir), [true; 3]);

    redis.restart();
    eventually("/health passes again", || weir.get("/health").status == 200);
}

#[test]
fn a_fresh_process_answers_its_first_calls_from_the_store() {
    let redis = Redis::start();
    let weir = serve(&redis).flag("--workers", "4").start();
    for client in [(); 8].map(|()| weir.client()) {
        assert!(client.call(&hit()).unwrap().allowed());
    }
    assert_eq!(hits_counted(&redis), 8);
}

#[test]
fn sigterm_fails_health_checks_and_keeps_answering() {
    let redis = Redis::start();
    let weir = serve(&redis).flag("--drain", "10m").start();
    let established = weir.client();
    weir.signal(SIGTERM);
    eventually("health checks fail", || health(&weir) == [false; 3]);
    assert_eq!(weir.get("/live").status, 200);
    for client in [established, weir.client()] {
        assert!(client.call(&hit()).unwrap().allowed());
    }
}

#[test]
fn ctrl_c_does_not_wait_for_the_drain() {
    let redis = Redis::start();
    let mut weir = serve(&redis).flag("--drain", "10m").start();
    let idle = weir.client();
    assert!(idle.serving("").unwrap());
    weir.signal(SIGINT);
    assert!(weir.wait().success());
}

#[test]
fn sigterm_under_load_answers_every_call_that_it_took() {
    let redis = Redis::start();
    let mut weir = serve(&redis).flag("--drain", "1s").start();
    let client = weir.client();
    let load = Load::start(8, move |_| {
        client.call(&hit()).map_err(|status| status.code())
    });
    load.run(50);
    let closing = Instant::now() + Duration::from_secs(1);
    weir.signal(SIGTERM);
    assert!(weir.wait().success());

    // The load goes on after weir has closed the connection. Only those calls may fail, and none of
    // them counted.
    let (answered, failed): (Vec<_>, Vec<_>) = load
        .stop()
        .into_iter()
        .partition(|call| call.outcome.is_ok());
    for call in failed {
        assert!(
            call.answered >= closing && call.outcome == Err(Code::Unknown),
            "{call:?}"
        );
    }
    assert_eq!(hits_counted(&redis), answered.len());
}

#[test]
fn a_call_in_flight_at_the_end_of_the_drain_is_answered() {
    let redis = Redis::start();
    let mut weir = serve(&redis).flag("--drain", "0s").start();
    let client = weir.client();
    redis.process.freeze();
    let waiting = client.send(&hit()).unwrap();
    assert!(
        client.serving("").unwrap(),
        "weir has read the call before this one"
    );
    weir.signal(SIGTERM);
    eventually("the listener closes", || {
        Client::try_connect(&weir.grpc).is_err()
    });
    redis.process.thaw();
    assert!(waiting.answer().unwrap().allowed());
    assert!(weir.wait().success());
}

#[test]
fn a_rolling_restart_behind_envoy_fails_no_request() {
    let redis = Redis::start();
    let addresses = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let start = |address| serve(&redis).flag("--grpc-addr", address).start();
    let mut replicas = addresses.each_ref().map(start);
    let checks = "health_checks: [{ grpc_health_check: {}, timeout: 10s, interval: 0.1s, \
        no_traffic_interval: 0.1s, \
                  unhealthy_threshold: 1, healthy_threshold: 1 }]";
    let envoy = Arc::new(
        Envoy::in_front_of(&[&addresses[0], &addresses[1]])
            .cluster(checks)
            .start(),
    );
    let healthy = || envoy.stat("cluster.ratelimit.membership_healthy");
    eventually("Envoy has both replicas", || healthy() == 2);

    let load = Load::start(4, {
        let envoy = envoy.clone();
        move |_| envoy.get("/", &[("x-api-key", "alice")]).status
    });
    for (replica, address) in replicas.iter_mut().zip(&addresses) {
        load.run(40);
        replica.signal(SIGTERM);
        assert!(replica.wait().success());
        *replica = start(address);
        eventually("Envoy calls the new replica", || {
            replica.metric("weir_calls_total", &[]) > 0.0
        });
    }
    load.run(40);
    let requests = load.stop();
    assert_eq!(
        requests
            .iter()
            .filter(|request| request.outcome != 200)
            .count(),
        0,
        "of {}",
        requests.len()
    );
    assert_eq!(hits_counted(&redis), requests.len());
}
