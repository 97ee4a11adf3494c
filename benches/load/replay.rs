//! The section that times `weir replay` on a log as Istio writes it, a minute out of order.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::Options;

const CLIENTS: u32 = 10_000;
const RULES: &str = "domain: edge
descriptors:
  - key: remote_address
    ip_prefix: { v6: 64 }
    rate_limit: { unit: minute, requests_per_unit: 5 }
";

pub(crate) fn replay(options: &Options) {
    let folder = tempfile::tempdir().unwrap();
    let rules = folder.path().join("rules.yaml");
    let log = folder.path().join("access.log");
    fs::write(&rules, RULES).unwrap();
    write_log(&log, options.keys);
    let mib = fs::metadata(&log).unwrap().len() >> 20;
    println!(
        "\n### `weir replay` on {} lines, {mib} MiB, of {CLIENTS} clients\n",
        options.keys
    );
    println!("| Flags | Seconds | Lines a second |\n| --- | ---: | ---: |");
    for against in [false, true] {
        let mut command = Command::new(&options.weir);
        command.args([
            "replay",
            "--json",
            "--domain",
            "edge",
            "--descriptor",
            "remote_address=downstream_remote_address",
        ]);
        command.arg("--rules").arg(&rules).arg(&log);
        if against {
            command.arg("--against").arg(&rules);
        }
        let mut seconds: Vec<f64> = (0..options.rounds)
            .map(|_| time(&mut command, options.keys))
            .collect();
        seconds.sort_by(f64::total_cmp);
        let flags = if against { "`--against`" } else { "None" };
        let median = seconds[seconds.len() / 2];
        println!(
            "| {flags} | {median:.2} | {:.0} |",
            options.keys as f64 / median
        );
    }
}

fn time(command: &mut Command, lines: u64) -> f64 {
    let start = Instant::now();
    let output = command.output().unwrap();
    let seconds = start.elapsed().as_secs_f64();
    let report: serde_json::Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(report["calls"], lines);
    seconds
}

/// A thousand requests a second.
fn write_log(path: &Path, lines: u64) {
    let mut log = BufWriter::new(File::create(path).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for line in 0..lines {
        let duration = random.u64(..60_000);
        let start = jiff::Timestamp::from_millisecond((1_704_067_260_000 + line - duration) as i64)
            .unwrap();
        let client = std::net::Ipv4Addr::from_bits((11 << 24) + random.u32(..CLIENTS));
        let port = random.u16(1024..);
        let id = random.u128(..);
        writeln!(
            log,
            concat!(
                r#"{{"authority":"shop.example.com","bytes_received":0,"bytes_sent":1543,"#,
                r#""connection_termination_details":null,"#,
                r#""downstream_local_address":"10.4.1.7:8443","#,
                r#""downstream_remote_address":"{}:{}","#,
                r#""duration":{},"method":"GET","path":"/orders/{}?page=2","#,
                r#""protocol":"HTTP/2","request_id":"{:032x}","#,
                r#""requested_server_name":"shop.example.com","#,
                r#""response_code":200,"response_code_details":"via_upstream","#,
                r#""response_flags":"-","#,
                r#""route_name":"orders","start_time":"{:.3}","#,
                r#""upstream_cluster":"outbound|80||orders.shop.svc","#,
                r#""upstream_host":"10.4.2.19:8080","upstream_local_address":"10.4.1.7:51234","#,
                r#""upstream_service_time":"12","upstream_transport_failure_reason":null,"#,
                r#""user_agent":"Mozilla/5.0 (X11; Linux x86_64) Firefox/128.0","#,
                r#""x_forwarded_for":"{}"}}"#,
            ),
            client, port, duration, line, id, start, client
        )
        .unwrap();
    }
    log.flush().unwrap();
}
