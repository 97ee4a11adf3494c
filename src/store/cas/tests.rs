//! What a black-box test cannot arrange or see. The rest is in tests/integration/store.

#[cfg(feature = "mongodb")]
mod on_mongodb;

use std::io::{self, Read, Write as _};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use parking_lot::Mutex;
use tokio::runtime::Builder;
use tokio::time::Instant;

use super::*;
use crate::model::{Counted, KeyFormat, Millis, RateOp};
use crate::servers::{self, Cluster, Redis};
use crate::store;
use crate::store::StoreSettings;
use crate::store::contract::generate::{allowance, charge, meter, take};
use crate::store::contract::{START, holds};

const LONG_TIMEOUT: Duration = Duration::from_secs(60);

fn open(url: &str, timeout: Duration) -> Items {
    store::items(&StoreSettings {
        url: url.parse().unwrap(),
        timeout,
        ..StoreSettings::default()
    })
    .unwrap()
}

fn key(algorithm: Algorithm) -> Key {
    KeyFormat::default().key(
        meter(algorithm, 60),
        b"shop",
        [(&b"user"[..], Counted::Value(b"alice"))],
    )
}

fn put(value: &[u8]) -> Write {
    Write::Put {
        value: value.into(),
        lifetime: None,
    }
}

async fn write(items: &Items, key: &str, write: Write) -> Result<(), StoreError> {
    items.update(key, |_| Ok((write.clone(), ()))).await
}

/// Whether it was admitted, and what is then used of `limit`.
async fn apply(
    store: &CasStore,
    key: &Key,
    op: RateOp,
    limit: u64,
) -> Result<(bool, u64), StoreError> {
    let replies = store.apply(key, &[Op::Rate(allowance(limit), op)]).await?;
    let verdict = replies[0].verdict().unwrap();
    Ok((verdict.admitted, verdict.used))
}

/// Each kind of write loses to each kind of rival that comes between it and its read, and is then
/// made afresh.
async fn a_write_that_loses_a_race_is_made_again(url: &str) {
    let items = open(url, LONG_TIMEOUT);
    let rival = |writes: &[Write]| {
        let work = async {
            let items = open(url, LONG_TIMEOUT);
            for each in writes {
                write(&items, "raced", each.clone()).await.unwrap();
            }
        };
        let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| _ = scope.spawn(|| runtime().block_on(work)));
    };
    let old = Some(&b"old"[..]);
    let new = Some(&b"new"[..]);
    for (before, rivals, after, ours) in [
        (None, vec![put(b"new")], new, Some(&b"ours"[..])),
        (old, vec![put(b"new")], new, Some(b"ours")),
        (old, vec![Write::Delete], None, Some(b"ours")),
        (old, vec![Write::Delete, put(b"new")], new, Some(b"ours")),
        (old, vec![put(b"new")], new, None),
    ] {
        write(&items, "raced", before.map_or(Write::Delete, put))
            .await
            .unwrap();
        let mut seen = Vec::new();
        let update = items.update("raced", |found| {
            if seen.is_empty() {
                rival(&rivals);
            }
            seen.push(found.value.map(<[u8]>::to_vec));
            Ok((ours.map_or(Write::Delete, put), ()))
        });
        update.await.unwrap();
        assert_eq!(seen, [before, after].map(|value| value.map(<[u8]>::to_vec)));
        assert_eq!(items.read("raced").await.unwrap().as_deref(), ours);
    }
}

/// Bytes as format version 1 wrote them must be read by every later release. Others fail their key
/// until a reset.
async fn stored_values_are_read_by_their_version(url: &str) {
    let store = CasStore::new(open(url, LONG_TIMEOUT), Clock::manual(START));
    let value = |version, words: &[u64]| {
        put(&[version]
            .into_iter()
            .chain(words.iter().flat_map(|word| word.to_le_bytes()))
            .collect::<Vec<_>>())
    };
    for (algorithm, words) in [
        (Algorithm::FixedWindow, &[3, START + 60_000][..]),
        (Algorithm::SlidingLog, &[START - 1, 1, START, 2]),
        (Algorithm::SlidingCounter, &[START, 1, 2]),
        (Algorithm::TokenBucket, &[2, 30_000, START, START + 15_000]),
    ] {
        let key = key(algorithm);
        write(&store.items, key.as_str(), value(1, words))
            .await
            .unwrap();
        assert_eq!(
            apply(&store, &key, take(1), 10).await,
            Ok((true, 4)),
            "{algorithm:?}"
        );
        for foreign in [value(2, words), value(1, &[7]), put(b"")] {
            write(&store.items, key.as_str(), foreign).await.unwrap();
            assert_eq!(apply(&store, &key, take(1), 10).await, Err(foreign_value()));
        }
        apply(&store, &key, RateOp::Reset, 10).await.unwrap();
        assert_eq!(store.items.read(key.as_str()).await, Ok(None));
    }
}

