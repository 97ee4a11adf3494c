//! The callers: their calls arrive, they may hang up, and they settle or refund after a reply.

use super::*;
use crate::decide::{CheckKind, RateCheck};
use crate::model::Overdraft;
use crate::runtime::ActiveRules;

impl World {
    /// A call comes to a worker that is picked at random.
    pub(super) fn arrive(&mut self, request: Request, flow: Flow) {
        let Some(worker) = self.pick_serving_worker() else {
            return;
        };
        let engine = &self.replicas[worker / self.history.scenario.workers].engine;
        let rules = engine.rules().unwrap();
        let call = engine.plan(&rules, &request.domain, &|_| true, true, |planner| {
            planner.plan(&request, unix(self.now))
        });
        habits::learn_from_request(engine, &rules, &request, &call);
        self.start_call(worker, &rules, request, call, flow);
    }

    pub(super) fn pick_serving_worker(&mut self) -> Option<usize> {
        let serving =
            (0..self.workers.len()).filter(|&it| self.workers[it].state == WorkerState::Serving);
        self.rng.choice(serving.collect::<Vec<_>>())
    }

    /// Writes a planned call down, and hands it to its worker.
    pub(super) fn start_call(
        &mut self,
        worker: usize,
        rules: &ActiveRules,
        request: Request,
        call: Call,
        flow: Flow,
    ) {
        let replica = worker / self.history.scenario.workers;
        let unheard_edits = self.unheard_edits(replica);
        let Replica { engine, taught, .. } = &mut self.replicas[replica];
        let now = unix(self.now);
        let number = self.history.calls.len();
        let first_claim = self.history.claims.len();
        for (descriptor, check, mut expected) in
            expected(engine.behaviour(), rules, &request, &call, taught)
        {
            // A proxy's grant is taken only if it fits, and is no violation if it does not.
            let spends = matches!(check.kind, CheckKind::Rate(RateCheck::Spend { .. }));
            if flow == Flow::Report && spends {
                expected.overdraft = Overdraft::Refuse;
                expected.lockouts.clear();
            }
            if request.descriptors[descriptor].intent == Intent::Reset {
                self.history
                    .local
                    .push(LocalEvent::Counted(self.history.claims.len()));
            }
            self.history.claims.push(Claim {
                call: number,
                descriptor,
                check,
                expected,
                sent: None,
                entry: None,
                lockout_entries: Vec::new(),
                denied_in_time: false,
                told: None,
                rests_on: None,
                verdict: None,
                lockout_wait: None,
            });
        }
        let longest = 2 * engine.behaviour().store_timeout.as_micros() as Micros;
        let deadline = self.now + if self.rng.bool() { 15 * MS } else { longest };
        self.history.calls.push(CallRecord {
            request,
            flow,
            worker,
            arrived: self.now,
            deadline,
            claims: first_claim..self.history.claims.len(),
            unheard_edits,
            cancelled: None,
            reply: None,
        });

        let now = Now {
            steady: steady(self.now),
            unix: now,
        };
        let calls = &mut self.workers[worker].calls;
        match calls.start(Box::new(call), steady(deadline), now, || number) {
            Started::Decided(call) => calls.decided.push((number, call)),
            Started::Open(id) => {
                self.workers[worker].numbers.insert(id, number);
                if flow == Flow::Hold && self.rng.f64() < self.history.scenario.hang_ups {
                    let within = pick(&mut self.rng, &[MS, 20 * MS]);
                    let at = self.now + self.rng.u64(..within);
                    self.schedule(at, Event::HangUp(number, id));
                }
            }
        }
        self.at_worker(worker, |_, _| {});
    }

    /// Envoy resets a hold whose client has left, and sends its settle at once. The reset can be so
    /// slow that the hold is answered first.
    pub(super) fn hang_up(&mut self, number: usize, id: CallId) {
        let call = &mut self.history.calls[number];
        if call.reply.is_some() {
            return;
        }
        if self.rng.bool() {
            call.cancelled = Some(self.now);
            let worker = call.worker;
            self.at_worker(worker, |calls, now| calls.cancel(id, None, now));
        }
        self.hung_up.insert(number);
        self.settle(number, false);
    }

