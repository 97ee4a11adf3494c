//! Many RLQS streams, each reporting all its buckets every 5 s as Envoy does.

use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::future::join_all;
use prost::Message;
use tokio::net::TcpStream;

use crate::Options;
use crate::quota::{QuotaResponse, Report, STREAM_QUOTAS, usage};
use crate::service::{Service, Store, cpu_us};
use crate::workload::{DOMAIN, SPREAD};

const STREAMS: u32 = 100;
const BUCKETS_EACH: u32 = 1000;
const INTERVAL: Duration = Duration::from_secs(5);

pub(crate) fn quotas(options: &Options) {
    println!(
        "\n### RLQS: {} buckets from {STREAMS} streams\n",
        STREAMS * BUCKETS_EACH
    );
    println!(
        "| Store | Slowest answer ms | Service CPU % | Store CPU % | MiB |\n| --- |{}",
        " ---: |".repeat(4)
    );
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    for (name, store) in [("Redis", Store::redis()), ("memory", Store::Memory)] {
        let service = Service::weir(options, name, store, &SPREAD.rules(None));
        let cpu = || {
            [
                cpu_us(&service.process),
                service.store.processes().into_iter().map(cpu_us).sum(),
            ]
        };
        let before = cpu();
        let start = Instant::now();
        let proxies =
            (0..STREAMS).map(|index| proxy(service.ports.grpc, index, options.rounds.into()));
        let (slowest, _streams): (Vec<_>, Vec<_>) =
            runtime.block_on(join_all(proxies)).into_iter().unzip();
        let after = cpu();
        let elapsed = start.elapsed().as_secs_f64();
        let [own, store] = [0, 1].map(|part| (after[part] - before[part]) / 1e4 / elapsed);
        let slowest = slowest.iter().max().unwrap().as_secs_f64() * 1e3;
        println!(
            "| {name} | {slowest:.0} | {own:.0} | {store:.0} | {:.1} |",
            service.resident_mib()
        );
        assert_eq!(
            service.metric("weir_quota_buckets"),
            f64::from(STREAMS * BUCKETS_EACH)
        );
        assert_eq!(service.metric("weir_policy_decisions_total"), 0.0);
    }
}

/// Gives the longest that a whole answer took, and what keeps the stream open.
async fn proxy(port: u16, index: u32, reports: u32) -> (Duration, impl Sized) {
    let socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (mut sender, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let head = ::http::Request::post(format!("http://localhost{STREAM_QUOTAS}"))
        .header("content-type", "application/grpc");
    let (response, mut stream) = sender.send_request(head.body(()).unwrap(), false).unwrap();
    let mut replies = response.await.unwrap().into_body();

    let usages =
        (0..BUCKETS_EACH).map(|bucket| usage(&[("user", format!("u{index}-{bucket}"))], 5, 0));
    let report = Report {
        domain: DOMAIN.into(),
        usages: usages.collect(),
    };
    let mut framed = vec![0];
    framed.put_u32(report.encoded_len() as u32);
    report.encode(&mut framed).unwrap();
    let framed = Bytes::from(framed);
    let mut slowest = Duration::ZERO;
    let mut unread = BytesMut::new();
    let first = tokio::time::Instant::now() + INTERVAL * index / STREAMS;
    for number in 0..reports {
        tokio::time::sleep_until(first + INTERVAL * number).await;
        let sent = Instant::now();
        let mut assigned = 0;
        stream.send_data(framed.clone(), false).unwrap();
        while assigned < BUCKETS_EACH as usize {
            let chunk = replies.data().await.expect("the stream goes on").unwrap();
            replies
                .flow_control()
                .release_capacity(chunk.len())
                .unwrap();
            unread.extend(chunk);
            while let Some(&[_, length @ ..]) = unread.first_chunk::<5>()
                && let Some(message) = unread.get(5..5 + u32::from_be_bytes(length) as usize)
            {
                let actions = QuotaResponse::decode(message).unwrap().actions.into_iter();
                assigned += actions
                    .filter_map(|action| action.assignment?.strategy.bucket)
                    .count();
                unread.advance(5 + message.len());
            }
        }
        slowest = slowest.max(sent.elapsed());
    }
    (slowest, (stream, replies))
}
