//! The admin routes.

mod access;
mod audit;
mod composing;
mod incident;
mod lists;
mod openapi;
mod overrides;
mod replicas;
mod secrets;
mod sets;
mod usage;

pub(crate) mod scale;

use serde_json::{Value, json};

use crate::support::api::*;
use crate::support::http::{self, Reply};
use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;