    /// A call has its reply. Its client may then make a second call.
    pub(super) fn answer(&mut self, number: usize, call: Box<Call>, now: Now) {
        let record = &mut self.history.calls[number];
        let over_limit = call.is_over_limit();
        let is_served = !over_limit || self.history.scenario.behaviour.shadow_mode;
        record.reply = Some(CallReply {
            at: self.now,
            over_limit,
            failed: !over_limit && call.failure().is_some(),
            denied: call
                .parts
                .iter()
                .map(|part| call.status(part).over_limit)
                .collect(),
        });
        for (index, (_, progress)) in record.claims.clone().zip(call.checks()) {
            self.history.claims[index].verdict = progress.answer().map(|told| told.verdict);
            self.history.claims[index].lockout_wait = progress.lockout_wait();
        }
        let rules = self.replicas[record.worker / self.history.scenario.workers]
            .engine
            .rules();
        habits::learn_from_reply(&rules.unwrap(), &record.request, &call);

        match record.flow {
            Flow::Hold if self.hung_up.contains(&number) => {}
            Flow::Hold => {
                let worker = &mut self.workers[record.worker];
                let id = worker
                    .numbers
                    .iter()
                    .find(|(_, it)| **it == number)
                    .map(|(id, _)| *id);
                // The caller may leave while its reply is on the way.
                let left = id.filter(|_| self.rng.f64() < self.history.scenario.hang_ups / 4.0);
                if let Some(id) = left {
                    record.cancelled = Some(self.now);
                    worker.calls.cancel(id, Some(call), now);
                }
                self.settle(number, is_served && left.is_none());
            }
            Flow::Report => self.answer_report(number, call),
            Flow::CheckThenBill if is_served => {
                let cost = pick(&mut self.rng, &[1, 2, 30]);
                self.follow(number, 300 * MS, |_| Some((Intent::Charge, cost)));
            }
            // As Envoy does when a stream is done, after a 429 too.
            Flow::Plain if self.rng.f64() < self.history.scenario.refunds => {
                self.follow(number, 300 * MS, |(intent, cost)| {
                    (intent == Intent::Charge).then_some((Intent::Refund, cost))
                });
            }
            _ => {}
        }
    }

    /// Ends a hold, as a gateway would.
    fn settle(&mut self, number: usize, is_served: bool) {
        let (costs, within): (&[_], _) = match is_served {
            true => (
                &[None, Some(0), Some(1), Some(2), Some(7), Some(45)],
                pick(&mut self.rng, &[5, 300, 1500]),
            ),
            // Envoy may have given up on the hold, and let the request through.
            false => (&[None, Some(0), Some(0), Some(7)], 2),
        };
        let cost = pick(&mut self.rng, costs);
        let may_repeat = cost.is_some() && !self.history.scenario.overrides;
        let times = match self.rng.u8(..20) {
            0 | 1 => 0,
            2 if may_repeat => 2,
            _ => 1,
        };
        for _ in 0..times {
            self.follow(number, within * MS, |(intent, _)| match (intent, cost) {
                (Intent::Hold(id), Some(cost)) => Some((Intent::Settle(id), cost)),
                (Intent::Hold(id), None) => Some((Intent::Release(id), 1)),
                _ => None,
            });
        }
    }

    /// Schedules a second call, with the descriptors of the first and new intents and costs.
    fn follow(
        &mut self,
        number: usize,
        within: Micros,
        change: impl Fn((Intent, u64)) -> Option<(Intent, u64)>,
    ) {
        let mut request = self.history.calls[number].request.clone();
        request.descriptors.retain_mut(|descriptor| {
            let Some((intent, cost)) = change((descriptor.intent, descriptor.cost)) else {
                return false;
            };
            descriptor.intent = intent;
            descriptor.cost = cost;
            true
        });
        if !request.descriptors.is_empty() {
            let at = self.now + self.rng.u64(..within);
            self.schedule(at, Event::Arrive(request, Flow::Second));
        }
    }
}
