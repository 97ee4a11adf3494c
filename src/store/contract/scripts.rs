//! What the Lua scripts must do besides the contract, seen by calling them on a real Redis with its
//! own clock.

use redis::{Connection, RedisResult, Value};

use super::START;
use super::generate::{allowance, charge, meter, take, undo};
use crate::algorithm::script::{ClockOffset, Invocation, WHICH_CLOCK};
use crate::model::{
    Algorithm, Align, Counted, HoldId, Key, KeyFormat, Meter, Millis, Op, RateOp, Receipt, Replies,
    SlotOp, Unit, UnixTime, Verdict, Window,
};
use crate::servers::Redis;
use crate::store::{Clock, MAX_BATCH};

const YEAR: u64 = 365 * 86_400;

pub(super) struct Caller {
    redis: Redis,
    connection: Connection,
    /// Lua that runs ahead of each script.
    prelude: &'static str,
    /// The calling process's clock, if it is not the real one.
    now: Option<Millis>,
    /// How far the calling process's running clock is ahead.
    clock_error: i64,
    offset: ClockOffset,
}

pub(super) struct Called {
    pub reply: Value,
    pub replies: Replies,
    /// How many commands the script ran.
    pub commands: usize,
}

impl Caller {
    pub(super) fn new(redis: Redis) -> Self {
        Self {
            connection: redis.connection().unwrap(),
            redis,
            prelude: "",
            now: None,
            clock_error: 0,
            offset: ClockOffset::default(),
        }
    }

    /// Logs in with the commands that the first release documented, less `denied`, and those that
    /// count commands.
    pub(super) fn with_acl(mut self, denied: &str) -> Self {
        let rules = "SETUSER weir reset on nopass ~* +evalsha +eval +time +get +set +del +incrby +decrby +pttl \
            +pexpireat +lindex +lrange +lset +ltrim +rpush +getrange +setrange +config +info";
        let words: Vec<_> = ["ACL", rules, denied]
            .iter()
            .flat_map(|text| text.split_whitespace())
            .collect();
        self.redis.run(&words);
        redis::cmd("AUTH")
            .arg(&["weir", "any"])
            .exec(&mut self.connection)
            .unwrap();
        self
    }

    pub(super) fn call(&mut self, key: &str, meter: Meter, operations: &[Op]) -> Called {
        self.try_call(key, meter, operations).unwrap()
    }

    pub(super) fn try_call(
        &mut self,
        key: &str,
        meter: Meter,
        operations: &[Op],
    ) -> RedisResult<Called> {
        let now = || {
            UnixTime(
                Clock::default()
                    .now()
                    .saturating_add_signed(self.clock_error),
            )
        };
        let now = || self.now.map_or_else(now, UnixTime);
        let typed: Key = KeyFormat::default().key(meter, b"", [(&b""[..], Counted::Value(b""))]);
        let invocation = Invocation::new(&typed, operations, now(), false, &self.offset);
        let mut calls = redis::pipe();
        calls.cmd("CONFIG").arg("RESETSTAT").ignore();
        calls
            .cmd("EVAL")
            .arg([self.prelude, invocation.script().source].concat())
            .arg(1)
            .arg(key);
        calls.arg(invocation.arguments()).cmd("INFO").arg("stats");
        let (reply, stats): (Value, redis::InfoDict) = calls.query(&mut self.connection)?;
        let replies = match &reply {
            Value::Int(number) => invocation.read_number(*number, now()),
            Value::BulkString(bytes) => invocation.read_string(bytes, now()),
            _ => None,
        };
        let commands = stats.get::<usize>("total_commands_processed").unwrap() - 2;
        Ok(Called {
            replies: replies.unwrap_or_else(|| panic!("{key}: {reply:?}")),
            reply,
            commands,
        })
    }
}

impl Called {
    /// That of the last operation.
    fn verdict(&self) -> Verdict {
        self.replies.last().unwrap().verdict().unwrap()
    }

    fn receipts(&self) -> impl Iterator<Item = Receipt> {
        self.replies
            .iter()
            .filter_map(|reply| reply.as_rate()?.receipt)
    }

    fn receipt(&self) -> Receipt {
        self.receipts().next().unwrap()
    }

