//! `weir validate`: load rules as `serve` would, and report every problem.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::rules::{Loaded, Options, escape};
use crate::server::source::{RuleFiles, Select};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Rule files, folders of them, or Kubernetes manifests with rules in a ConfigMap; each is checked on its own
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub(super) fn run(args: Args) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for path in args.paths {
        let name = escape(path.as_os_str().as_encoded_bytes());
        let Some(Loaded { rules, warnings }) = load(path, &Options::default()) else {
            code = ExitCode::FAILURE;
            continue;
        };
        let (domains, rules) = (count(rules.domains().count(), "domain"), count(rules.rules().len(), "rule"));
        // The exit code still gives the result if the reader has gone.
        let _ = writeln!(io::stdout(), "{name}: ok, {domains}, {rules}, {}", count(warnings.len(), "warning"));
    }
    code
}

/// Prints the problems to stderr. `None` if one of them is an error.
pub(super) fn load(path: PathBuf, options: &Options) -> Option<Loaded> {
    let loaded = RuleFiles { path, select: Select::Standard }.load(options);
    let _ = match &loaded {
        Ok(loaded) => loaded.warnings.iter().try_for_each(|warning| writeln!(io::stderr(), "{warning}")),
        Err(problems) => writeln!(io::stderr(), "{problems}"),
    };
    loaded.ok()
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
