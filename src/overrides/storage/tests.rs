//! Stores that share a backend stand for replicas, and are polled by hand.

use std::sync::atomic::AtomicIsize;

use serde_json::{Value, json};

use super::backend::{BackendResult, Index, Tag};
use super::page::Page;
use super::sync::Poller;
use super::*;
use crate::model::{Algorithm, Align, Descriptor, Entry, Intent, RateLimit, Window};
use crate::overrides::{Amendment, Cover, LimitRef, Scope, TopUp};
use crate::store::Clock;

/// A shared backend that fails every call once `calls_left` has run out.
struct Failing {
    backend: MemoryBackend,
    calls_left: Arc<AtomicIsize>,
}

impl Failing {
    fn call<'a, T: Send + 'a>(
        &'a self,
        call: impl FnOnce(&'a MemoryBackend) -> BackendResult<'a, T>,
    ) -> BackendResult<'a, T> {
        if self.calls_left.fetch_sub(1, Relaxed) > 0 {
            call(&self.backend)
        } else {
            Box::pin(async { Err(StoreError::NotApplied("it is down".into())) })
        }
    }
}

impl Backend for Failing {
    fn index(&self, unless_head: Option<Tag>) -> BackendResult<'_, Option<Index>> {
        self.call(|backend| backend.index(unless_head))
    }

    fn announce(&self, pages: Vec<usize>) -> BackendResult<'_, ()> {
        self.call(|backend| backend.announce(pages))
    }

    fn page(&self, page: usize) -> BackendResult<'_, Vec<Vec<u8>>> {
        self.call(|backend| backend.page(page))
    }

    fn edit(&self, page: usize, edit: Edit) -> BackendResult<'_, ()> {
        self.call(|backend| backend.edit(page, edit))
    }
}

#[derive(Default)]
pub(super) struct TestReplica {
    pub table: Overrides,
    pub clock: Clock,
    /// What each report of a loss said was restored.
    pub losses: Mutex<Vec<usize>>,
}

impl Replica for TestReplica {
    fn overrides(&self) -> &Overrides {
        &self.table
    }

    fn with_rules(&self, visit: &mut dyn FnMut(Option<&RuleSet>)) {
        visit(None);
    }

    fn now(&self) -> Millis {
        self.clock.now()
    }

    fn store_may_evict(&self) -> bool {
        true
    }

    fn report_loss(&self, restored: usize) {
        self.losses.lock().push(restored);
    }
}

fn now() -> Millis {
    Clock::default().now()
}

struct Process {
    replica: Arc<TestReplica>,
    store: Arc<OverrideStore>,
    poller: Poller,
    calls_left: Arc<AtomicIsize>,
}

impl Process {
    fn on(backend: &MemoryBackend) -> Self {
        let calls_left = Arc::new(AtomicIsize::new(isize::MAX));
        let failing = Failing {
            backend: backend.clone(),
            calls_left: calls_left.clone(),
        };
        let replica = Arc::new(TestReplica::default());
        let store = OverrideStore::new(replica.clone(), Ok(Box::new(failing)), true);
        Self {
            replica,
            poller: Poller::new(store.clone()),
            store,
            calls_left,
        }
    }

    async fn set(&self, new: Override) -> Arc<Override> {
        match self.store.set(new, None).await.unwrap() {
            Saved::Set { new, .. } => new,
            Saved::Repeated(_) => panic!("it was taken for a repeat"),
        }
    }

    /// 0 under a block.
    fn alices_limit(&self) -> Option<u64> {
        let alice = Descriptor::new(vec![Entry::new("user", "alice")], Intent::Charge, 1);
        let in_force = self
            .store
            .table()
            .in_force(b"shop", &alice, None, now(), None, &|_| true)?;
        Some(in_force.substitute(None)?.requests_per_unit)
    }

    async fn alices_limit_after_poll(&mut self, scrub: bool) -> Option<u64> {
        self.poller.poll(scrub).await;
        self.alices_limit()
    }
}

fn for_user(user: Cover, effect: Effect) -> Override {
    Override::new(
        Scope::new("shop".into(), [("user".into(), user)]),
        effect,
        now(),
    )
}