    fn word(&self, index: usize) -> Option<u64> {
        let Value::BulkString(bytes) = &self.reply else {
            return None;
        };
        Some(u64::from_le_bytes(*bytes.as_chunks().0.get(index)?)).filter(|&word| word > 0)
    }

    /// The time by which the script counted, unless it had no need of one.
    pub(super) fn now(&self) -> Option<Millis> {
        self.word(0)
    }

    /// The end of the fixed window that a script with a time found open.
    pub(super) fn end(&self) -> Option<Millis> {
        self.now().and(self.word(2))
    }

    /// What was left of the fixed window that a script without a time added to.
    pub(super) fn time_left(&self) -> Millis {
        if let Value::Int(number) = self.reply {
            number as u64 % (1 << 27)
        } else {
            self.word(2).unwrap()
        }
    }
}

fn one(op: RateOp, limit: u64) -> Op {
    Op::Rate(allowance(limit), op)
}

#[test]
fn rolling_back_a_burst_rewrites_a_log_once_for_each_call() {
    let mut caller = Caller::new(Redis::start());
    let log = meter(Algorithm::SlidingLog, 86_400);
    let burst = [one(take(1), 10_000); MAX_BATCH];
    let taken: Vec<_> = (0..4).map(|_| caller.call("log", log, &burst)).collect();
    for (left, taken) in (0..4).rev().zip(taken) {
        let undos: Vec<_> = taken
            .receipts()
            .map(|receipt| one(undo(1, receipt), 10_000))
            .collect();
        let called = caller.call("log", log, &undos);
        assert_eq!(called.verdict().used, left * MAX_BATCH as u64);
        assert!(called.commands < 30, "{} commands", called.commands);
    }
}

/// The first release wrote a hit for each call, so several can have one time. It must be able to
/// read what is left, too.
#[test]
fn a_rollback_takes_from_every_hit_of_its_millisecond() {
    let mut caller = Caller::new(Redis::start());
    let log = meter(Algorithm::SlidingLog, 86_400);
    let receipt = caller.call("log", log, &[one(take(1), 10)]).receipt();
    let Receipt(UnixTime(time)) = receipt;
    let hit = |time: Millis, before| {
        [
            &time.to_le_bytes()[..6],
            &[before, 0, 0, 0, 0, 0, 0],
            &[1, 0, 0, 0, 0, 0, 0],
        ]
        .concat()
    };
    let hits = [hit(time, 1), hit(time, 2), hit(time + 1, 3)];
    redis::cmd("RPUSH")
        .arg("log")
        .arg(&hits)
        .exec(&mut caller.connection)
        .unwrap();
    assert_eq!(
        caller
            .call("log", log, &[one(undo(2, receipt), 10)])
            .verdict()
            .used,
        2
    );
    let stored = caller
        .redis
        .query::<Vec<Vec<u8>>>(&["LRANGE", "log", "0", "-1"]);
    assert_eq!(stored, [hit(time, 0), hit(time + 1, 1)]);
}

#[test]
fn a_fixed_window_that_ends_during_a_script_is_not_opened_again() {
    let mut caller = Caller::new(Redis::start());
    // After each command, waits for the key's time to run out. Redis 7.2 and later stop the clock
    // in a script.
    caller.prelude = "local real = redis
        local function slowly(...)
          local reply = real.pcall(...)
          for _ = 1, 1e6 do if real.call('PTTL', KEYS[1]) <= 0 then break end end
          return reply
        end
        local redis = { call = slowly, pcall = slowly }\n";
    let window = Window::new(Unit::Second, 1, Align::FirstHit).unwrap();
    caller.redis.run(&["SET", "spent", "1", "PX", "200"]);
    let end = caller.redis.query::<i64>(&["PEXPIRETIME", "spent"]);
    let called = caller.call(
        "spent",
        Meter {
            algorithm: Algorithm::FixedWindow,
            window,
        },
        &[one(take(1), 1)],
    );
    let early = end - called.now().unwrap() as i64;
    assert!(
        !called.verdict().admitted || early <= 0,
        "a new window was opened {early} ms before the old one ended"
    );
}

