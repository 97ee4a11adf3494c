//! What other programs expect of a rate limit service: gRPC clients, probes, DogStatsD, Helm and older proxies.

use std::net::UdpSocket;

use nix::sys::signal::Signal;

use super::{GoLaunch, RULES, shop, shop_on};
use crate::servers::Redis;
use crate::support::http;
use crate::support::wait::{PATIENCE, eventually};
use crate::support::weir::{Weir, run};
use crate::support::wire::*;

#[test]
fn calendar_months_cover_a_requests_own_limit() {
    let redis = Redis::start();
    let weir = shop_on(&redis).variables("USE_CALENDAR_MONTH_RATE_LIMIT=true").start();
    weir.client().hit("shop", descriptor("plan", "a").overridden(5, MONTH));
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "*plan*"]), ["weir:1:fw:1mo:shop|plan=a"]);
}

#[test]
fn only_the_named_grpc_health_follows_redis() {
    let mut redis = Redis::start();
    let weir = shop_on(&redis).variables("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION=true").start();
    eventually("Redis makes it healthy", || weir.client().serving("ratelimit").unwrap());
    redis.process.kill();
    eventually("losing Redis makes it unhealthy", || !weir.client().serving("ratelimit").unwrap());
    assert!(weir.client().serving("").unwrap());
}

#[test]
fn dogstatsd_gets_the_agents_tags_and_the_refunds() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let variables = "WEIR_STORE=memory:// STATSD_HOST=127.0.0.1 USE_DOG_STATSD=true STATS_FLUSH_INTERVAL=1h
        DD_ENV=prod DD_SERVICE=limiter DD_VERSION=1.2.3 DD_ENTITY_ID=pod-1";
    let weir = shop().variables(variables).env("STATSD_PORT", server.local_addr().unwrap().port().to_string()).start();
    weir.client().hit("shop", descriptor("user", "ann").refund(4));
    let stat = "ratelimit.service.rate_limit.shop.user.total_negative_hits";
    assert!(http::get(&weir.admin_url("/stats")).body.contains(&format!("{stat}: 4\n")));
    weir.signal(Signal::SIGINT);

    let mut packet = [0; 2000];
    let length = server.recv(&mut packet).unwrap();
    let text = String::from_utf8_lossy(&packet[..length]);
    let line = format!("{stat}:4|c|#dd.internal.entity_id:pod-1,env:prod,service:limiter,version:1.2.3\n");
    assert!(text.contains(&line) && !text.contains("total_hits"), "{text}");
}

#[test]
fn an_empty_variable_is_unset_unless_it_is_for_a_secret() {
    let help = String::from_utf8(run(["serve", "--help"]).stdout).unwrap();
    let names = help.split(|c: char| !c.is_ascii_uppercase() && c != '_').filter(|word| word.starts_with("WEIR_"));
    let is_secret = |name: &&str| name.contains("TOKEN") || name.contains("PASSWORD");
    let (secrets, others): (Vec<&str>, Vec<&str>) = names.partition(is_secret);
    assert!(secrets.len() >= 5 && others.len() > 40, "{secrets:?} {others:?}");

    let listeners = ["--grpc-addr", "127.0.0.1:0", "--http-addr", "127.0.0.1:0", "--admin-addr", "127.0.0.1:0"];
    let redis = Redis::start();
    for launch in [Weir::command(&[&["serve"][..], &listeners].concat()), shop_on(&redis)] {
        others.iter().fold(launch, |launch, name| launch.env(name, "")).start();
    }
    for name in secrets {
        for launch in [Weir::serve(RULES), shop_on(&redis)] {
            let log = launch.env(name, "").refused();
            assert!(log.contains("is empty") || log.contains("a value is required"), "{name}: {log}");
        }
    }
}
