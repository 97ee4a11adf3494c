//! The calling convention of the Lua scripts.
//!
//! `KEYS[1]` is the counter. `ARGV[1]` packs the window, the process's time and the operations. `ARGV[2]` is the sum
//! of the costs when fixed_window_lean.lua may take the call. `ARGV[3]` has the ends of a time zone's windows. Tests
//! add a manual clock's time as `ARGV[4]`.
//!
//! A script applies the operations atomically, and replies with the time and the state that it found.
//! Replaying `step` on those gives each verdict, so that Redis, the ceiling of the whole fleet, spends nothing
//! on working out waits. A log and slots are too large for that; their scripts reply with verdicts.

use std::sync::LazyLock;

use smallvec::SmallVec;

use super::encoding::words;
use super::fixed_window::ends_around;
use super::{State, slots};
use crate::model::{Action, Algorithm, Align, MAX_COUNT, Meter, Millis, Operation, Overdraft, Verdict, Verdicts};

pub(crate) struct Script {
    pub source: &'static str,
    /// The SHA-1 that EVALSHA takes, in hexadecimal.
    pub sha: String,
}

/// Joins Lua files into one script.
macro_rules! lua {
    ($($file:literal),*) => { concat!($(include_str!(concat!($file, ".lua"))),*) };
}

/// In the order of [`Algorithm`].
pub(super) static SCRIPTS: LazyLock<[Script; 7]> = LazyLock::new(|| {
    [
        lua!("fixed_window_lean", "clock", "fixed_window_lone", "step", "fixed_window"),
        lua!("clock", "sliding_log_lean", "step", "expire_at", "sliding_log"),
        lua!("clock", "sliding_counter_lean", "step", "sliding_counter"),
        lua!("clock", "token_bucket_lean", "step", "token_bucket"),
        lua!("clock", "expire_at", "slots"),
        lua!("clock", "estimates"),
        lua!("clock", "lockout"),
    ]
    .map(Script::new)
});

/// A script that replies 1 if the others count by the server's clock, and 0 if by that of the calling process.
pub(crate) const WHICH_CLOCK: &str = "return redis.pcall('TIME')[1] and 1 or 0";

impl Script {
    pub(super) fn new(source: &'static str) -> Self {
        Self { source, sha: sha1_smol::Sha1::from(source).digest().to_string() }
    }
}

/// One script call: its arguments, and the way to read its reply.
pub(crate) struct Invocation<'a> {
    meter: Meter,
    operations: &'a [Operation],
    /// The cost in `ARGV[2]`.
    sum: Option<u64>,
    arguments: SmallVec<[Argument; 3]>,
}

/// Holds one packed operation without allocating.
type Argument = SmallVec<[u8; 56]>;

impl<'a> Invocation<'a> {
    /// `now` counts only where the server refuses `TIME`, or if it is `manual`.
    pub(crate) fn new(meter: Meter, operations: &'a [Operation], now: Millis, manual: bool) -> Self {
        let mut packed = Argument::new();
        packed.push(match meter.window.align() {
            _ if meter.window.zone().is_some() => 3,
            Align::Epoch => 0,
            Align::FirstHit => 1,
            Align::Calendar => 2,
        });
        // Ten years are at most 121 months.
        packed.push(meter.window.calendar_months().unwrap_or(0) as u8);
        packed.push(resets(operations).into());
        for number in [meter.window.millis(), now] {
            packed.extend_from_slice(&(number as f64).to_le_bytes());
        }

        // The lean path runs only in an open window, where a guard does nothing.
        let guards = operations.iter().take_while(|it| matches!(it.action, Action::Expect | Action::Carry(_))).count();
        let sum = sum_of_plain_charges(meter, &operations[guards..]);
        match sum {
            Some(sum) => operations[..guards].iter().chain([&sum]).for_each(|operation| pack(&mut packed, operation)),
            None => operations.iter().for_each(|operation| pack(&mut packed, operation)),
        }
        let decimal = |number: u64| Argument::from_slice(itoa::Buffer::new().format(number).as_bytes());
        let mut arguments = SmallVec::new();
        arguments.push(packed);
        let ends = meter.window.zone().map(|_| ends_around(meter.window, now).map(u64::to_le_bytes));
        if sum.is_some() || ends.is_some() || manual {
            arguments.push(sum.map(|sum| decimal(sum.cost)).unwrap_or_default());
        }
        if ends.is_some() || manual {
            arguments.push(ends.map(|ends| Argument::from_slice(ends.as_flattened())).unwrap_or_default());
        }
        arguments.extend(manual.then(|| decimal(now)));
        Self { meter, operations, sum: sum.map(|sum| sum.cost), arguments }
    }

