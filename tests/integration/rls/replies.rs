//! The fields of a gRPC reply, and which requests are refused.

use bytes::Bytes;
use prost::Message;
use tonic::Code;

use crate::support::grpc::{SHOULD_RATE_LIMIT, framed};
use crate::support::weir::Weir;
use crate::support::wire::{
    DAY, Descriptor, DescriptorStatus, HOUR, Limit, MINUTE, MONTH, OK, OVER_LIMIT, SECOND, WEEK,
    YEAR, descriptor, request,
};

const RULES: &str = "
domain: test
descriptors:
  - { key: user, rate_limit: { unit: hour, requests_per_unit: 2, align: first_hit, name: hourly } }
  - key: bucket
    rate_limit:
      { unit: minute, unit_multiplier: 15, requests_per_unit: 1, burst: 5, algorithm: token_bucket }
  - { key: free, rate_limit: { unlimited: true } }
  - key: shadow
    shadow_mode: true
    rate_limit: { unit: hour, requests_per_unit: 1, align: first_hit }
  - { key: quota, quota_mode: true, rate_limit: { unit: year, requests_per_unit: 1 } }
  - key: tenant
    descriptors:
      - { key: user, rate_limit: { unit: year, requests_per_unit: 1 } }
";

fn bare(limit_remaining: u32) -> DescriptorStatus {
    DescriptorStatus {
        code: OK,
        limit_remaining,
        ..DescriptorStatus::default()
    }
}

/// The real clock runs between calls, so a wait may have shrunk a little.
#[track_caller]
fn assert_resets_in(status: &DescriptorStatus, seconds: i64) {
    assert!(
        (seconds - 60..=seconds).contains(&status.reset_seconds()),
        "{status:?} should reset in {seconds} s"
    );
}

#[test]
fn a_descriptor_without_a_limit_gets_a_bare_ok() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    let unmatched = [
        descriptor("other", "a"),
        descriptor("tenant", "a"),
        descriptor("user", "a").and("too", "deep"),
        descriptor("", ""),
        descriptor(b"\xff", "a"),
        Descriptor::default(),
    ];
    let reply = client.ask("test", unmatched);
    assert_eq!((reply.overall_code, reply.statuses), (OK, vec![bare(0); 6]));
    for domain in [&b"unknown"[..], b"TEST", b"\xff"] {
        let reply = client
            .call(&request(domain, [descriptor("user", "a")]))
            .unwrap();
        assert_eq!((reply.overall_code, reply.statuses), (OK, vec![bare(0)]));
    }
    assert_eq!(
        client.hit("test", descriptor("free", "a")).statuses,
        [bare(u32::MAX)]
    );
}

#[test]
fn a_limited_descriptor_reports_its_limit_what_is_left_and_the_reset() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    let hourly = Limit {
        requests_per_unit: 2,
        unit: HOUR,
        name: "hourly".into(),
        unit_multiplier: None,
    };
    for (code, left) in [(OK, 1), (OK, 0), (OVER_LIMIT, 0)] {
        let reply = client.hit("test", descriptor("user", "a"));
        assert_eq!(
            (reply.overall_code, reply.verdicts()),
            (code, vec![(code, left)])
        );
        assert_eq!(reply.status().current_limit.as_ref(), Some(&hourly));
        assert_resets_in(reply.status(), 3600);
    }
}

#[test]
fn the_reset_is_until_whole_when_admitted_and_until_a_retry_passes_when_denied() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    for (cost, verdict, tokens_to_wait) in
        [(4, (true, 1), 4), (3, (false, 0), 2), (6, (false, 0), 1)]
    {
        let reply = client.hit("test", descriptor("bucket", "a").cost(cost));
        assert_eq!(reply.verdict(), verdict);
        assert_eq!(
            reply
                .status()
                .current_limit
                .as_ref()
                .unwrap()
                .unit_multiplier,
            Some(15)
        );
        assert_resets_in(reply.status(), tokens_to_wait * 900);
    }
}

