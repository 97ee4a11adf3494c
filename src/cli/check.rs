//! `weir check`: ask a running service over gRPC, as Envoy does.

mod question;

pub(super) use self::question::Question;
