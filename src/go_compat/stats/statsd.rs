//! Sends what has been counted since the last flush to statsd, from a thread of its own.
//!
//! Counts wait while no connection can be made. Once sending has begun they are never sent again.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::oneshot;

use super::mapper::StatKind;
use super::settings::{StatsSettings, StatsdProtocol};
use super::{RESPONSE_TIME, Stats, plain, tag_suffix};
use crate::metrics::Metrics;

const TIMEOUT: Duration = Duration::from_secs(2);
/// Fits an Ethernet frame.
const PACKET_BYTES: usize = 1432;
/// Beyond this many calls in one flush, their timings are sampled.
const MAX_TIMINGS: u64 = 1024;

/// The variables that Datadog's clients turn into tags, and those tags.
const DATADOG_TAGS: [(&str, &str); 4] = [
    ("DD_ENTITY_ID", "dd.internal.entity_id"),
    ("DD_ENV", "env"),
    ("DD_SERVICE", "service"),
    ("DD_VERSION", "version"),
];

pub(crate) struct Statsd {
    stop: mpsc::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

impl Statsd {
    pub(crate) fn start(
        metrics: Arc<Metrics>,
        settings: &StatsSettings,
    ) -> io::Result<Option<Self>> {
        let Some(address) = settings.statsd_addr.clone() else {
            return Ok(None);
        };
        let mut sink = Flusher::new(metrics, settings);
        let ((stop, stopping), (done, stopped)) = (mpsc::channel(), oneshot::channel());
        std::thread::Builder::new()
            .name("statsd".into())
            .spawn(move || {
                let (mut running, mut failing) = (true, false);
                while running {
                    running = stopping.recv_timeout(sink.settings.statsd_interval)
                        == Err(RecvTimeoutError::Timeout);
                    let result = sink.flush(&address);
                    if let (Err(error), false) = (&result, failing) {
                        tracing::warn!(%error, address, "cannot send to statsd");
                    }
                    failing = result.is_err();
                }
                _ = done.send(());
            })?;
        Ok(Some(Self { stop, stopped }))
    }

    /// Flushes a last time.
    pub(crate) async fn stop(self) {
        drop(self.stop);
        _ = tokio::time::timeout(TIMEOUT, self.stopped).await;
    }
}

struct Flusher {
    stats: Stats,
    settings: StatsSettings,
    tags: String,
    datadog_tags: Vec<(&'static str, String)>,
    sent: BTreeMap<String, u64>,
    /// The calls in each bucket of the histogram that have been reported.
    timed: Vec<u64>,
}

impl Flusher {
    fn new(metrics: Arc<Metrics>, settings: &StatsSettings) -> Self {
        let (stats, tags) = (
            Stats::new(metrics, settings.local_cache),
            tag_suffix(settings),
        );
        let tag = |&(variable, tag)| {
            Some((
                tag,
                std::env::var::<&str>(variable)
                    .ok()
                    .filter(|value| !value.is_empty())?,
            ))
        };
        let datadog_tags = DATADOG_TAGS.iter().filter_map(tag).collect();
        Self {
            stats,
            settings: settings.clone(),
            tags,
            datadog_tags,
            sent: BTreeMap::new(),
            timed: Vec::new(),
        }
    }

    /// A connection for each flush follows DNS, and never writes into one that the server has closed.
    fn flush(&mut self, address: &str) -> io::Result<()> {
        let mut addresses: Vec<_> = address.to_socket_addrs()?.collect();
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let first = *addresses.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
        if self.settings.statsd_protocol == StatsdProtocol::Tcp {
            let connect = |address| TcpStream::connect_timeout(address, TIMEOUT);
            let mut stream = addresses[1..].iter().fold(connect(&first), |tried, next| {
                tried.or_else(|_| connect(next))
            })?;
            stream.set_write_timeout(Some(TIMEOUT))?;
            return stream.write_all(self.take_lines().concat().as_bytes());
        }
        let any = if first.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
        let (mut packet, mut lines) = (String::new(), self.take_lines().into_iter().peekable());
        while let Some(line) = lines.next() {
            packet += &line;
            if lines
                .peek()
                .is_none_or(|next| packet.len() + next.len() > PACKET_BYTES)
            {
                socket.send_to(std::mem::take(&mut packet).as_bytes(), first)?;
            }
        }
        Ok(())
    }

