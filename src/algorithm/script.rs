//! How the Lua scripts are called, and how their replies are read.
//!
//! `KEYS[1]` is the state's key. `ARGV[1]` is a header of 35 bytes, then 34 bytes for each
//! operation. `ARGV[2]` is set if a lean path may take the call. `ARGV[3]` has what a script must
//! know of a time zone. Tests add a manual clock's time as `ARGV[4]`. Empty arguments at the end
//! are left off, since each one costs Redis time.
//!
//! A script applies the operations atomically, and replies with the time and the state that it
//! found. Replaying the Rust code on those gives each reply. So Redis, which a whole fleet shares,
//! spends nothing on working out waits. A log and slots are too large to send back, so their
//! scripts reply to each operation themselves.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use bytes::BufMut;
use smallvec::SmallVec;

use super::encoding::{encode_early_settle, encode_estimate, words};
use super::fixed_window::{FixedWindow, ends_around};
use super::lean::Lean;
use super::{Counter, State};
use crate::model::{
    Algorithm, Align, EstimateOp, HoldId, Key, LockoutOp, MAX_COUNT, Meter, Millis, Op, Overdraft,
    PeriodOp, RateOp, RateReply, Receipt, RegisterOp, Replies, Reply, SlotOp, SlotReply, StateKind,
    UnixTime, Verdict, Window, Zone,
};

pub(crate) struct Script {
    pub source: &'static str,
    /// The SHA-1 that EVALSHA takes, in hexadecimal.
    pub sha: String,
}

impl Script {
    pub(super) fn new(source: &'static str) -> Self {
        Self {
            source,
            sha: sha1_smol::Sha1::from(source).digest().to_string(),
        }
    }
}

/// Joins Lua files into one script.
macro_rules! lua {
    ($($file:literal),*) => { concat!($(include_str!(concat!($file, ".lua"))),*) };
}

/// In the order of [`script_number`].
pub(super) static SCRIPTS: LazyLock<[Script; 11]> = LazyLock::new(|| {
    [
        lua!(
            "fixed_window_lean",
            "header",
            "fixed_window_opening",
            "counter",
            "month",
            "fixed_window"
        ),
        lua!(
            "header",
            "sliding_log_lean",
            "counter",
            "expire_at",
            "sliding_log"
        ),
        lua!(
            "header",
            "sliding_counter_lean",
            "counter",
            "sliding_counter"
        ),
        lua!("header", "token_bucket_lean", "counter", "token_bucket"),
        lua!(
            "header",
            "billing_period_lean",
            "counter",
            "month",
            "billing_period"
        ),
        lua!("slots_lean", "header", "expire_at", "slots"),
        lua!("header", "expire_at", "estimates"),
        lua!("header", "lockout"),
        lua!("header", "demand"),
        lua!("header", "marks"),
        lua!("header", "register"),
    ]
    .map(Script::new)
});

fn script_number(kind: StateKind) -> usize {
    match kind {
        StateKind::Counter(meter) => meter.algorithm as usize,
        StateKind::Slots => 5,
        StateKind::Estimates => 6,
        StateKind::Lockout => 7,
        StateKind::Demand => 8,
        StateKind::Marks => 9,
        StateKind::Register => 10,
    }
}

/// A script that replies 1 if the others count by the server's clock, and 0 if by that of the
/// calling process.
pub(crate) const WHICH_CLOCK: &str = "return redis.pcall('TIME')[1] and 1 or 0";

/// How far the server's clock is ahead of the process's, in milliseconds.
///
/// The lean path of a fixed window reads no clock, yet its receipts are times on the server's.
/// Every other reply has the server's time, which corrects this.
#[derive(Default)]
pub(crate) struct ClockOffset(AtomicI64);

impl ClockOffset {
    fn server_time(&self, process_time: UnixTime) -> UnixTime {
        UnixTime(process_time.0.saturating_add_signed(self.0.load(Relaxed)))
    }

    /// The server read its clock at some moment between `sent` and `received`.
    fn correct(&self, server_time: UnixTime, sent: UnixTime, received: UnixTime) {
        let least = server_time.0 as i64 - received.max(sent).0 as i64;
        let most = server_time.0 as i64 - sent.0 as i64;
        self.0
            .store(self.0.load(Relaxed).clamp(least, most), Relaxed);
    }
}

/// One script call: its arguments, and the way to read its reply.
pub(crate) struct Invocation<'a> {
    key: &'a Key,
    ops: &'a [Op],
    sent: UnixTime,
    offset: &'a ClockOffset,
    lean: Option<Lean>,
    is_manual: bool,
}

const HEADER_BYTES: usize = 35;
const OP_BYTES: usize = 34;

/// One operation and its header fit without an allocation.
type Packed = SmallVec<[u8; HEADER_BYTES + OP_BYTES]>;