/// A plain limit, or with 0 a block.
fn alice(hits: u64) -> Override {
    let limit = RateLimit::new(
        Algorithm::FixedWindow,
        hits,
        Window::of_seconds(86_400, Align::Epoch).unwrap(),
    );
    let effect = match hits {
        0 => Effect::Block {
            meter: limit.meter,
            everywhere: false,
        },
        _ => Effect::Replace(limit),
    };
    for_user(Cover::Value("alice".into()), effect)
}

fn alices_page() -> usize {
    alice(0).scope_id.page()
}

async fn add_lines(backend: &MemoryBackend, add: Vec<Vec<u8>>) {
    backend
        .edit(
            alices_page(),
            Edit {
                add,
                remove: Vec::new(),
            },
        )
        .await
        .unwrap();
}

async fn all_but_tombstones(backend: &MemoryBackend) -> Vec<Vec<u8>> {
    let mut lines = backend.page(alices_page()).await.unwrap();
    lines.retain(|line| !line.starts_with(br#"{"v":3,"removed":"#));
    lines
}

/// A plain limit for alice, as earlier releases wrote it.
fn version_1(revision: u64, set_at: Millis, limit: u64) -> Vec<u8> {
    let line = json!({
        "v": 1, "id": alice(0).scope_id.to_string(), "revision": revision, "domain": "shop",
        "entries": [["user", "alice"]], "hashed": false, "algorithm": "fixed_window",
        "limit": limit, "burst": null, "window_seconds": 86_400, "set_at": set_at,
        "expires_at": null,
    });
    line.to_string().into_bytes()
}

/// Does to alice's page what the previous release does.
struct PreviousRelease<'a>(&'a MemoryBackend);

impl PreviousRelease<'_> {
    async fn lines(&self) -> Vec<(Value, Vec<u8>)> {
        let lines = self.0.page(alices_page()).await.unwrap().into_iter();
        let parsed = lines.map(|line| (serde_json::from_slice::<Value>(&line).unwrap(), line));
        parsed.filter(|(json, _)| json["v"] != 3).collect()
    }

    /// The `limit` of each line that it can read. It would delete all but one.
    async fn limits(&self) -> Vec<u64> {
        self.lines()
            .await
            .iter()
            .map(|(json, _)| json["limit"].as_u64().unwrap())
            .collect()
    }

    /// Sets a limit, or with `None` deletes the override.
    async fn change(&self, limit: Option<u64>) {
        let lines = self.lines().await;
        let revision = lines
            .iter()
            .filter_map(|(json, _)| json["revision"].as_u64())
            .max();
        let add = limit.map(|limit| version_1(revision.unwrap_or(0) + 1, now(), limit));
        let remove = lines.into_iter().map(|(_, line)| line).collect();
        self.0
            .edit(
                alices_page(),
                Edit {
                    add: Vec::from_iter(add),
                    remove,
                },
            )
            .await
            .unwrap();
        self.0.announce(vec![alices_page()]).await.unwrap();
    }
}

#[tokio::test]
async fn an_old_override_is_left_where_it_is_and_returns_for_the_previous_release_after_a_block() {
    let backend = MemoryBackend::default();
    let previous = PreviousRelease(&backend);
    previous.change(Some(7)).await;
    let stored = previous.lines().await;
    let mut process = Process::on(&backend);
    assert_eq!(process.alices_limit_after_poll(true).await, Some(7));
    assert_eq!(previous.lines().await, stored);

    let block = process.set(alice(0)).await;
    assert_eq!(previous.limits().await, [0]);
    process
        .store
        .remove(Selection::Id(block.id()), None)
        .await
        .unwrap();
    assert_eq!(previous.limits().await, [7]);
    assert_eq!(process.alices_limit_after_poll(true).await, Some(7));
}

#[tokio::test]
async fn a_plan_is_not_lost_when_the_previous_release_tidies_away_an_expired_block() {
    let backend = MemoryBackend::default();
    let previous = PreviousRelease(&backend);
    let mut process = Process::on(&backend);
    process.set(alice(7)).await;
    let expired = Override {
        expires_at: Some(now() - 1),
        ..alice(0)
    };
    add_lines(&backend, vec![format::encode(&expired)]).await;
    previous.change(None).await;
    assert_eq!(process.alices_limit_after_poll(false).await, Some(7));
    assert_eq!(previous.limits().await, [7]);
}

