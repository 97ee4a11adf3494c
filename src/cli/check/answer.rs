//! The service's reply, for people and for scripts. The JSON field names are an interface.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::Question;
use crate::proto::RateLimitResponse;
use crate::proto::rate_limit_response::{Code, RateLimit};
use crate::rules::{descriptor_text, escape};

#[derive(Serialize)]
pub(super) struct ShownReply {
    pub allowed: bool,
    statuses: Vec<ShownStatus>,
}

#[derive(Serialize)]
struct ShownStatus {
    descriptor: String,
    allowed: bool,
    limit: Option<ShownLimit>,
    remaining: u32,
    reset_seconds: Option<u64>,
}

#[derive(Serialize)]
struct ShownLimit {
    requests_per_unit: u32,
    unit: String,
    unit_multiplier: u32,
    name: String,
}

impl ShownReply {
    pub(super) fn new(question: &Question, reply: RateLimitResponse) -> Result<Self, &'static str> {
        let allowed = match reply.overall_code() {
            Code::Ok => true,
            Code::OverLimit => false,
            Code::Unknown => return Err("the reply holds no decision"),
        };
        let statuses = question
            .descriptors
            .iter()
            .zip(reply.statuses)
            .map(|(entries, status)| ShownStatus {
                descriptor: descriptor_text(entries),
                allowed: status.code() != Code::OverLimit,
                limit: status.current_limit.as_ref().map(ShownLimit::new),
                remaining: status.limit_remaining,
                reset_seconds: status
                    .duration_until_reset
                    .and_then(|reset| reset.seconds.try_into().ok()),
            });
        Ok(Self {
            allowed,
            statuses: statuses.collect(),
        })
    }
}

impl ShownLimit {
    fn new(limit: &RateLimit) -> Self {
        Self {
            requests_per_unit: limit.requests_per_unit,
            unit: limit.unit().as_str_name().to_lowercase(),
            unit_multiplier: limit.unit_multiplier.unwrap_or(1),
            name: escape(&limit.name),
        }
    }
}

fn decision(allowed: bool) -> &'static str {
    if allowed { "allowed" } else { "denied" }
}

impl fmt::Display for ShownReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(decision(self.allowed))?;
        self.statuses
            .iter()
            .try_for_each(|status| write!(f, "\n  {status}"))
    }
}

impl fmt::Display for ShownStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}, ", self.descriptor, decision(self.allowed))?;
        match &self.limit {
            None if self.remaining == u32::MAX => f.write_str("unlimited")?,
            None => f.write_str("no rule applies")?,
            Some(limit) if self.allowed => write!(f, "{} left of {limit}", self.remaining)?,
            Some(limit) => write!(f, "over {limit}")?,
        }
        let Some(seconds) = self.reset_seconds else {
            return Ok(());
        };
        let event = if self.allowed { "resets" } else { "retry" };
        write!(
            f,
            ", {event} in {}",
            humantime::format_duration(Duration::from_secs(seconds))
        )
    }
}

impl fmt::Display for ShownLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.unit_multiplier {
            _ if self.unit == "unknown" => write!(f, "{} in flight", self.requests_per_unit)?,
            1 => write!(f, "{} per {}", self.requests_per_unit, self.unit)?,
            units => write!(f, "{} per {units} {}s", self.requests_per_unit, self.unit)?,
        }
        if self.name.is_empty() {
            Ok(())
        } else {
            write!(f, " ({})", self.name)
        }
    }
}
