//! The calling convention of the Lua scripts.
//!
//! `KEYS[1]` is the counter. `ARGV[1]` packs the window, the process's time, the operations and any bounds of a lean
//! path. `ARGV[2]` is set if a lean path may take the call. `ARGV[3]` has the ends of a time zone's windows. Tests add
//! a manual clock's time as `ARGV[4]`. Empty arguments at the end are left off.
//!
//! A script applies the operations atomically, and replies with the time and the state that it found.
//! Replaying `step` on those gives each verdict, so that Redis, the ceiling of the whole fleet, spends nothing
//! on working out waits. A log and slots are too large for that; their scripts reply with verdicts.

use std::sync::LazyLock;

use smallvec::SmallVec;

pub(crate) use super::encoding::words;
use super::fixed_window::ends_around;
use super::fixed_window_lean::Lean;
pub(crate) use super::fixed_window_lean::Skew;
use super::{FixedWindow, Kind, State, slots};
use crate::model::{
    Action, Algorithm, Align, MAX_COUNT, Meter, Millis, Operation, Overdraft, Verdict, Verdicts,
};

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
        lua!(
            "fixed_window_lean",
            "clock",
            "fixed_window_lone",
            "step",
            "fixed_window"
        ),
        lua!(
            "clock",
            "sliding_log_lean",
            "step",
            "expire_at",
            "sliding_log"
        ),
        lua!("clock", "sliding_counter_lean", "step", "sliding_counter"),
        lua!("clock", "token_bucket_lean", "step", "token_bucket"),
        lua!("slots_lean", "clock", "expire_at", "slots"),
        lua!("clock", "expire_at", "estimates"),
        lua!("clock", "lockout"),
    ]
    .map(Script::new)
});

/// A script that replies 1 if the others count by the server's clock, and 0 if by that of the calling process.
pub(crate) const WHICH_CLOCK: &str = "return redis.pcall('TIME')[1] and 1 or 0";

impl Script {
    pub(super) fn new(source: &'static str) -> Self {
        Self {
            source,
            sha: sha1_smol::Sha1::from(source).digest().to_string(),
        }
    }
}

/// One script call: its arguments, and the way to read its reply.
pub(crate) struct Invocation<'a> {
    meter: Meter,
    operations: &'a [Operation],
    sent: Millis,
    skew: &'a Skew,
    lean: Option<Lean>,
    arguments: SmallVec<[Argument; 2]>,
}

/// Holds one packed operation and its bounds without allocating.
type Argument = SmallVec<[u8; 96]>;