#[tokio::test]
async fn through_the_previous_release_a_new_plan_lifts_no_block_and_a_delete_removes_one_override()
{
    let backend = MemoryBackend::default();
    let previous = PreviousRelease(&backend);
    let mut process = Process::on(&backend);
    process.set(alice(7)).await;
    process.set(alice(0)).await;

    previous.change(Some(9)).await;
    assert_eq!(process.alices_limit_after_poll(false).await, Some(0));
    assert_eq!(previous.limits().await, [0]);

    previous.change(None).await;
    assert_eq!(process.alices_limit_after_poll(false).await, Some(9));
    assert_eq!(previous.limits().await, [9]);
    assert_eq!(
        Process::on(&backend).alices_limit_after_poll(true).await,
        Some(9)
    );
}

#[tokio::test]
async fn an_override_outlives_a_racing_removal_of_its_scopes_only_other() {
    let backend = MemoryBackend::default();
    let mut process = Process::on(&backend);
    let block = process.set(alice(0)).await;
    let lines = backend.page(alices_page()).await.unwrap();
    let mut stale = Page::decode(alices_page(), lines, now(), true);
    process.set(alice(7)).await;
    stale.remove(block.id());
    backend.edit(alices_page(), stale.edit()).await.unwrap();
    assert_eq!(process.alices_limit_after_poll(true).await, Some(7));
    assert_eq!(PreviousRelease(&backend).limits().await, [7]);
}

