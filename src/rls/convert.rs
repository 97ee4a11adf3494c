//! Between Envoy's messages and the limiter's words.

use crate::model::{
    Align, Descriptor, Entry, Intent, Request, RequestedLimit, Unit, Window, narrow,
};
use crate::proto::rate_limit_descriptor::RateLimitOverride;
use crate::proto::rate_limit_response::{Code, DescriptorStatus, RateLimit, rate_limit};
use crate::proto::{RateLimitRequest, RateLimitResponse};
use crate::runtime::{Outcome, Standing, Status};

pub(super) fn request(request: RateLimitRequest) -> Request {
    let default_cost = u64::from(request.hits_addend.max(1));
    let descriptors = request
        .descriptors
        .into_iter()
        .map(|descriptor| Descriptor {
            entries: descriptor
                .entries
                .into_iter()
                .map(|entry| Entry {
                    key: entry.key,
                    value: entry.value,
                })
                .collect(),
            cost: descriptor.hits_addend.unwrap_or(default_cost),
            intent: if descriptor.is_negative_hits {
                Intent::Refund
            } else {
                Intent::Charge
            },
            limit: descriptor.limit.and_then(requested_limit),
            sent: None,
        });
    Request {
        domain: request.domain,
        descriptors: descriptors.collect(),
    }
}

/// `None` for an unknown unit, which Envoy does send, and for a window above ten years.
fn requested_limit(limit: RateLimitOverride) -> Option<RequestedLimit> {
    let unit = Unit::ALL
        .into_iter()
        .find(|&unit| wire_unit(unit) as i32 == limit.unit)?;
    let window = Window::new(
        unit,
        limit.unit_multiplier.unwrap_or(1).max(1),
        Align::Epoch,
    )?;
    Some(RequestedLimit {
        requests_per_unit: limit.requests_per_unit,
        window,
    })
}

pub(super) fn response(decision: &Outcome) -> RateLimitResponse {
    RateLimitResponse {
        overall_code: code(decision.over_limit),
        statuses: decision.statuses.iter().map(status).collect(),
        ..RateLimitResponse::default()
    }
}

fn status(status: &Status) -> DescriptorStatus {
    let bare = DescriptorStatus {
        code: code(status.over_limit),
        ..DescriptorStatus::default()
    };
    let usage = match &status.standing {
        Standing::NoLimit => return bare,
        Standing::Unlimited => {
            return DescriptorStatus {
                limit_remaining: u32::MAX,
                ..bare
            };
        }
        Standing::Limited(usage) => usage,
    };
    let window = usage.window();
    DescriptorStatus {
        current_limit: Some(RateLimit {
            requests_per_unit: narrow(usage.limit.requests_per_unit),
            unit: window.map_or(rate_limit::Unit::Unknown, |window| wire_unit(window.unit()))
                as i32,
            name: usage.name.clone(),
            unit_multiplier: window
                .map(Window::multiplier)
                .filter(|&multiplier| multiplier != 1),
        }),
        limit_remaining: narrow(usage.remaining()),
        // Envoy drops the nanoseconds, so anything but rounding up would invite a retry that fails.
        duration_until_reset: Some(prost_types::Duration {
            seconds: usage.wait().div_ceil(1000) as i64,
            nanos: 0,
        }),
        ..bare
    }
}

fn code(over_limit: bool) -> i32 {
    (if over_limit {
        Code::OverLimit
    } else {
        Code::Ok
    }) as i32
}

fn wire_unit(unit: Unit) -> rate_limit::Unit {
    match unit {
        Unit::Second => rate_limit::Unit::Second,
        Unit::Minute => rate_limit::Unit::Minute,
        Unit::Hour => rate_limit::Unit::Hour,
        Unit::Day => rate_limit::Unit::Day,
        Unit::Week => rate_limit::Unit::Week,
        Unit::Month => rate_limit::Unit::Month,
        Unit::Year => rate_limit::Unit::Year,
    }
}