impl<'a> Invocation<'a> {
    /// `now` is the process's time. A script counts by it only where the server refuses `TIME`, or
    /// if the clock is manual.
    pub(crate) fn new(
        key: &'a Key,
        ops: &'a [Op],
        now: UnixTime,
        is_manual: bool,
        offset: &'a ClockOffset,
    ) -> Self {
        let window = fixed_window_of(key);
        Self {
            key,
            ops,
            sent: now,
            offset,
            lean: window.and_then(|window| Lean::of(window, ops, offset.server_time(now))),
            is_manual,
        }
    }

    /// Gives `ARGV` to `write`. It is made afresh, so that a call in flight holds no copy of it.
    pub(crate) fn with_arguments<T>(&self, write: impl FnOnce(&[&[u8]]) -> T) -> T {
        let mut packed = Packed::with_capacity(HEADER_BYTES + OP_BYTES * self.ops.len());
        packed.extend_from_slice(&header(self.key, self.ops, self.lean, self.sent));
        for op in self.ops {
            pack_op(&mut packed, self.key, op);
        }

        let mut digits = itoa::Buffer::new();
        let member;
        let lean: &[u8] = if let Some(Lean { change, .. }) = self.lean {
            digits.format(change).as_bytes()
        } else if let Some(id) = lone_free(self.ops) {
            // These eight bytes are the member of the id's newest slot.
            member = id.0.to_le_bytes();
            &member
        } else if self.only_reads_periods() {
            b"read"
        } else {
            b""
        };
        let zone = self.time_zone();
        let manual_time = self.is_manual.then(|| self.sent.0.to_string());
        let manual_time = manual_time.unwrap_or_default();

        let arguments = [&packed[..], lean, &zone, manual_time.as_bytes()];
        let last = arguments.iter().rposition(|argument| !argument.is_empty());
        write(&arguments[..=last.unwrap_or(0)])
    }

    fn only_reads_periods(&self) -> bool {
        let is_read = |op: &Op| match op {
            Op::Period(op) => matches!(op, PeriodOp::ReadOpen(_) | PeriodOp::ReadEnded(_)),
            _ => matches!(op, Op::Rate(_, RateOp::Peek { .. })),
        };
        self.key.meter().is_some_and(Meter::is_billing_period) && self.ops.iter().all(is_read)
    }

    /// What the script must know of its window's time zone, if anything.
    fn time_zone(&self) -> Vec<u8> {
        let Some(meter) = self.key.meter() else {
            return Vec::new();
        };
        match (meter.window.zone(), meter.algorithm) {
            (Some(_), Algorithm::FixedWindow) => {
                let ends = ends_around(meter.window, self.sent.0);
                ends.map(u64::to_le_bytes).as_flattened().to_vec()
            }
            (Some(zone), Algorithm::BillingPeriod) if !self.only_reads_periods() => {
                self.zone_offsets(zone, meter.window)
            }
            _ => Vec::new(),
        }
    }

    /// The zone's offsets, around every time for which the call may have to start a period.
    fn zone_offsets(&self, zone: Zone, window: Window) -> Vec<u8> {
        let mut earliest = self.sent;
        for (_, op) in self.ops.iter().filter_map(Op::as_rate) {
            let (_, _, time) = rate_fields(op);
            if time > 0 && !matches!(op, RateOp::Undo { .. }) {
                earliest = earliest.min(UnixTime(time));
            }
        }
        let earliest = earliest.max(self.sent.minus(window.retention()));
        // No period is twice its nominal length.
        let margin = 2 * window.millis();
        let mut offsets = Vec::new();
        for (from, offset) in zone.offsets(earliest.minus(margin).0, self.sent.plus(margin).0) {
            offsets.extend_from_slice(&double(from));
            offsets.extend_from_slice(&(offset as f64).to_le_bytes());
        }
        offsets
    }

    #[cfg(test)]
    pub(crate) fn arguments(&self) -> Vec<Vec<u8>> {
        self.with_arguments(|arguments| arguments.iter().map(|it| it.to_vec()).collect())
    }