#[tokio::test]
async fn a_later_line_of_version_1_beats_a_higher_revision_of_version_2() {
    let backend = MemoryBackend::default();
    let beyond_32_bits = String::from_utf8(version_1(3, 1, 1 << 32)).unwrap();
    let version_2 = beyond_32_bits.replace(r#""v":1"#, r#""v":2"#).into_bytes();
    add_lines(&backend, vec![version_2, version_1(1, 2, 7)]).await;
    backend.announce(vec![alices_page()]).await.unwrap();
    assert_eq!(
        Process::on(&backend).alices_limit_after_poll(true).await,
        Some(7)
    );
}

#[tokio::test]
async fn writers_that_race_end_up_agreeing_and_a_removal_takes_both_lines() {
    let backend = MemoryBackend::default();
    for hits in [7, 3] {
        let mut page = Page::decode(alices_page(), Vec::new(), 1, true);
        page.set(Override {
            set_at: 1,
            ..alice(hits)
        });
        backend.edit(alices_page(), page.edit()).await.unwrap();
    }
    backend.announce(vec![alices_page()]).await.unwrap();
    let mut one = Process::on(&backend);
    let mut other = Process::on(&backend);
    assert_eq!(one.alices_limit_after_poll(false).await, Some(7));
    assert_eq!(other.alices_limit_after_poll(false).await, Some(7));

    one.store
        .remove(Selection::NewestOf(alice(0).scope_id), None)
        .await
        .unwrap();
    assert_eq!(other.alices_limit_after_poll(false).await, None);
    assert_eq!(all_but_tombstones(&backend).await, [b""; 0]);
}

#[tokio::test]
async fn replicas_agree_wherever_the_store_fails_in_a_change() {
    for (calls, expected) in [(0, 1), (1, 1), (2, 1), (3, 2)] {
        let backend = MemoryBackend::default();
        let mut writer = Process::on(&backend);
        let mut reader = Process::on(&backend);
        writer.set(alice(1)).await;
        writer.calls_left.store(calls, Relaxed);
        let error = writer.store.set(alice(2), None).await.unwrap_err();
        assert_eq!(
            matches!(error, ChangeError::NotMade(_)),
            calls < 2,
            "{calls}: {error}"
        );

        assert!(writer.alices_limit_after_poll(false).await.is_some());
        assert_eq!(writer.store.sync_error().as_deref(), Some("it is down"));
        writer.calls_left.store(isize::MAX, Relaxed);
        assert_eq!(writer.alices_limit_after_poll(false).await, Some(expected));
        assert_eq!(reader.alices_limit_after_poll(false).await, Some(expected));
        assert_eq!(writer.store.sync_error(), None);
    }
}

#[tokio::test]
async fn an_idle_poll_is_one_call_and_a_scrub_finds_a_change_that_got_no_tag() {
    let backend = MemoryBackend::default();
    let mut process = Process::on(&backend);
    let first = process.set(alice(1)).await;
    process.poller.poll(false).await;
    let second = Override {
        revision: first.revision + 9,
        ..alice(2)
    };
    add_lines(&backend, vec![format::encode(&second)]).await;

    process.calls_left.store(100, Relaxed);
    assert_eq!(process.alices_limit_after_poll(false).await, Some(1));
    assert_eq!(process.calls_left.load(Relaxed), 99);
    assert_eq!(process.alices_limit_after_poll(true).await, Some(2));
}

#[tokio::test]
async fn an_expired_override_stops_applying_and_is_tidied_away_but_a_later_format_is_kept() {
    let backend = MemoryBackend::default();
    let later = br#"{"v":4}"#.to_vec();
    add_lines(&backend, vec![later.clone()]).await;
    let mut process = Process::on(&backend);
    process
        .set(Override {
            expires_at: Some(now() - 1000),
            ..alice(1)
        })
        .await;
    assert_eq!(process.alices_limit(), None);
    assert_eq!(backend.page(alices_page()).await.unwrap().len(), 2);

    process.poller.poll(true).await;
    assert_eq!(process.store.table().count(), 0);
    assert_eq!(all_but_tombstones(&backend).await, [later]);
}

#[tokio::test]
async fn a_reference_is_remembered_after_its_top_up_has_ended() {
    let mut process = Process::on(&MemoryBackend::default());
    let top_up = |expires_at| {
        let target = LimitRef {
            name: String::new(),
            window_seconds: None,
        };
        let effect = Effect::Add(Box::new(TopUp {
            undated: None,
            target,
            amount: 5,
            reference: "order".into(),
        }));
        Override {
            expires_at: Some(expires_at),
            effect,
            ..alice(1)
        }
    };
    process.set(alice(1)).await;
    process.set(top_up(now() - 1000)).await;
    process.poller.poll(true).await;
    let retry = process.store.set(top_up(now() + 3_600_000), None).await;
    assert!(matches!(retry, Ok(Saved::Repeated(_))), "{retry:?}");
    assert_eq!(process.alices_limit(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_subject_is_never_without_its_override_wherever_the_store_fails_in_replacing_a_set() {
    let member = |each| Override {
        set: Some("plans".into()),
        ..each
    };
    let wide = member(for_user(Cover::Any, alice(2).effect));
    // A replacement makes one call, reads every page, and then makes a few more.
    let pages = PAGES as isize;
    for calls in [0, 1, pages / 2].into_iter().chain(pages..pages + 8) {
        let backend = MemoryBackend::default();
        let mut writer = Process::on(&backend);
        writer.set(member(alice(1))).await;
        writer.calls_left.store(calls, Relaxed);
        let outcome = writer
            .store
            .replace_set("plans", vec![wide.clone()], false)
            .await;
        assert!(outcome.is_ok() || calls < pages + 7, "{outcome:?}");
        let expected: &[u64] = if outcome.is_ok() { &[2] } else { &[1, 2] };
        let mut reader = Process::on(&backend);
        assert!(expected.contains(&reader.alices_limit_after_poll(false).await.unwrap()));
        writer.calls_left.store(isize::MAX, Relaxed);
        let limit = writer.alices_limit_after_poll(false).await;
        assert_eq!(reader.alices_limit_after_poll(false).await, limit);
    }
}

#[tokio::test]
async fn a_set_that_keeps_listing_a_top_up_adds_it_once() {
    const DAY: Millis = 86_400_000;
    for first_end in [now() + DAY, now() - 6 * DAY] {
        let backend = MemoryBackend::default();
        let process = Process::on(&backend);
        let member = |expires_at| Override {
            expires_at: Some(expires_at),
            set: Some("billing".into()),
            effect: Effect::Add(Box::new(TopUp {
                undated: None,
                target: LimitRef {
                    name: String::new(),
                    window_seconds: None,
                },
                amount: 5,
                reference: "order".into(),
            })),
            ..alice(1)
        };
        let sync = |end| {
            process
                .store
                .replace_set("billing", vec![member(end)], false)
        };
        sync(first_end).await.unwrap();
        assert_eq!(sync(now() + 3 * DAY).await.unwrap().unchanged, 1);

        // Two days on, it has ended and its reference is still known.
        let lines = backend.page(alices_page()).await.unwrap();
        let later = Page::decode(alices_page(), lines, now() + 2 * DAY, true);
        assert_eq!(later.live().count(), 0);
        assert!(later.get(member(0).id()).is_some());
    }
}

#[tokio::test]
async fn the_previous_release_gets_a_block_that_raced_with_a_plan() {
    let backend = MemoryBackend::default();
    let at = now();
    for hits in [0, 7] {
        let mut page = Page::decode(alices_page(), Vec::new(), at, true);
        page.set(Override {
            set_at: at,
            ..alice(hits)
        });
        backend.edit(alices_page(), page.edit()).await.unwrap();
    }
    backend.announce(vec![alices_page()]).await.unwrap();
    Process::on(&backend).poller.poll(true).await;
    assert_eq!(PreviousRelease(&backend).limits().await, [0]);
}

#[tokio::test]
async fn the_previous_release_keeps_a_plan_beside_a_limit_name_that_it_does_not_know() {
    let backend = MemoryBackend::default();
    let process = Process::on(&backend);
    process.set(alice(7)).await;
    let effect = Effect::Amend(Box::new(Amendment {
        target: LimitRef {
            name: "100-per-60s".into(),
            window_seconds: Some(60),
        },
        requests_per_unit: 2000,
        algorithm: None,
        window: None,
        burst: None,
    }));
    process.set(Override { effect, ..alice(1) }).await;
    assert_eq!(PreviousRelease(&backend).limits().await, [7]);
}

fn lose_everything(backend: &MemoryBackend) {
    backend.pages.lock().clear();
    *backend.index.lock() = Index::default();
}

#[tokio::test]
async fn an_old_override_is_restored_after_a_loss_and_not_after_the_previous_release_removed_it() {
    for is_lost in [true, false] {
        let backend = MemoryBackend::default();
        let previous = PreviousRelease(&backend);
        previous.change(Some(7)).await;
        let mut process = Process::on(&backend);
        assert_eq!(process.alices_limit_after_poll(false).await, Some(7));
        if is_lost {
            lose_everything(&backend);
        } else {
            previous.change(None).await;
        }
        let expected = is_lost.then_some(7);
        assert_eq!(process.alices_limit_after_poll(false).await, expected);
        assert_eq!(previous.limits().await, expected.as_slice());
        assert_eq!(process.replica.losses.lock().len(), usize::from(is_lost));
    }
}

#[tokio::test]
async fn a_removal_outlasts_a_loss_although_a_replica_that_missed_it_restores_first() {
    let backend = MemoryBackend::default();
    let mut remover = Process::on(&backend);
    let mut unaware = Process::on(&backend);
    let block = remover.set(alice(0)).await;
    assert_eq!(unaware.alices_limit_after_poll(false).await, Some(0));
    let removal = remover.store.remove(Selection::Id(block.id()), None);
    removal.await.unwrap();
    lose_everything(&backend);

    unaware.poller.poll(false).await;
    assert_eq!(remover.alices_limit_after_poll(false).await, None);
    assert_eq!(unaware.alices_limit_after_poll(false).await, None);
    assert_eq!(PreviousRelease(&backend).limits().await, [0; 0]);
}

#[tokio::test]
async fn the_reference_of_an_ended_top_up_outlasts_a_loss() {
    let backend = MemoryBackend::default();
    let mut process = Process::on(&backend);
    let top_up = |expires_at| Override {
        expires_at: Some(expires_at),
        effect: Effect::Add(Box::new(TopUp {
            undated: None,
            target: LimitRef {
                name: String::new(),
                window_seconds: None,
            },
            amount: 5,
            reference: "order".into(),
        })),
        ..alice(1)
    };
    process.set(top_up(now() - 1000)).await;
    lose_everything(&backend);
    process.poller.poll(false).await;
    let newcomer = Process::on(&backend);
    let retry = newcomer.store.set(top_up(now() + 3_600_000), None).await;
    assert!(matches!(retry, Ok(Saved::Repeated(_))), "{retry:?}");
}
