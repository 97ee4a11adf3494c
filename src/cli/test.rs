//! `weir test`: runs the calls of test files against their rules, on a virtual clock.

mod call;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::rehearsal::Rehearsal;
use super::validate::{self, count};
use crate::config::{CountingFlags, CountingSettings};
use crate::rules::suite::Suite;
use crate::rules::{self, MAX_BYTES, Place, Problems, escape};
use call::TestCall;

const FAILED: u8 = 1;
const BAD_FILE: u8 = 2;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Test files; each names its own rules
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    counting: CountingFlags,
}

pub(super) fn run(args: Args) -> ExitCode {
    let counting = args.counting.into_settings();
    let code = |path: &PathBuf| match run_file(path, &counting) {
        Ok(0) => 0,
        Ok(_) => FAILED,
        Err(problems) => {
            _ = writeln!(io::stderr(), "{problems}");
            BAD_FILE
        }
    };
    args.files.iter().map(code).max().unwrap_or(0).into()
}

/// Returns how many tests failed. The exit code still gives the result if the output's reader has gone.
fn run_file(path: &Path, settings: &CountingSettings) -> Result<usize, Problems> {
    let suite = read(path)?;
    let mut problems = Problems::default();
    let mut prepare = |spec| TestCall::new(spec, &mut problems);
    let cases: Vec<Vec<_>> = suite
        .cases
        .iter()
        .map(|case| case.calls.iter().map(&mut prepare).collect())
        .collect();
    if problems.has_errors() {
        return Err(problems);
    }
    let unusable = |cause: String| Problems::of(suite.rules.place.clone(), cause);
    let rules = path.parent().unwrap_or(path).join(&suite.rules.value);
    let loaded = validate::load(rules, &settings.rule_options());
    let loaded = loaded.ok_or_else(|| unusable("these rules do not load".into()))?;
    let first = Rehearsal::new(loaded.rules, settings).map_err(unusable)?;

    let mut failed = 0;
    for (case, calls) in suite.cases.iter().zip(&cases) {
        let rehearsal = first.afresh();
        let failures: Vec<String> = calls
            .iter()
            .filter_map(|call| call.make(&rehearsal).err())
            .collect();
        if !failures.is_empty() {
            failed += 1;
            _ = writeln!(
                io::stdout(),
                "FAILED {}\n{}",
                escape(case.name.as_bytes()),
                failures.join("\n")
            );
        }
    }
    let (name, tests) = (
        escape(path.as_os_str().as_encoded_bytes()),
        count(cases.len() as u64, "test"),
    );
    _ = match failed {
        0 => writeln!(io::stdout(), "{name}: ok, {tests}"),
        _ => writeln!(io::stdout(), "{name}: {failed} of {tests} failed"),
    };
    Ok(failed)
}

fn read(path: &Path) -> Result<Suite, Problems> {
    let (name, mut content) = (path.to_string_lossy(), Vec::new());
    let read =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut content));
    read.map_err(|error| Problems::of(Place::whole(&*name), format!("cannot read it: {error}")))?;
    let (suite, warnings) = rules::load_suite(&name, &content)?;
    warnings
        .iter()
        .for_each(|warning| _ = writeln!(io::stderr(), "{warning}"));
    Ok(suite)
}