    pub(crate) fn script(&self) -> &'static Script {
        let number = script_number(self.key.kind());
        #[cfg(test)]
        if self.is_manual {
            return &super::tests::ON_A_MANUAL_CLOCK[number];
        }
        &SCRIPTS[number]
    }

    /// Reads a reply that is a string. `None` if the key held something that weir did not write.
    pub(crate) fn read_string(&self, reply: &[u8], received: UnixTime) -> Option<Replies> {
        let (time, rest) = reply.split_at_checked(8)?;
        let [time] = words(time)?;
        if time == 0 {
            let [count, time_left] = words(rest)?;
            return self.read_lean(count, time_left, received);
        }
        let now = UnixTime(time);
        self.offset.correct(now, self.sent, received);
        match self.key.kind() {
            StateKind::Counter(meter) if meter.algorithm == Algorithm::SlidingLog => {
                self.read_log(meter.window, rest, now)
            }
            StateKind::Slots => self.read_slots(rest),
            kind => {
                // A reset is the way to be rid of a value that weir did not write.
                let cleared = || {
                    self.ops
                        .iter()
                        .any(Op::is_reset)
                        .then(|| State::unused(kind))
                };
                let mut state = State::decode(kind, rest).or_else(cleared)?;
                Some(state.apply(self.key, self.ops, now))
            }
        }
    }

    /// Reads the short reply of a lean path. That of a fixed window is the count, above 27 bits of
    /// the time left.
    pub(crate) fn read_number(&self, reply: i64, received: UnixTime) -> Option<Replies> {
        let reply = u64::try_from(reply).ok()?;
        if lone_free(self.ops).is_some() {
            let freed = reply > 0;
            let reply = SlotReply {
                admitted: true,
                taken: 0,
                freed,
                time_left: None,
            };
            return Some([Reply::Slots(reply)].into());
        }
        self.read_lean(reply >> 27, reply % (1 << 27), received)
    }

    /// `count` is that after the call.
    fn read_lean(&self, count: u64, time_left: Millis, received: UnixTime) -> Option<Replies> {
        let lean = self.lean?;
        let now = self.offset.server_time(received);
        let found = FixedWindow {
            count: count.checked_add_signed(-lean.change)?,
            end: now.0 + time_left,
        };
        Some(State::Counter(Counter::FixedWindow(found)).apply(self.key, self.ops, now))
    }

    fn read_log(&self, window: Window, reply: &[u8], now: UnixTime) -> Option<Replies> {
        let time_left = |hit_time: Millis| UnixTime(hit_time + window.millis()).since(now);
        let mut chunks = reply.chunks(40);
        let mut replies = Replies::with_capacity(self.ops.len());
        for op in self.ops {
            let (allowance, op) = op.as_rate()?;
            let [admitted, used, newest, blocker, receipt] = words(chunks.next()?)?;
            let admitted = admitted == 1;
            let retry = match op.need() {
                _ if admitted => 0,
                Some(need) if need.get() > allowance.capacity => window.millis(),
                _ => time_left(blocker),
            };
            let reset = if used == 0 { 0 } else { time_left(newest) };
            replies.push(Reply::Rate(RateReply {
                verdict: Verdict {
                    admitted,
                    used,
                    reset,
                    retry,
                },
                receipt: (receipt > 0).then_some(Receipt(UnixTime(receipt))),
            }));
        }
        Some(replies)
    }

    fn read_slots(&self, reply: &[u8]) -> Option<Replies> {
        if reply.len() != 32 * self.ops.len() {
            return None;
        }
        let read = |chunk| {
            let [admitted, taken, freed, time_left] = words(chunk)?;
            Some(Reply::Slots(SlotReply {
                admitted: admitted == 1,
                taken,
                freed: freed == 1,
                time_left: (time_left > 0).then_some(time_left),
            }))
        };
        reply.chunks(32).map(read).collect()
    }
}

fn fixed_window_of(key: &Key) -> Option<Window> {
    let meter = key.meter()?;
    (meter.algorithm == Algorithm::FixedWindow).then_some(meter.window)
}

/// The id of a call that the lean path of slots may take.
fn lone_free(ops: &[Op]) -> Option<HoldId> {
    match ops {
        &[Op::Slots(SlotOp::Free { id, timed: false })] => Some(id),
        _ => None,
    }
}

/// Two bounds for the lean path of a fixed window; a byte each for the window's alignment, its
/// months and whether any operation is a reset; then the window's length and the process's time.
fn header(key: &Key, ops: &[Op], lean: Option<Lean>, now: UnixTime) -> [u8; HEADER_BYTES] {
    let window = key.meter().map(|meter| meter.window);
    let align = window.map_or(0, |window| match window.align() {
        _ if window.zone().is_some() => 3,
        Align::Epoch => 0,
        Align::FirstHit => 1,
        Align::Calendar => 2,
    });
    // Ten years are at most 121 months.
    let months = window.and_then(Window::calendar_months).unwrap_or(0) as u8;
    let mut header = [0; HEADER_BYTES];
    let mut out = &mut header[..];
    out.put_slice(&double(lean.map_or(0, |lean| lean.most)));
    out.put_slice(&double(lean.map_or(0, |lean| lean.expected_time_left)));
    out.put_slice(&[align, months, ops.iter().any(Op::is_reset).into()]);
    out.put_slice(&double(window.map_or(0, Window::millis)));
    out.put_slice(&double(now.0));
    header
}