/// Stands in front of the server at `url`. Of the commands that hold `mark`, it counts all, and
/// hangs up in place of passing on the reply to the first.
fn relay(url: &str, mark: &'static [u8]) -> (String, Arc<AtomicUsize>) {
    let server = url.split(['/', '?']).nth(2).unwrap().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let marked = Arc::<AtomicUsize>::default();
    let relayed = (
        url.replace(&server, &listener.local_addr().unwrap().to_string()),
        marked.clone(),
    );
    let carry = move |client: TcpStream| {
        let server = TcpStream::connect(&server)?;
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &server, &mut &client));
            let mut bytes = [0; 1 << 16];
            while let length @ 1.. = (&client).read(&mut bytes).unwrap_or(0) {
                if bytes[..length].windows(mark.len()).any(|part| part == mark)
                    && marked.fetch_add(1, SeqCst) == 0
                {
                    client.shutdown(Shutdown::Both)?;
                }
                (&server).write_all(&bytes[..length])?;
            }
            server.shutdown(Shutdown::Write)
        })
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let carry = carry.clone();
            thread::spawn(move || carry(client));
        }
    });
    relayed
}

/// The connection breaks after the write, with nearly all of the timeout left in which to repeat
/// it.
async fn a_write_whose_reply_is_lost_is_not_sent_again(url: &str) {
    let (url, writes) = relay(url, b"just once");
    let outcome = write(&open(&url, LONG_TIMEOUT), "cut", put(b"just once")).await;
    assert!(
        matches!(outcome, Err(StoreError::PerhapsApplied(_))),
        "{outcome:?}"
    );
    assert_eq!(writes.load(SeqCst), 1);
}

/// The server freezes between the read and the write.
async fn an_unanswered_write_is_in_doubt_and_an_unanswered_read_is_not(
    url: &str,
    server: &servers::Process,
) {
    let items = open(url, Duration::from_secs(3));
    while items.read("frozen").await.is_err() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let update = items.update("frozen", |_| {
        server.freeze();
        // The signal takes a moment to stop every thread.
        std::thread::sleep(Duration::from_millis(300));
        Ok((put(b"once"), ()))
    });
    let outcome = update.await;
    let read = items.read("frozen").await;
    server.thaw();
    assert!(
        matches!(outcome, Err(StoreError::PerhapsApplied(_))),
        "{outcome:?}"
    );
    assert!(matches!(read, Err(StoreError::NotApplied(_))), "{read:?}");
}

fn all_holds(url: &str, server: &servers::Process) {
    holds(url);
    Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(async {
            a_write_that_loses_a_race_is_made_again(url).await;
            stored_values_are_read_by_their_version(url).await;
            a_write_whose_reply_is_lost_is_not_sent_again(url).await;
            an_unanswered_write_is_in_doubt_and_an_unanswered_read_is_not(url, server).await;
        });
}

#[test]
fn the_contract_holds_on_memcached() {
    let memcached = servers::Memcached::start();
    all_holds(&memcached.url(), &memcached.process);
}

#[test]
fn the_contract_holds_on_redis_without_scripts() {
    let redis = Redis::start();
    redis.run(&["ACL", "SETUSER", "default", "-@scripting"]);
    all_holds(&format!("{}?scripts=off", redis.url()), &redis.process);
}

#[test]
fn the_contract_holds_on_a_cluster_without_scripts() {
    let cluster = Cluster::start(3, 0);
    holds(&format!("{}?scripts=off", cluster.url()));
}

