//! The command line.

mod check;
mod explain;
mod rehearsal;
mod replay;
mod test;
mod validate;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

use crate::config::Settings;
use crate::config::flags;
use crate::{go_compat, serve, telemetry};

/// The exit code of a command that could not do its work, where 1 is one of its answers.
const ERROR: u8 = 2;

/// A rate limit service for Envoy
#[derive(Parser)]
#[command(name = "weir", version = env!("WEIR_VERSION_TEXT"), max_term_width = 120)]
enum Subcommand {
    /// Run the service
    Serve(Box<Settings>),
    /// Run the service from the environment variables of envoyproxy/ratelimit
    Compat {
        /// Ignored, as they are there
        #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
        _arguments: Vec<std::ffi::OsString>,
    },
    /// Load rules as `serve` would, and print every problem
    Validate(validate::Args),
    /// Show which rule a descriptor reaches, or why none
    Explain(explain::Args),
    /// Run test files against their rules on a virtual clock; exit 0 if all pass, 1 if not, 2 for a bad file
    Test(test::Args),
    /// Run an access log through draft rules, and report whom they would deny
    Replay(replay::Args),
    /// Ask a running service over gRPC; exit 0 if allowed, 1 if denied, 2 on an error
    Check(check::Args),
}

/// Runs the `weir` program with this process's arguments.
pub fn main() -> ExitCode {
    let invoked_as_go = std::env::args_os()
        .next()
        .is_some_and(|name| Path::new(&name).ends_with("ratelimit"));
    let command = if invoked_as_go {
        Subcommand::Compat {
            _arguments: Vec::new(),
        }
    } else {
        flags::parse(std::env::args_os()).unwrap_or_else(|error| error.exit())
    };
    let served = match command {
        Subcommand::Serve(settings) => {
            telemetry::logs::init(&settings.logs);
            serve::run(*settings)
        }
        Subcommand::Compat { .. } => go_compat::settings()
            .map_err(Into::into)
            .and_then(serve::run),
        Subcommand::Validate(args) => return validate::run(args),
        Subcommand::Explain(args) => return explain::run(args),
        Subcommand::Test(args) => return test::run(args),
        Subcommand::Replay(args) => return replay::run(args),
        Subcommand::Check(args) => return check::run(args),
    };
    served.map_or_else(|error| fail(1, error), |()| ExitCode::SUCCESS)
}

fn fail(code: u8, error: impl Display) -> ExitCode {
    _ = writeln!(io::stderr(), "error: {error}");
    code.into()
}