#[test]
fn every_unit_has_envoys_number() {
    let names = ["second", "minute", "hour", "day", "week", "month", "year"];
    let rule = |unit| {
        format!(
            "  - {{ key: {unit}, \
             rate_limit: {{ unit: {unit}, requests_per_unit: 9, align: first_hit }} }}\n"
        )
    };
    let weir = Weir::serve(&format!(
        "domain: test\ndescriptors:\n{}",
        names.map(rule).concat()
    ))
    .start();
    let reply = weir
        .client()
        .ask("test", names.map(|unit| descriptor(unit, "a")));
    let units: Vec<_> = reply
        .statuses
        .iter()
        .map(|status| (status.limit().unwrap().1, status.reset_seconds()))
        .collect();
    let seconds = [1, 60, 3600, 86_400, 7 * 86_400, 30 * 86_400, 365 * 86_400];
    assert_eq!(
        units,
        Vec::from_iter(
            [SECOND, MINUTE, HOUR, DAY, WEEK, MONTH, YEAR]
                .into_iter()
                .zip(seconds)
        )
    );
}

#[test]
fn a_shadow_rule_counts_and_reports_but_never_denies() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    for _ in 0..3 {
        let reply = client.hit("test", descriptor("shadow", "a"));
        assert_eq!((reply.overall_code, reply.verdicts()), (OK, vec![(OK, 0)]));
        assert_eq!(reply.status().limit(), Some((1, HOUR)));
        assert_resets_in(reply.status(), 3600);
    }
    assert_eq!(
        weir.metric("weir_decisions_total", &[("outcome", "shadow")]),
        2.0
    );
}

#[test]
fn the_shadow_mode_flag_lets_every_call_through() {
    let weir = Weir::serve(RULES).arg("--shadow-mode").start();
    let client = weir.client();
    assert_eq!(
        [(); 3].map(|()| client.hit("test", descriptor("user", "a")).verdict()),
        [(true, 1), (true, 0), (true, 0)]
    );
}

#[test]
fn quota_descriptors_deny_only_when_all_of_them_are_spent() {
    let by_rule = Weir::serve(RULES).arg("--all-or-nothing=false").start();
    let by_flag = Weir::serve(RULES)
        .arg("--all-or-nothing=false")
        .arg("--quota-mode")
        .start();
    let ask = |weir: &Weir, descriptors: [Descriptor; 2]| {
        let reply = weir.client().ask("test", descriptors);
        (
            reply.overall_code,
            [reply.statuses[0].code, reply.statuses[1].code],
        )
    };
    let quota = |name| descriptor("quota", name);
    let user = |name| descriptor("user", name);
    assert_eq!(
        ask(&by_rule, [quota("a").cost(2), quota("b")]),
        (OK, [OVER_LIMIT, OK])
    );
    assert_eq!(
        ask(&by_rule, [quota("a"), quota("b")]),
        (OVER_LIMIT, [OVER_LIMIT, OVER_LIMIT])
    );
    assert_eq!(
        ask(&by_rule, [quota("a"), user("a")]),
        (OVER_LIMIT, [OVER_LIMIT, OK])
    );
    assert_eq!(
        ask(&by_rule, [quota("c"), user("b").cost(3)]),
        (OVER_LIMIT, [OK, OVER_LIMIT])
    );
    assert_eq!(
        ask(&by_flag, [user("a"), user("b").cost(3)]),
        (OK, [OK, OVER_LIMIT])
    );
}

#[test]
fn an_empty_domain_or_no_descriptor_is_an_invalid_argument() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    for (call, cause) in [
        (request("", [descriptor("user", "a")]), "domain"),
        (request("test", []), "descriptor"),
    ] {
        let status = client.call(&call).unwrap_err();
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(cause),
            "{status}"
        );
    }
    assert_eq!(weir.metric("weir_calls_total", &[("code", "invalid")]), 2.0);
    let unknown_method = client
        .send_to("/envoy.service.ratelimit.v3.RateLimitService/Other", &())
        .unwrap();
    assert_eq!(
        unknown_method.answer().unwrap_err().code(),
        Code::Unimplemented
    );
    assert_eq!(
        client.hit("test", descriptor("user", "a")).verdict(),
        (true, 1)
    );
}

#[test]
fn a_request_may_have_1024_descriptors() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    let users = |count| {
        request(
            "test",
            (0..count).map(|user: u32| descriptor("user", user.to_string())),
        )
    };
    let status = client.call(&users(1025)).unwrap_err();
    assert!(
        status.code() == Code::InvalidArgument
            && status.message().replace(',', "").contains("1024"),
        "{status}"
    );
    assert_eq!(
        client.call(&users(1024)).unwrap().verdicts(),
        [(OK, 1); 1024]
    );
}