/// An action and a flag of one byte each, and four numbers. Each script names its own.
fn pack_op(out: &mut Packed, key: &Key, op: &Op) {
    let (action, flag, numbers) = match *op {
        Op::Rate(allowance, op) => {
            let (action, cost, time) = rate_fields(op);
            let flag = match op {
                RateOp::Take { overdraft, .. } => overdraft == Overdraft::Refuse,
                _ => matches!(op, RateOp::Meet { .. }),
            };
            let rate = if key.meter().is_some_and(Meter::is_billing_period) {
                allowance.anchoring().to_number()
            } else {
                allowance.rate
            };
            (action, flag, [rate, allowance.capacity, cost, time])
        }
        // `step` in counter.lua does nothing for an action this high.
        Op::Period(PeriodOp::Restore(period) | PeriodOp::Merge(period)) => {
            let adds = matches!(op, Op::Period(PeriodOp::Merge(_)));
            (32, adds, [period.start.0, 0, period.used, period.end.0])
        }
        Op::Period(PeriodOp::ReadOpen(_) | PeriodOp::ReadEnded(_)) => (33, false, [0; 4]),
        Op::Slots(op) => match op {
            SlotOp::Take {
                id,
                limit,
                lifetime,
            } => (0, false, [lifetime, limit, 0, id.0]),
            SlotOp::Peek { limit } => (1, false, [0, limit, 0, 0]),
            SlotOp::Free { id, timed } => (2, timed, [0, 0, 0, id.0]),
            SlotOp::Reset => (3, false, [0; 4]),
        },
        Op::Estimate(EstimateOp::Save { estimate, lifetime }) => {
            let [first, second] = encode_estimate(estimate);
            (0, false, [lifetime, 0, first, second])
        }
        Op::Estimate(EstimateOp::Claim { leave, lifetime }) => {
            let [first, second] = leave.map_or([0, 0], encode_early_settle);
            (1, leave.is_some(), [lifetime, 0, first, second])
        }
        Op::Register(RegisterOp::Read) => (0, false, [0; 4]),
        Op::Register(RegisterOp::Swap {
            version,
            words: [first, second, third],
            is_locked,
            lifetime_seconds,
        }) => {
            let terms = u64::from(lifetime_seconds) << 16 | u64::from(version);
            (1, is_locked, [first, second, third, terms])
        }
        Op::Lockout(op) => match op {
            LockoutOp::Peek => (0, false, [0; 4]),
            LockoutOp::Start { length, elapsed } => (1, false, [0, 0, length, elapsed]),
            LockoutOp::RaiseTo { violations, wait } => (4, false, [0, 0, wait, violations]),
            LockoutOp::Reset => (2, false, [0; 4]),
            LockoutOp::ClearViolations { elapsed } => (3, false, [0, 0, 0, elapsed]),
        },
        Op::Mark(op) => {
            let numbers = [op.id, op.mark.share.0, op.mark.count, op.seen_at.0];
            (0, false, numbers)
        }
        Op::ReadMark => (0, false, [0; 4]),
        Op::AddDemand(change) => (
            0,
            change < 0,
            [0, 0, change.unsigned_abs().min(MAX_COUNT), 0],
        ),
    };
    out.extend_from_slice(&[action, flag.into()]);
    out.extend_from_slice(numbers.map(double).as_flattened());
    let more = match op {
        Op::Mark(op) => [op.period_end.0, op.period_length],
        // To the script it is a mark whose period is long over, which records nothing.
        Op::ReadMark => [0, 0],
        _ => return,
    };
    out.extend_from_slice(more.map(double).as_flattened());
}

/// The action, the cost and the time of an operation on a rate, as `counter.lua` reads them.
fn rate_fields(op: RateOp) -> (u8, u64, u64) {
    /// A time that never lies in the past.
    const FUTURE: u64 = MAX_COUNT;
    match op {
        RateOp::Take { cost, .. } => (0, cost.get(), 0),
        RateOp::Meet { need } | RateOp::Peek { need } => (1, need.get(), 0),
        RateOp::Add { cost, spent_at } => (2, cost.get(), spent_at.map_or(FUTURE, |time| time.0)),
        RateOp::AddCapped { cost, spent_at } => (7, cost.get(), spent_at.0),
        RateOp::Lease { most } => (3, most.get(), 0),
        RateOp::Refund { cost } => (4, cost.get(), FUTURE),
        RateOp::Undo { cost, receipt } => (5, cost.get(), receipt.0.0),
        RateOp::Reset => (6, 0, 0),
        RateOp::RaiseTo { count, spent_at } => (8, count.get(), spent_at.0),
    }
}

/// A number as Lua counts it.
fn double(number: u64) -> [u8; 8] {
    (number as f64).to_le_bytes()
}
