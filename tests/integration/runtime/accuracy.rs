//! The accuracy contract on a real Redis, in the cases where it is hardest to keep. The simulation
//! explores more.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;

use crate::servers::Redis;
use crate::support::distant::Distant;
use crate::support::grpc::Client;
use crate::support::wait::eventually;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::{Descriptor, Request, descriptor, request};

const RULES: &str = "
domain: test
descriptors:
  - key: listed
    rate_limits:
      - { unit: hour, requests_per_unit: 10, align: first_hit }
      - { unit: day, requests_per_unit: 10000, algorithm: sliding_log }
  - { key: team, rate_limit: { unit: year, requests_per_unit: 100000 } }
  - { key: small_team, rate_limit: { unit: year, requests_per_unit: 50 } }
  - { key: user, rate_limit: { unit: year, requests_per_unit: 1 } }
  - { key: brief, rate_limit: { unit: second, requests_per_unit: 1 } }
  - { key: hot, rate_limit: { unit: second, requests_per_unit: 1000000 } }
  - { key: usual, rate_limit: { unit: year, requests_per_unit: 10 } }
  - { key: billed, rate_limit: { unit: year, requests_per_unit: 10, overdraft: charge } }
";

const LIKE_GO: &str = "--all-or-nothing=false";

fn weir_on(address: &str) -> Launch {
    Weir::serve(RULES)
        .store(&format!("redis://{address}"))
        .flag("--workers", "1")
        .flag("--drain", "0s")
}

fn stored(redis: &Redis, counter: &str) -> u64 {
    redis
        .query::<Option<u64>>(&["GET", &format!("weir:1:fw:31536000:test|{counter}")])
        .unwrap_or(0)
}

/// Sends all before it reads any reply, and counts those that are admitted.
fn at_once(client: &Client, requests: impl IntoIterator<Item = Request>) -> u64 {
    let calls: Vec<_> = requests
        .into_iter()
        .map(|request| client.send(&request).unwrap())
        .collect();
    calls
        .into_iter()
        .map(|call| u64::from(call.answer().unwrap().allowed()))
        .sum()
}

fn times<const N: usize>(
    count: usize,
    descriptors: [Descriptor; N],
) -> impl Iterator<Item = Request> {
    std::iter::repeat_n(request("test", descriptors), count)
}

fn stop(mut weir: Weir) {
    weir.signal(Signal::SIGTERM);
    assert!(weir.wait().success());
}

#[test]
fn a_burst_on_a_list_costs_redis_work_in_proportion_and_charges_only_what_is_admitted() {
    let redis = Redis::start();
    let weir = weir_on(&redis.address()).start();
    let client = weir.client();
    redis.run(&["CONFIG", "RESETSTAT"]);
    // All the calls are then in weir before the first is answered.
    redis.process.freeze();
    let calls: Vec<_> = times(1000, [descriptor("listed", "a")])
        .map(|call| client.send(&call).unwrap())
        .collect();
    client.hit("test", descriptor("no rule", "a"));
    redis.process.thaw();
    assert_eq!(
        calls
            .into_iter()
            .map(|call| call.answer().unwrap())
            .filter(|reply| reply.allowed())
            .count(),
        10
    );

    let commands: u64 = redis.info("total_commands_processed").parse().unwrap();
    assert!(commands < 10_000, "{commands} commands for 1,000 calls");
    weir.write(
        "rules/rules.yaml",
        RULES.replace(
            "      - { unit: hour, requests_per_unit: 10, align: first_hit }\n",
            "",
        ),
    );
    eventually("only the day's limit is left", || {
        client
            .hit("test", descriptor("listed", "a").cost(0))
            .allowed()
    });
    assert_eq!(
        client
            .hit("test", descriptor("listed", "a").cost(0))
            .verdict(),
        (true, 9990)
    );
}

#[test]
fn a_denial_stands_when_there_is_time_for_only_one_round_trip() {
    let redis = Redis::start();
    let distant = Distant::of(redis.port);
    let weir = weir_on(&distant.address).start();
    let calls = || {
        (0..50).map(|user| {
            request(
                "test",
                [
                    descriptor("team", "t"),
                    descriptor("user", user.to_string()),
                ],
            )
        })
    };
    assert_eq!(
        at_once(&weir_on(&redis.address()).start().client(), calls()),
        50
    );

    distant.set_round_trip(Duration::from_secs(2));
    assert_eq!(
        at_once(
            &weir.client().with_timeout(Duration::from_millis(4200)),
            calls()
        ),
        0
    );
    distant.set_round_trip(Duration::ZERO);
    stop(weir);
    assert_eq!(
        (stored(&redis, "team=t"), stored(&redis, "user=7")),
        (50, 1)
    );
}

