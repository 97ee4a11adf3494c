//! What other programs expect of a rate limit service: gRPC clients, probes, DogStatsD, Helm and
//! older proxies.

use std::io::Write;
use std::net::UdpSocket;

use flate2::write::GzEncoder;
use nix::sys::signal::Signal;
use prost::Message;
use tonic::Code;

use super::{GoLaunch, RULES, shop, shop_on};
use crate::servers::Redis;
use crate::support::grpc::SHOULD_RATE_LIMIT;
use crate::support::http;
use crate::support::wait::{TEST_TIMEOUT, eventually};
use crate::support::weir::{Weir, run};
use crate::support::wire::*;

#[test]
fn a_gzip_call_is_inflated_up_to_the_size_limit() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client().with_header("grpc-encoding", "gzip");
    let pack = |user: &str| {
        let mut packer = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer
            .write_all(&request("shop", [descriptor("user", user)]).encode_to_vec())
            .unwrap();
        packer.finish().unwrap()
    };
    let start = |packed: &[u8], ends: bool| {
        let mut call = client.open(SHOULD_RATE_LIMIT).unwrap();
        call.write(
            [&[1][..], &(packed.len() as u32).to_be_bytes(), packed]
                .concat()
                .into(),
            ends,
        );
        call
    };
    assert_eq!(
        [(); 3].map(|()| start(&pack("ann"), true).answer().unwrap().allowed()),
        [true, true, false]
    );
    assert_eq!(
        start(&pack(&"x".repeat(5 << 20)), true)
            .answer()
            .unwrap_err()
            .code(),
        Code::ResourceExhausted
    );

    // An unfinished call counts against its connection's 32 MiB with its inflated size.
    let large = pack(&"x".repeat(3 << 20));
    let mut unfinished = Vec::from([(); 12].map(|()| start(&large, false)));
    eventually("some are refused", || {
        weir.metric("weir_dropped_calls_total", &[("cause", "unfinished")]) >= 2.0
    });
    for call in &mut unfinished {
        call.write(Vec::new().into(), true);
    }
    let mut codes = unfinished
        .into_iter()
        .filter_map(|call| Some(call.answer().err()?.code()));
    assert!(codes.any(|code| code == Code::ResourceExhausted));
}

#[test]
fn an_older_name_of_the_service_is_logged_once_and_counted() {
    let weir = Weir::serve(RULES).start();
    let method = "/pb.lyft.ratelimit.RateLimitService/ShouldRateLimit";
    for _ in 0..3 {
        let answer = weir
            .client()
            .send_to(method, &request("shop", [descriptor("user", "ann")]))
            .unwrap()
            .answer();
        assert_eq!(answer.unwrap_err().code(), Code::Unimplemented);
    }
    assert!(weir.client().serving("").unwrap());
    assert_eq!(weir.metric("weir_unknown_method_calls_total", &[]), 3.0);
    let logs = weir.logs();
    assert_eq!(
        logs.lines()
            .filter(|line| line.contains("WARN") && line.contains(method))
            .count(),
        1,
        "{logs}"
    );
}

#[test]
fn calendar_months_cover_a_requests_own_limit() {
    let redis = Redis::start();
    let weir = shop_on(&redis)
        .variables("USE_CALENDAR_MONTH_RATE_LIMIT=true")
        .start();
    weir.client()
        .hit("shop", descriptor("plan", "a").overridden(5, MONTH));
    assert_eq!(
        redis.query::<Vec<String>>(&["KEYS", "*plan*"]),
        ["weir:1:fw:1mo:shop|plan=a"]
    );
}

#[test]
fn only_the_named_grpc_health_follows_redis() {
    let mut redis = Redis::start();
    let weir = shop_on(&redis)
        .variables("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION=true")
        .start();
    eventually("Redis makes it healthy", || {
        weir.client().serving("ratelimit").unwrap()
    });
    redis.process.kill();
    eventually("losing Redis makes it unhealthy", || {
        !weir.client().serving("ratelimit").unwrap()
    });
    assert!(weir.client().serving("").unwrap());
}

#[test]
fn dogstatsd_gets_the_agents_tags_and_the_refunds() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    server.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let variables =
        "WEIR_STORE=memory:// STATSD_HOST=127.0.0.1 USE_DOG_STATSD=true STATS_FLUSH_INTERVAL=1h
        DD_ENV=prod DD_SERVICE=limiter DD_VERSION=1.2.3 DD_ENTITY_ID=pod-1";
    let weir = shop()
        .variables(variables)
        .env(
            "STATSD_PORT",
            server.local_addr().unwrap().port().to_string(),
        )
        .start();
    weir.client()
        .hit("shop", descriptor("user", "ann").refund(4));
    let stat = "ratelimit.service.rate_limit.shop.user.total_negative_hits";
    assert!(
        http::get(&weir.admin_url("/stats"))
            .body
            .contains(&format!("{stat}: 4\n"))
    );
    weir.signal(Signal::SIGINT);

    let mut packet = [0; 2000];
    let length = server.recv(&mut packet).unwrap();
    let text = String::from_utf8_lossy(&packet[..length]);
    let line =
        format!("{stat}:4|c|#dd.internal.entity_id:pod-1,env:prod,service:limiter,version:1.2.3\n");
    assert!(
        text.contains(&line) && !text.contains("total_hits"),
        "{text}"
    );
}

#[test]
fn an_empty_variable_is_unset_unless_it_is_for_a_secret() {
    let help = String::from_utf8(run(["serve", "--help"]).stdout).unwrap();
    let names = help
        .split(|c: char| !c.is_ascii_uppercase() && c != '_')
        .filter(|word| word.starts_with("WEIR_"));
    let is_secret = |name: &&str| name.contains("TOKEN") || name.contains("PASSWORD");
    let (secrets, others): (Vec<&str>, Vec<&str>) = names.partition(is_secret);
    assert!(
        secrets.len() >= 5 && others.len() > 40,
        "{secrets:?} {others:?}"
    );

    let listeners = [
        "--grpc-addr",
        "127.0.0.1:0",
        "--http-addr",
        "127.0.0.1:0",
        "--admin-addr",
        "127.0.0.1:0",
    ];
    let redis = Redis::start();
    for launch in [
        Weir::command(&[&["serve"][..], &listeners].concat()),
        shop_on(&redis),
    ] {
        others
            .iter()
            .fold(launch, |launch, name| launch.env(name, ""))
            .start();
    }
    for name in secrets {
        for launch in [Weir::serve(RULES), shop_on(&redis)] {
            let log = launch.env(name, "").refused();
            assert!(
                log.contains("is empty") || log.contains("a value is required"),
                "{name}: {log}"
            );
        }
    }
}