#[test]
fn a_request_may_take_4_mib() {
    const LIMIT: usize = 4 << 20;
    let of_size = |size: usize| {
        let with_value = |length| request("test", [descriptor("user", vec![0xff; length])]);
        with_value(LIMIT + size - with_value(LIMIT).encoded_len())
    };
    assert_eq!(of_size(LIMIT).encoded_len(), LIMIT);
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    let status = client.call(&of_size(LIMIT + 1)).unwrap_err();
    assert!(
        matches!(status.code(), Code::ResourceExhausted | Code::OutOfRange),
        "{status}"
    );
    assert_eq!(
        [(); 3].map(|()| client.call(&of_size(LIMIT)).unwrap().allowed()),
        [true, true, false]
    );
}

#[test]
fn a_call_gets_the_same_answer_and_count_however_it_is_cut_into_frames() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    let send = |frames: &[&[u8]]| {
        let mut call = client.open(SHOULD_RATE_LIMIT).unwrap();
        for (number, frame) in (1..).zip(frames) {
            call.write(Bytes::copy_from_slice(frame), number == frames.len());
        }
        call.answer()
            .map(|answer| answer.verdict())
            .map_err(|status| status.code())
    };
    type Cut = fn(&[u8]) -> Vec<&[u8]>;
    let cuts: [Cut; 5] = [
        |body| vec![body],
        |body| vec![body, b""],
        |body| vec![body, b"", b""],
        |body| vec![b"", body],
        |body| body.chunks(3).collect(),
    ];
    for (user, cut) in cuts.into_iter().enumerate() {
        let body = framed(&request("test", [descriptor("user", user.to_string())]));
        let broken = [
            body[..body.len() - 1].to_vec(),
            [&[1], &body[1..]].concat(),
            [&body[..5], &vec![0xff; body.len() - 5]].concat(),
            body.repeat(2),
        ];
        assert_eq!(
            broken.map(|body| send(&cut(&body))),
            [Err(Code::Internal); 4],
            "cut {user}"
        );
        assert_eq!(
            send(&[cut(&body), cut(&body)].concat()),
            Err(Code::Internal),
            "cut {user}"
        );
        let answers = [(); 3].map(|()| send(&cut(&body)));
        assert_eq!(
            answers,
            [(true, 1), (true, 0), (false, 0)].map(Ok),
            "cut {user}"
        );
    }
}

#[test]
fn a_requests_own_limit_keeps_its_rules_name_overdraft_and_start() {
    let rules = "domain: d
descriptors:
- key: plan
  rate_limit: { name: paid, unit: month, requests_per_unit: 9, timezone: Asia/Kolkata,
                align: calendar, overdraft: charge }
- key: list
  rate_limits:
  - { name: short, unit: minute, requests_per_unit: 9 }
  - { name: long, unit: day, requests_per_unit: 9, align: first_hit }
";
    let weir = Weir::serve(rules).start();
    let client = weir.client();
    let hit = |key, unit, cost| {
        let reply = client.hit("d", descriptor(key, "a").overridden(5, unit).cost(cost));
        let name = reply.status().current_limit.as_ref().unwrap().name.clone();
        (reply.verdict(), name, reply.status().reset_seconds())
    };
    // The minute of the hour at which a window ends. In Kolkata, midnight is at 18:30 UTC.
    let end_minute = |reset: i64| (jiff::Timestamp::now().as_second() + reset + 30) / 60 % 60;

    let (verdict, name, reset) = hit("plan", YEAR, 2);
    assert_eq!(verdict, (true, 3));
    assert_eq!(name, "paid");
    assert_eq!(end_minute(reset), 30);
    assert_eq!(hit("plan", YEAR, 4).0, (false, 0));
    assert_eq!(
        hit("plan", YEAR, 1).0,
        (false, 0),
        "the denied cost was recorded"
    );
    assert_eq!(
        end_minute(hit("plan", HOUR, 1).2),
        0,
        "an hour has no time zone"
    );
    assert_eq!(hit("list", DAY, 1), ((true, 4), "long".into(), 86_400));
}
