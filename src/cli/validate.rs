//! `weir validate`: load rules as `serve` would, and report every problem.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::config::{FileFilter, LimitDefaultFlags};
use crate::rule_source::RuleFiles;
use crate::rules::{Loaded, Options, escape};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Rule files, folders of them, or Kubernetes manifests with rules in a ConfigMap; each is checked on its own
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Exit with 1 on a warning too
    #[arg(long, env = "WEIR_STRICT", value_parser = clap::builder::BoolishValueParser::new())]
    strict: bool,
    #[command(flatten)]
    defaults: LimitDefaultFlags,
}

pub(super) fn run(args: Args) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for path in args.paths {
        let name = escape(path.as_os_str().as_encoded_bytes());
        let Some(Loaded { rules, warnings }) = load(path, &args.defaults.rule_options()) else {
            code = ExitCode::FAILURE;
            continue;
        };
        let refused = args.strict && !warnings.is_empty();
        if refused {
            code = ExitCode::FAILURE;
        }
        let counts = [
            (rules.domains().count(), "domain"),
            (rules.rules().len(), "rule"),
            (warnings.len(), "warning"),
        ];
        let counts = counts
            .map(|(number, noun)| count(number as u64, noun))
            .join(", ");
        // The exit code still gives the result if the reader has gone.
        let _ = writeln!(
            io::stdout(),
            "{name}: {}, {counts}",
            if refused { "fails --strict" } else { "ok" }
        );
    }
    code
}

/// Prints the problems to stderr. `None` if one of them is an error.
pub(super) fn load(path: PathBuf, options: &Options) -> Option<Loaded> {
    let loaded = RuleFiles {
        path,
        filter: FileFilter::Standard,
    }
    .load(options);
    let _ = match &loaded {
        Ok(loaded) => loaded
            .warnings
            .iter()
            .try_for_each(|warning| writeln!(io::stderr(), "{warning}")),
        Err(problems) => writeln!(io::stderr(), "{problems}"),
    };
    loaded.ok()
}

pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