#[test]
fn a_call_that_is_admitted_as_a_window_ends_is_charged_to_all_its_limits() {
    let redis = Redis::start();
    let distant = Distant::of(redis.port);
    let weir = weir_on(&distant.address).start();
    let client = weir.client();
    distant.set_round_trip(Duration::from_millis(200));
    // Each user is spent soon after a second starts, and some user's call is on its way whenever
    // one ends.
    let user = |user: u64| {
        sleep(Duration::from_millis(20 * user));
        let call = || {
            client.ask(
                "test",
                [
                    descriptor("team", "t"),
                    descriptor("brief", user.to_string()),
                ],
            )
        };
        (0..8).filter(|_| call().allowed()).count() as u64
    };
    let admitted: u64 = std::thread::scope(|scope| {
        let users: Vec<_> = (0..20)
            .map(|number| scope.spawn(move || user(number)))
            .collect();
        users.into_iter().map(|user| user.join().unwrap()).sum()
    });
    stop(weir);
    assert!(admitted > 20, "no user saw a second window");
    assert_eq!(stored(&redis, "team=t"), admitted);
}

#[test]
fn a_spent_users_burst_does_not_use_up_the_team() {
    let redis = Redis::start();
    let weir = weir_on(&redis.address()).start();
    let client = weir.client();
    client.hit("test", descriptor("user", "a"));
    assert_eq!(
        at_once(
            &client,
            times(
                500,
                [descriptor("small_team", "t"), descriptor("user", "a")]
            )
        ),
        0
    );
    stop(weir);
    assert_eq!(stored(&redis, "small_team=t"), 0);
}

#[test]
fn refunds_of_denied_calls_at_another_replica_erase_no_other_hits() {
    let redis = Redis::start();
    let [denying, refunding] = [(); 2].map(|()| weir_on(&redis.address()).arg(LIKE_GO).start());
    let denier = denying.client();
    let refunder = refunding.client();
    for rule in ["billed", "usual"] {
        let key = || descriptor(rule, "a");
        assert!(denier.hit("test", key().cost(10)).allowed());
        assert_eq!(
            [(); 9].map(|()| denier.hit("test", key()).allowed()),
            [false; 9]
        );
        for _ in 0..9 {
            refunder.hit("test", key().refund(1));
        }
        assert!(!refunder.hit("test", key()).allowed(), "{rule}");
    }
    stop(denying);
    assert_eq!(
        [stored(&redis, "billed=a"), stored(&redis, "usual=a")],
        [11; 2]
    );
}

#[test]
fn calls_that_were_answered_without_a_distant_redis_are_not_charged_to_a_later_window() {
    let redis = Redis::start();
    let distant = Distant::of(redis.port);
    let weir = weir_on(&distant.address).start();
    distant.set_round_trip(Duration::from_secs(3));
    let hasty = weir.client().with_timeout(Duration::from_millis(200));
    // The first is sent while its caller waits, so it may count whenever it arrives. The rest queue
    // behind it.
    hasty.hit("test", descriptor("hot", "a").cost(0));
    assert_eq!(at_once(&hasty, times(600, [descriptor("hot", "a")])), 600);
    let second = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH)
            .unwrap()
            .as_secs()
    };
    let spent_in = second(SystemTime::now());
    distant.set_round_trip(Duration::ZERO);
    while second(SystemTime::now()) == spent_in {
        sleep(Duration::from_millis(10));
    }
    assert_eq!(
        weir.client().hit("test", descriptor("hot", "a")).verdict(),
        (true, 999_999)
    );
}

#[test]
fn what_is_owed_reaches_redis_before_the_process_exits() {
    let redis = Redis::start();
    let distant = Distant::of(redis.port);
    let weir = weir_on(&distant.address).arg("--all-or-nothing").start();
    let flooded = weir_on(&redis.address()).arg(LIKE_GO).start();
    let client = flooded.client();
    for _ in 0..323 {
        client.hit("test", descriptor("usual", "a"));
    }
    stop(flooded);
    assert_eq!(stored(&redis, "usual=a"), 323);

    // `user` can never fit a cost of 2, so even the failure policy denies these, before Redis has
    // answered.
    distant.set_round_trip(Duration::from_millis(400));
    let call = |team: usize| {
        request(
            "test",
            [
                descriptor("team", team.to_string()),
                descriptor("user", "a").cost(2),
            ],
        )
    };
    assert_eq!(
        at_once(
            &weir.client().with_timeout(Duration::from_millis(150)),
            (0..50).map(call)
        ),
        0
    );
    stop(weir);
    assert_eq!(
        (0..50)
            .map(|team| stored(&redis, &format!("team={team}")))
            .sum::<u64>(),
        0
    );
}
