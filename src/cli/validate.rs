//! `weir validate`: loads each path as `serve` would, and prints every problem and a summary.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::{load_rules, plural};
use crate::config::LimitDefaultFlags;
use crate::rules::{Loaded, escape};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Rule files, folders of them, or Kubernetes manifests with rules in a ConfigMap; each is
    /// checked on its own
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Exit with 1 on a warning too
    #[arg(long, env = "WEIR_STRICT", value_parser = clap::builder::BoolishValueParser::new())]
    strict: bool,
    #[command(flatten)]
    defaults: LimitDefaultFlags,
}

pub(super) fn run(args: Args) -> ExitCode {
    let options = args.defaults.rule_options();
    let mut code = ExitCode::SUCCESS;
    for path in &args.paths {
        let Some(Loaded { rules, warnings }) = load_rules(path, &options) else {
            code = ExitCode::FAILURE;
            continue;
        };
        let mut result = "ok";
        if args.strict && !warnings.is_empty() {
            result = "fails --strict";
            code = ExitCode::FAILURE;
        }
        // If the output is closed, the exit code still gives the result.
        _ = writeln!(
            io::stdout(),
            "{}: {result}, {}, {}, {}",
            escape(path.as_os_str().as_encoded_bytes()),
            plural(rules.domains().count() as u64, "domain"),
            plural(rules.rules().len() as u64, "rule"),
            plural(warnings.len() as u64, "warning"),
        );
    }
    code
}