#[test]
fn a_reset_clears_a_foreign_value_wherever_it_is_in_a_batch() {
    let mut caller = Caller::new(Redis::start());
    let charge = one(take(1), 5);
    let reset = one(RateOp::Reset, 5);
    let foreign: [&[&str]; 6] = [
        &["SET", "key", "text"],
        &["SET", "key", "-7"],
        &["SET", "key", "~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~"],
        &["RPUSH", "key", "text"],
        &["RPUSH", "key", "~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~"],
        &["HSET", "key", "field", "text"],
    ];
    for (meter, value) in Algorithm::ALL
        .into_iter()
        .flat_map(|each| foreign.map(|value| (meter(each, YEAR), value)))
    {
        for (batch, left) in [(&[reset][..], 0), (&[charge, reset, charge], 1)] {
            for command in [&["DEL", "key"], value, &["EXPIRE", "key", "1000"]] {
                caller.redis.run(command);
            }
            assert_eq!(
                caller.call("key", meter, batch).verdict().used,
                left,
                "{meter:?} {value:?}"
            );
            assert_eq!(
                caller.call("key", meter, &[charge]).verdict().used,
                left + 1,
                "{meter:?} {value:?}"
            );
        }
    }
}

fn which_clock(caller: &mut Caller) -> u8 {
    redis::cmd("EVAL")
        .arg(WHICH_CLOCK)
        .arg(0)
        .query(&mut caller.connection)
        .unwrap()
}

#[test]
fn where_time_is_refused_the_clock_of_the_process_counts_however_far_it_is_off() {
    let mut caller = Caller::new(Redis::start()).with_acl("");
    assert_eq!(which_clock(&mut caller), 1);
    let mut caller = caller.with_acl("-time");
    assert_eq!(which_clock(&mut caller), 0);
    for (algorithm, now) in Algorithm::ALL
        .into_iter()
        .flat_map(|each| [(each, START / 4), (each, START)])
    {
        let key = format!("{algorithm:?} {now}");
        let meter = meter(algorithm, 3600);
        caller.now = Some(now);
        let admitted = [(); 3].map(|()| {
            caller
                .call(&key, meter, &[one(take(1), 2)])
                .verdict()
                .admitted
        });
        assert_eq!(admitted, [true, true, false], "{key}");
        assert!(
            (3000..=7200).contains(&caller.redis.query::<i64>(&["TTL", &key])),
            "{key}"
        );
    }

    // Another replica's clock has ended the window, and the key is gone. This one's has 100 ms to
    // go.
    caller.now = Some(START - 100);
    let called = caller.call(
        "lagging",
        meter(Algorithm::FixedWindow, 3600),
        &[one(take(1), 2)],
    );
    assert_eq!(called.receipt(), Receipt(UnixTime(START + 3_600_000)));
}

#[test]
fn a_script_that_is_denied_a_command_leaves_no_key_without_an_expiry() {
    let mut caller = Caller::new(Redis::start());
    let charge = one(charge(1), 5);
    let mut failures = 0;
    for denied in [
        "time",
        "pttl",
        "pexpireat",
        "get",
        "set",
        "del",
        "incrby",
        "lindex",
        "lset",
        "ltrim",
        "rpush",
    ] {
        caller = caller.with_acl(&format!("-{denied}"));
        for (algorithm, batch) in Algorithm::ALL
            .into_iter()
            .flat_map(|each| [(each, 1), (each, 2)])
        {
            let key = format!("{algorithm:?} without {denied} in batches of {batch}");
            for _ in 0..2 {
                failures += usize::from(
                    caller
                        .try_call(&key, meter(algorithm, YEAR), &vec![charge; batch])
                        .is_err(),
                );
                assert_ne!(caller.redis.query::<i64>(&["PTTL", &key]), -1, "{key}");
            }
        }
    }
    assert!(failures > 20);
}

