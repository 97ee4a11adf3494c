//! Books that share a shelf stand for replicas, and are polled by hand.

use std::sync::atomic::AtomicIsize;

use super::follow::Follower;
use super::shelf::{Index, Shelved, Stamp};
use super::*;
use crate::model::{Algorithm, Align, Descriptor, Entry, Intent, RateLimit, Window};
use crate::overrides::{Amendment, Cover, Effect};
use crate::runtime::{Behaviour, Engine};
use crate::store::MemoryStore;

/// Fails every call once `calls_left` has run out.
#[derive(Clone)]
struct Failing {
    shelf: MemoryShelf,
    calls_left: Arc<AtomicIsize>,
}

impl Failing {
    fn call<'a, T: Send + 'a>(
        &'a self,
        call: impl FnOnce(&'a MemoryShelf) -> Shelved<'a, T>,
    ) -> Shelved<'a, T> {
        if self.calls_left.fetch_sub(1, Relaxed) > 0 {
            call(&self.shelf)
        } else {
            Box::pin(async { Err(StoreError::NotApplied("it is down".into())) })
        }
    }
}

impl Shelf for Failing {
    fn index(&self, unless_head: Option<Stamp>) -> Shelved<'_, Option<Index>> {
        self.call(|shelf| shelf.index(unless_head))
    }

    fn announce(&self, page: usize) -> Shelved<'_, ()> {
        self.call(|shelf| shelf.announce(page))
    }

    fn page(&self, page: usize) -> Shelved<'_, Vec<Vec<u8>>> {
        self.call(|shelf| shelf.page(page))
    }

    fn edit(&self, page: usize, add: Option<Vec<u8>>, remove: Vec<Vec<u8>>) -> Shelved<'_, ()> {
        self.call(|shelf| shelf.edit(page, add, remove))
    }
}

struct Replica {
    book: Arc<Book>,
    follower: Follower,
    calls_left: Arc<AtomicIsize>,
}

impl Replica {
    fn on(shelf: &MemoryShelf) -> Self {
        let calls_left = Arc::new(AtomicIsize::new(isize::MAX));
        let engine = Engine::new(
            Behaviour::default(),
            Arc::new(MemoryStore::new(10, Clock::default())),
        );
        let book = Book::new(
            engine,
            Ok(Box::new(Failing {
                shelf: shelf.clone(),
                calls_left: calls_left.clone(),
            })),
        );
        Self {
            follower: Follower::new(book.clone()),
            book,
            calls_left,
        }
    }

    async fn set(&self, record: Record) -> Result<Option<Arc<Record>>, ChangeError> {
        self.book.change(record.id, Some(record)).await
    }

    fn alices_limit(&self) -> Option<u64> {
        self.book
            .engine
            .overrides()
            .get(
                b"shop",
                &Descriptor::new(vec![Entry::new("user", "alice")], Intent::Charge, 1),
                None,
                now(),
            )
            .and_then(|it| Terms::of(&it.effect).limit)
    }

    async fn alices_limit_after_poll(&mut self, audit: bool) -> Option<u64> {
        self.follower.poll(audit).await;
        self.alices_limit()
    }
}

fn bucket(hits: u64) -> RateLimit {
    RateLimit::new(
        Algorithm::TokenBucket,
        hits,
        Window::of_seconds(60, Align::Epoch).unwrap(),
    )
}

fn alice(hits: u64) -> Record {
    Record::new(
        "shop",
        &vec![("user".into(), Cover::Value("alice".into()))],
        false,
        Effect::Replace(bucket(hits)),
    )
}

const STORED: &str = concat!(
    r#"{"v":1,"id":"a42ce52ee932c68061ae2ad272d8a9d3","revision":2,"domain":"shop","entries":[["user","alice"]],"#,
    r#""hashed":false,"algorithm":"token_bucket","limit":5,"burst":9,"window_seconds":60,"#,
    r#""set_at":1700000000000,"expires_at":1700003600000}"#
);