impl<'a> Invocation<'a> {
    /// `now` is the script's time only where the server refuses `TIME`, or if it is `manual`. Otherwise it is a hint
    /// at which window is open.
    pub(crate) fn new(
        meter: Meter,
        operations: &'a [Operation],
        now: Millis,
        manual: bool,
        skew: &'a Skew,
    ) -> Self {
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
        let guards = operations
            .iter()
            .take_while(|it| matches!(it.action, Action::Expect | Action::Carry(_)))
            .count();
        let is_fixed = meter.algorithm == Algorithm::FixedWindow;
        let lean = is_fixed
            .then(|| Lean::of(meter.window, &operations[guards..], now, skew))
            .flatten();
        // A fixed window records charges that need no bounds whatever its count, so their sum leaves the same state.
        let sum = lean.as_ref().filter(|lean| lean.bounds.is_none());
        match sum.map(|lean| Operation {
            cost: lean.change as u64,
            ..operations[guards]
        }) {
            Some(sum) => operations[..guards]
                .iter()
                .chain([&sum])
                .for_each(|operation| pack(&mut packed, operation)),
            None => operations
                .iter()
                .for_each(|operation| pack(&mut packed, operation)),
        }
        if let Some(Lean {
            bounds: Some(bounds),
            ..
        }) = lean
        {
            packed.extend_from_slice(
                bounds
                    .map(|bound| (bound as f64).to_le_bytes())
                    .as_flattened(),
            );
        }

        let mut arguments = SmallVec::new();
        arguments.push(packed);
        let mut set = |number: usize, bytes: &[u8]| {
            arguments.resize(number - 1, Argument::new());
            arguments.push(Argument::from_slice(bytes));
        };
        if let Some(Lean { change, .. }) = lean {
            set(2, itoa::Buffer::new().format(change).as_bytes());
        } else if let Some(id) = settled_slot(meter, operations) {
            set(2, &id.to_le_bytes());
        }
        if meter.window.zone().is_some() {
            set(
                3,
                ends_around(meter.window, now)
                    .map(u64::to_le_bytes)
                    .as_flattened(),
            );
        }
        if manual {
            set(4, now.to_string().as_bytes());
        }
        Self {
            meter,
            operations,
            sent: now,
            skew,
            lean,
            arguments,
        }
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
        if now == 0 && self.lean.is_some() {
            let [count, time_left] = words(rest)?;
            return self.lean_verdicts(count, time_left);
        }
        self.skew.see(now, self.sent);
        if self.meter.algorithm == Algorithm::SlidingLog {
            return self.log_verdicts(now, rest);
        } else if self.meter.algorithm == Algorithm::Concurrent {
            let verdict = |each| {
                words(each).map(|[admitted, used, id]| slots::verdict(admitted == 1, used, id))
            };
            return (rest.len() == 24 * self.operations.len())
                .then(|| rest.chunks(24).map(verdict).collect())?;
        }
        let mut state = State::decode(self.meter, rest)
            .or_else(|| resets(self.operations).then(|| State::unused(self.meter.algorithm)))?;
        Some(state.apply(self.meter.window, self.operations, now))
    }

    /// For the short reply of a lean path. That of a fixed window is the count, above 27 bits of the time left.
    pub(crate) fn verdicts_from_number(&self, reply: i64) -> Option<Verdicts> {
        let reply = u64::try_from(reply).ok()?;
        match settled_slot(self.meter, self.operations) {
            Some(id) => Some([slots::verdict(true, 0, if reply > 0 { id } else { 0 })].into()),
            None => self.lean_verdicts(reply >> 27, reply % (1 << 27)),
        }
    }

    /// `count` is that after the call. Where no operation needs the time, it is taken to be 0.
    fn lean_verdicts(&self, count: u64, time_left: Millis) -> Option<Verdicts> {
        let Lean { change, end, .. } = *self.lean.as_ref()?;
        let end = end.unwrap_or(time_left);
        let mut state = State(Kind::FixedWindow(FixedWindow {
            count: count.checked_add_signed(-change)?,
            end,
        }));
        Some(state.apply(
            self.meter.window,
            self.operations,
            end.checked_sub(time_left)?,
        ))
    }

    fn log_verdicts(&self, now: Millis, reply: &[u8]) -> Option<Verdicts> {
        let window = self.meter.window.millis();
        let expiry_of = |time: Millis| (time + window).saturating_sub(now);
        let mut chunks = reply.chunks(32);
        let verdicts = self.operations.iter().map(|operation| {
            let [admitted, used, newest, blocker] = words(chunks.next()?)?;
            let admitted = admitted == 1;
            let reserved = admitted && operation.action == Action::Reserve && operation.cost > 0;
            let retry = if operation.can_ever_fit() {
                expiry_of(blocker)
            } else {
                window
            };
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
    operations
        .iter()
        .any(|operation| operation.action == Action::Reset)
}

/// The id that a lone settle frees. Its eight bytes are the member of its newest slot.
fn settled_slot(meter: Meter, operations: &[Operation]) -> Option<u64> {
    let &[
        Operation {
            action: Action::GiveBack(id),
            cost: 1..,
            ..
        },
    ] = operations
    else {
        return None;
    };
    (meter.algorithm == Algorithm::Concurrent).then_some(id)
}

/// The numbers are those of step.lua. An action with no time of its own gets one that never lies in the past.
fn pack(
    out: &mut Argument,
    &Operation {
        action,
        cost,
        allowance,
    }: &Operation,
) {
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