#[test]
fn no_script_makes_a_key_on_a_server_that_is_out_of_memory() {
    let mut caller = Caller::new(Redis::start_with("redis-server", &["--maxmemory", "1"]));
    for (algorithm, batch) in Algorithm::ALL
        .into_iter()
        .flat_map(|each| [(each, 1), (each, 2)])
    {
        let failure = caller
            .try_call("key", meter(algorithm, YEAR), &vec![one(take(1), 5); batch])
            .err();
        assert!(
            failure.is_some_and(|error| error.to_string().contains("maxmemory")),
            "{algorithm:?}"
        );
    }
}

#[test]
fn a_hold_and_its_end_take_as_few_commands_among_the_most_slots() {
    let mut caller = Caller::new(Redis::start());
    let slots = meter(Algorithm::Concurrent, 600);
    let fill =
        "for id = 1, 99999 do redis.call('ZADD', 'slots', ARGV[1], struct.pack('<I7B', id, 0)) end";
    caller.redis.run(&["EVAL", fill, "0", &START.to_string()]);
    let hold = |id| SlotOp::Take {
        id: HoldId(id),
        limit: 100_000,
        lifetime: 600_000,
    };
    let free = SlotOp::Free {
        id: HoldId(50_000),
        timed: false,
    };
    for (op, admitted) in [(hold(200_000), true), (hold(200_001), false), (free, true)] {
        let called = caller.call("slots", slots, &[Op::Slots(op)]);
        assert_eq!(called.verdict().admitted, admitted);
        assert!(called.commands <= 6, "{op:?}: {}", called.commands);
    }
}

#[test]
fn a_long_window_is_taken_from_and_rolled_back_without_the_clock_however_far_the_process_is_off() {
    let year = meter(Algorithm::FixedWindow, YEAR);
    let a_year = 1000 * YEAR;
    for clock_error in [0, -5000, 5000, a_year as i64 + 1] {
        let mut caller = Caller {
            clock_error,
            ..Caller::new(Redis::start())
        };
        let mut call = |op| caller.call("budget", year, &[one(op, 100)]);
        let Receipt(end) = call(take(10)).receipt();
        let mut lean_rollbacks = 0;
        for _ in 0..10 {
            let taken = call(take(90));
            assert_eq!(taken.commands, 2);
            let futile = [
                undo(1, Receipt(end.minus(a_year))),
                undo(1, Receipt(end.plus(a_year))),
                take(1),
            ];
            assert_eq!(
                futile.map(|op| call(op).verdict().used),
                [100; 3],
                "{clock_error} ms off"
            );
            let undone = call(undo(90, taken.receipt()));
            assert_eq!(undone.verdict().used, 10, "{clock_error} ms off");
            lean_rollbacks += usize::from(undone.commands == 2);
        }
        // Not every time: a call that a busy machine holds up takes the general path.
        assert!(lean_rollbacks > 0, "{clock_error} ms off");
    }
}

#[test]
fn a_server_that_is_out_of_memory_still_denies() {
    let mut caller = Caller::new(Redis::start());
    let year = meter(Algorithm::FixedWindow, YEAR);
    caller.call("spent", year, &[one(take(5), 5)]);
    caller.redis.run(&["CONFIG", "SET", "maxmemory", "1"]);
    assert!(
        !caller
            .call("spent", year, &[one(take(1), 5)])
            .verdict()
            .admitted
    );
}

#[test]
fn a_clock_that_is_off_by_just_a_window_gives_nothing_back_to_the_wrong_one() {
    const WINDOW: u64 = 600_000;
    let mut caller = Caller {
        clock_error: -(WINDOW as i64),
        ..Caller::new(Redis::start())
    };
    let budget = meter(Algorithm::FixedWindow, WINDOW / 1000);
    let left = WINDOW - Clock::default().now() % WINDOW;
    std::thread::sleep(std::time::Duration::from_millis(if left < 20_000 {
        left
    } else {
        0
    }));
    let mut call = |op| caller.call("budget", budget, &[one(op, 100)]);
    // Any call that reads the server's clock shows how far off the process is.
    let Receipt(end) = call(take(50)).receipt();
    assert_eq!(
        call(undo(10, Receipt(end.minus(WINDOW)))).verdict().used,
        50
    );
    let taken = call(take(1));
    assert_eq!(taken.commands, 2, "a window of minutes takes the lean path");
    assert_eq!(call(undo(1, taken.receipt())).verdict().used, 50);
}