#[test]
fn version_1_is_these_bytes() {
    let set_at = 1_700_000_000_000;
    let expires_at = Some(1_700_003_600_000);
    let effect = Effect::Replace(RateLimit {
        burst: Some(9),
        ..bucket(5)
    });
    let record = Record {
        revision: 2,
        effect,
        set_at,
        expires_at,
        ..alice(5)
    };
    assert_eq!(String::from_utf8(record.encode()).unwrap(), STORED);
    assert_eq!(record.id.page(), 656);
    assert_eq!(Record::decode(STORED.as_bytes()), Some(record));
}

#[test]
fn a_record_that_could_not_be_applied_or_shown_is_not_read() {
    for (from, to) in [
        (r#""v":1"#, r#""v":2"#),
        ("token_bucket", "leaky_bucket"),
        ("token_bucket", "sliding_log"),
        (r#""window_seconds":60"#, r#""window_seconds":0"#),
        ("1700003600000", "18446744073709551615"),
    ] {
        assert_eq!(
            Record::decode(STORED.replace(from, to).as_bytes()),
            None,
            "{to}"
        );
    }
}

#[test]
fn a_limit_that_version_1_cannot_hold_is_written_as_version_2() {
    for (hits, version) in [(u64::from(u32::MAX), 1), (1 << 32, 2)] {
        let Effect::Replace(limit) = alice(1).effect else {
            panic!("it sets a limit")
        };
        let limit = crate::model::RateLimit::new(
            crate::model::Algorithm::FixedWindow,
            hits,
            limit.meter.window,
        );
        let record = Record {
            effect: Effect::Replace(limit),
            ..alice(1)
        };
        assert_eq!(
            (record.version(), Record::decode(&record.encode())),
            (version, Some(record))
        );
    }
}

#[test]
fn version_2_is_these_bytes() {
    let stored = concat!(
        r#"{"v":2,"id":"7ddb926258f1bd830396dae6cda37dba","revision":0,"domain":"shop","#,
        r#""entries":[["user","alice"],["ip",{"cidr":"10.0.0.0/8"}],["path",null]],"hashed":false,"algorithm":null,"#,
        r#""limit":5,"burst":null,"window_seconds":null,"limit_name":"daily","set_at":7,"expires_at":null,"reason":"why"}"#
    );
    let covers = [
        Cover::Value("alice".into()),
        Cover::Range("10.0.0.0/8".parse().unwrap()),
        Cover::Any,
    ];
    let entries = ["user", "ip", "path"]
        .map(String::from)
        .into_iter()
        .zip(covers)
        .collect();
    let change = Amendment {
        name: "daily".into(),
        requests_per_unit: 5,
        algorithm: None,
        window: None,
        burst: None,
    };
    let record = |hash| Record::new("shop", &entries, hash, Effect::Amend(change.clone()));
    let plain = Record {
        set_at: 7,
        reason: Some("why".into()),
        ..record(false)
    };
    assert_eq!(String::from_utf8(plain.encode()).unwrap(), stored);
    assert_eq!(Record::decode(stored.as_bytes()), Some(plain));
    assert_eq!(
        Record::decode(stored.replace("alice", "bob").as_bytes()),
        None
    );
    assert_eq!(
        Record::decode(&record(true).encode()).unwrap().applied(),
        record(false).applied()
    );
}

#[tokio::test]
async fn a_later_override_from_a_replica_that_cannot_see_version_2_wins() {
    let shelf = MemoryShelf::default();
    let page = alice(0).id.page();
    let mut replica = Replica::on(&shelf);
    for _ in 0..3 {
        replica
            .set(Record {
                effect: Effect::Shadow,
                set_at: 1,
                ..alice(0)
            })
            .await
            .unwrap();
    }
    shelf
        .edit(
            page,
            Some(
                Record {
                    revision: 1,
                    set_at: 2,
                    ..alice(7)
                }
                .encode(),
            ),
            Vec::new(),
        )
        .await
        .unwrap();
    assert_eq!(replica.alices_limit_after_poll(true).await, Some(7));
}

#[tokio::test]
async fn writers_that_race_end_up_agreeing_and_a_removal_takes_both_records() {
    let shelf = MemoryShelf::default();
    let page = alice(0).id.page();
    for hits in [7, 3] {
        shelf
            .edit(
                page,
                Some(
                    Record {
                        revision: 1,
                        set_at: 0,
                        ..alice(hits)
                    }
                    .encode(),
                ),
                Vec::new(),
            )
            .await
            .unwrap();
    }
    shelf.announce(page).await.unwrap();
    let mut one = Replica::on(&shelf);
    let mut other = Replica::on(&shelf);
    assert_eq!(one.alices_limit_after_poll(false).await, Some(7));
    assert_eq!(other.alices_limit_after_poll(false).await, Some(7));

    one.book.change(alice(0).id, None).await.unwrap();
    assert_eq!(other.alices_limit_after_poll(false).await, None);
    assert!(shelf.page(page).await.unwrap().is_empty());
}

#[tokio::test]
async fn replicas_agree_wherever_the_store_fails_in_a_change() {
    for (calls, expected) in [(0, 1), (1, 1), (2, 1), (3, 2)] {
        let shelf = MemoryShelf::default();
        let mut writer = Replica::on(&shelf);
        let mut reader = Replica::on(&shelf);
        writer.set(alice(1)).await.unwrap();
        writer.calls_left.store(calls, Relaxed);
        let error = writer.set(alice(2)).await.unwrap_err();
        assert_eq!(
            matches!(error, ChangeError::NotMade(_)),
            calls < 2,
            "{calls}: {error}"
        );

        assert!(writer.alices_limit_after_poll(false).await.is_some());
        assert_eq!(writer.book.sync_error().as_deref(), Some("it is down"));
        writer.calls_left.store(isize::MAX, Relaxed);
        assert_eq!(writer.alices_limit_after_poll(false).await, Some(expected));
        assert_eq!(reader.alices_limit_after_poll(false).await, Some(expected));
        assert_eq!(writer.book.sync_error(), None);
    }
}

#[tokio::test]
async fn an_idle_poll_is_one_call_and_an_audit_finds_a_change_that_got_no_stamp() {
    let shelf = MemoryShelf::default();
    let mut replica = Replica::on(&shelf);
    replica.set(alice(1)).await.unwrap();
    replica.follower.poll(false).await;
    shelf
        .edit(
            alice(0).id.page(),
            Some(
                Record {
                    revision: 9,
                    ..alice(2)
                }
                .encode(),
            ),
            Vec::new(),
        )
        .await
        .unwrap();

    replica.calls_left.store(100, Relaxed);
    assert_eq!(replica.alices_limit_after_poll(false).await, Some(1));
    assert_eq!(replica.calls_left.load(Relaxed), 99);
    assert_eq!(replica.alices_limit_after_poll(true).await, Some(2));
}

#[tokio::test]
async fn a_lapsed_override_stops_applying_and_is_tidied_away_but_a_later_format_is_kept() {
    let shelf = MemoryShelf::default();
    let page = alice(0).id.page();
    let later = br#"{"v":2}"#.to_vec();
    shelf
        .edit(page, Some(later.clone()), Vec::new())
        .await
        .unwrap();
    let mut replica = Replica::on(&shelf);
    replica
        .set(Record {
            expires_at: Some(now() - 1),
            ..alice(1)
        })
        .await
        .unwrap();
    assert_eq!(replica.alices_limit(), None);
    assert_eq!(shelf.page(page).await.unwrap().len(), 2);

    replica.follower.poll(true).await;
    assert_eq!(
        (replica.book.count(), shelf.page(page).await.unwrap()),
        (0, vec![later])
    );
}