    fn take_lines(&mut self) -> Vec<String> {
        let counters = self.stats.counters();
        let increases = counters.iter().filter_map(|(stat, &total)| {
            // A rule that went and came back counts from 0.
            let increase = self
                .sent
                .get(stat)
                .and_then(|&sent| total.checked_sub(sent))
                .unwrap_or(total);
            (increase > 0).then(|| self.line(stat, StatKind::Counter, &format!("{increase}|c")))
        });
        let mut lines: Vec<_> = increases.collect();
        self.sent = counters;
        for (value, times) in self.take_timings() {
            lines.extend(std::iter::repeat_n(
                self.line(RESPONSE_TIME, StatKind::Timer, &value),
                times,
            ));
        }
        lines
    }

    /// A call is reported as the middle of its bucket. The sample rate is a power of two, which a server
    /// inverts exactly, and what it leaves over waits for the next flush.
    fn take_timings(&mut self) -> Vec<(String, usize)> {
        let mut histogram = self.stats.response_times();
        histogram.buckets.push((
            histogram.buckets.last().map_or(0.0, |last| last.0),
            histogram.count,
        ));
        self.timed.resize(histogram.buckets.len(), 0);
        let every = (histogram.count - self.timed.iter().sum::<u64>())
            .div_ceil(MAX_TIMINGS)
            .next_power_of_two();
        let rate = if every == 1 {
            String::new()
        } else {
            format!("|@{}", 1.0 / every as f64)
        };
        let mut below = (0.0, 0);
        let timings =
            histogram
                .buckets
                .iter()
                .zip(&mut self.timed)
                .map(|(&(bound, count), timed)| {
                    let (lower_bound, lower_count) = std::mem::replace(&mut below, (bound, count));
                    let times = (count - lower_count - *timed) / every;
                    *timed += times * every;
                    (
                        format!("{:.3}|ms{rate}", (lower_bound + bound) * 500.0),
                        times as usize,
                    )
                });
        timings.collect()
    }

    fn line(&self, stat: &str, kind: StatKind, value: &str) -> String {
        if self.settings.statsd_protocol != StatsdProtocol::Dogstatsd {
            return format!("{stat}{}:{value}\n", self.tags);
        }
        let mapped = self.settings.mogrifiers.map(stat, kind);
        let (name, labels) = mapped.map_or((stat.into(), Vec::new()), |mapped| {
            (mapped.name, mapped.labels)
        });
        let fixed = self
            .settings
            .stats_tag
            .iter()
            .map(|(key, value)| (key.as_str(), plain(value, &['.', ':'])));
        let tags = self
            .datadog_tags
            .iter()
            .cloned()
            .chain(fixed)
            .chain(labels)
            .map(|(key, value)| plain(&format!("{key}:{value}"), &[',', '|']));
        let tags = tags.collect::<Vec<_>>().join(",");
        format!(
            "{}:{value}{}{tags}\n",
            plain(&name, &[':', '|']),
            if tags.is_empty() { "" } else { "|#" }
        )
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;
    use crate::metrics::CallCode;

    #[test]
    fn many_timings_are_sampled_and_none_is_lost() {
        let matches =
            StatsSettings::augment_args(clap::Command::new("weir")).get_matches_from(["weir"]);
        let metrics = Arc::<Metrics>::default();
        let mut sink = Flusher::new(
            metrics.clone(),
            &StatsSettings::from_arg_matches(&matches).unwrap(),
        );
        let worker = metrics.add_worker();
        (0..4003).for_each(|_| worker.record_call(CallCode::Ok, Duration::from_millis(7)));
        worker.record_call(CallCode::Ok, Duration::from_secs(60));

        let mut next = || {
            Vec::from_iter(
                sink.take_timings()
                    .into_iter()
                    .filter(|&(_, times)| times > 0),
            )
        };
        assert_eq!(next(), [("7.500|ms|@0.25".into(), 1000)]);
        assert_eq!(next(), [("7.500|ms".into(), 3), ("10000.000|ms".into(), 1)]);
        assert_eq!(next(), []);
    }
}