    pub(crate) fn script(&self) -> &'static Script {
        #[cfg(test)]
        if self.arguments.len() == 4 {
            return &super::tests::ON_A_MANUAL_CLOCK[self.meter.algorithm as usize];
        }
        &SCRIPTS[self.meter.algorithm as usize]
    }

    pub(crate) fn arguments(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.arguments.iter().map(|argument| &argument[..])
    }

    /// `None` if the key held something that weir did not write.
    pub(crate) fn verdicts(&self, reply: &[u8]) -> Option<Verdicts> {
        let (now, rest) = reply.split_at_checked(8)?;
        let [now] = words(now)?;
        if self.meter.algorithm == Algorithm::SlidingLog {
            return self.log_verdicts(now, rest);
        } else if self.meter.algorithm == Algorithm::Concurrent {
            let verdict = |each| words(each).map(|[admitted, used, id]| slots::verdict(admitted == 1, used, id));
            return (rest.len() == 24 * self.operations.len()).then(|| rest.chunks(24).map(verdict).collect())?;
        }
        let mut state = State::decode(self.meter, rest)
            .or_else(|| resets(self.operations).then(|| State::unused(self.meter.algorithm)))?;
        Some(state.apply(self.meter.window, self.operations, now))
    }

    /// For the short reply of fixed_window_lean.lua: the count after the call, above 27 bits of the time left.
    pub(crate) fn verdicts_from_number(&self, reply: i64) -> Option<Verdicts> {
        let reply = u64::try_from(reply).ok()?;
        let before = (reply >> 27).checked_sub(self.sum?)?;
        self.verdicts([0, before, reply % (1 << 27)].map(u64::to_le_bytes).as_flattened())
    }

    fn log_verdicts(&self, now: Millis, reply: &[u8]) -> Option<Verdicts> {
        let window = self.meter.window.millis();
        let expiry_of = |time: Millis| (time + window).saturating_sub(now);
        let mut chunks = reply.chunks(32);
        let verdicts = self.operations.iter().map(|operation| {
            let [admitted, used, newest, blocker] = words(chunks.next()?)?;
            let admitted = admitted == 1;
            let reserved = admitted && operation.action == Action::Reserve && operation.cost > 0;
            let retry = if operation.can_ever_fit() { expiry_of(blocker) } else { window };
            Some(Verdict {
                admitted,
                used,
                reset: if used == 0 { 0 } else { expiry_of(newest) },
                retry: if admitted { 0 } else { retry },
                receipt: if reserved { newest } else { 0 },
            })
        });
        verdicts.collect()
    }
}

fn resets(operations: &[Operation]) -> bool {
    operations.iter().any(|operation| operation.action == Action::Reset)
}

/// A fixed window records these charges whatever its count, so one charge of their sum leaves the same state.
fn sum_of_plain_charges(meter: Meter, operations: &[Operation]) -> Option<Operation> {
    let plain = |operation: &Operation| {
        operation.action == Action::Charge && operation.allowance.overdraft == Overdraft::Charge
    };
    if meter.algorithm != Algorithm::FixedWindow || !operations.iter().all(plain) {
        return None;
    }
    let cost = operations.iter().fold(0, |sum, operation| (sum + operation.cost).min(MAX_COUNT));
    operations.first().filter(|_| cost > 0).map(|first| Operation { cost, ..*first })
}

/// The numbers are those of step.lua. An action with no time of its own gets one that never lies in the past.
fn pack(out: &mut Argument, &Operation { action, cost, allowance }: &Operation) {
    let (action, time) = match action {
        Action::Charge => (0, MAX_COUNT),
        Action::Reserve => (1, MAX_COUNT),
        Action::DryRun => (2, MAX_COUNT),
        Action::Late(time) => (3, time),
        Action::Overdraw(time) => (4, time),
        Action::Prepay => (5, MAX_COUNT),
        Action::Fetch => (6, MAX_COUNT),
        Action::Refund => (7, MAX_COUNT),
        Action::GiveBack(receipt) => (8, receipt),
        Action::Rebate(receipt) => (9, receipt),
        Action::Reset => (10, MAX_COUNT),
        Action::Expect => (20, MAX_COUNT),
        Action::Carry(time) => (21, time),
        Action::Hold(id) => (11, id),
        Action::Lock => (12, MAX_COUNT),
    };
    out.extend_from_slice(&[action, u8::from(allowance.overdraft == Overdraft::Refuse)]);
    for number in [allowance.rate, allowance.capacity, cost, time] {
        out.extend_from_slice(&(number as f64).to_le_bytes());
    }
}