#[tokio::test]
async fn the_largest_log_that_memcached_accepts_fits_in_an_item() {
    let memcached = servers::Memcached::start();
    let store = CasStore::new(open(&memcached.url(), LONG_TIMEOUT), Clock::manual(START));
    let log = meter(Algorithm::SlidingLog, 3600);
    let limit = |rate| RateLimit::new(log.algorithm, rate, log.window);
    assert!(store.check(&limit(65_000)).is_ok() && store.check(&limit(65_001)).is_err());

    let key = KeyFormat::default().key(log, b"shop", [(&[b'k'; 90][..], Counted::Value(b"v")); 3]);
    // Hits of one millisecond share an entry, so each gets a time of its own.
    let hits = (START - 65_000..START)
        .flat_map(|time| [time, 1])
        .flat_map(u64::to_le_bytes);
    write(
        &store.items,
        key.as_str(),
        put(&[FORMAT_VERSION].into_iter().chain(hits).collect::<Vec<_>>()),
    )
    .await
    .unwrap();
    store
        .apply(&key, &[Op::Rate(allowance(65_000), charge(1))])
        .await
        .unwrap();
    assert_eq!(
        apply(&store, &key, RateOp::READ, 65_000).await,
        Ok((false, 65_001))
    );
    assert_eq!(
        store.items.read(key.as_str()).await.unwrap().unwrap().len(),
        1 + 65_001 * HIT_BYTES
    );
    write(
        &store.items,
        key.as_str(),
        put(&vec![0; store.items.max_value]),
    )
    .await
    .unwrap();
    let too_large = write(&store.items, key.as_str(), put(&vec![0; 1 << 20])).await;
    assert!(
        matches!(too_large, Err(StoreError::Key(_))),
        "{too_large:?}"
    );
}

type Expiring = (Vec<u8>, Instant);

/// One item with no server, which lasts exactly as long as it is asked to. It has no clock to tell.
#[derive(Clone, Default)]
struct Scripted {
    item: Arc<Mutex<Option<Expiring>>>,
    always_conflicts: bool,
}

impl Scripted {
    fn items(self, timeout: Duration) -> Items {
        Items {
            backend: Box::new(self),
            kind: "Scripted",
            max_value: usize::MAX,
            timeout,
        }
    }
}

impl Backend for Scripted {
    fn swap<'a>(
        &'a self,
        _: &'a str,
        change: Change<'a>,
        _: Instant,
    ) -> BoxFuture<'a, Result<Swap, StoreError>> {
        let mut item = self.item.lock();
        let now = Instant::now();
        let value = item
            .as_ref()
            .filter(|(_, end)| now < *end)
            .map(|(value, _)| &value[..]);
        if let Write::Put {
            value,
            lifetime: Some(lifetime),
        } = change(Found { value, now: None })
        {
            *item = Some((value, now + lifetime));
        }
        Box::pin(async {
            Ok(if self.always_conflicts {
                Swap::Conflict
            } else {
                Swap::Done
            })
        })
    }

    fn node_status(&self, _: &str) -> Option<Arc<NodeStatus>> {
        None
    }

    fn keys<'a>(&'a self, _walk: crate::store::KeyWalk<'a>) -> crate::store::KeyStep<'a> {
        Box::pin(async { Err(crate::store::ListError::Cursor) })
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        Vec::new()
    }
}

#[tokio::test(start_paused = true)]
async fn conflicts_are_retried_until_the_timeout_and_then_count_as_not_applied() {
    let items = Scripted {
        always_conflicts: true,
        ..Scripted::default()
    }
    .items(Duration::from_millis(100));
    let start = Instant::now();
    let mut tries = 0;
    let update = items.update("key", |_| {
        tries += 1;
        Ok((put(b"ours"), ()))
    });
    assert!(matches!(update.await, Err(StoreError::NotApplied(_))));
    assert!(
        tries >= 100 / 4,
        "{tries} tries, with pauses of at most 4 ms"
    );
    assert!(
        (95..=100).contains(&start.elapsed().as_millis()),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_clock_is_behind_adds_nothing_to_what_the_other_admits() {
    const SKEW: Millis = 9000;
    for algorithm in Algorithm::ALL {
        let mut admitted = [0, 0];
        for (skew, admitted) in [0, SKEW].into_iter().zip(&mut admitted) {
            let item = Scripted::default();
            let key = key(algorithm);
            let replica = || CasStore::new(item.clone().items(LONG_TIMEOUT), Clock::manual(START));
            let ahead = replica();
            let behind = replica();
            // The replica that is behind goes first and takes all it can, each second for five
            // windows.
            for now in (START..START + 300_000).step_by(1000) {
                ahead.clock.set(now);
                behind.clock.set(now - skew);
                for store in if now == START {
                    [&ahead, &behind]
                } else {
                    [&behind, &ahead]
                } {
                    while apply(store, &key, take(1), 10).await.unwrap().0 {
                        *admitted += 1;
                    }
                }
                tokio::time::advance(Duration::from_secs(1)).await;
            }
        }
        assert!(
            admitted[0] >= 50 - 1 && admitted[1] <= admitted[0],
            "{algorithm:?}: {admitted:?}"
        );
    }
}
