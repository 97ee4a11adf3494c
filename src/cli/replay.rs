//! `weir replay`: runs an access log through draft rules, on the log's own clock.
//!
//! `log` turns lines into calls, `order` sorts them by time, and `tally` counts what the decision path says of each.

mod fields;
mod log;
mod mapping;
mod order;
mod progress;
mod report;
mod tally;

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::rehearsal::Rehearsal;
use super::{ERROR, fail, validate};
use crate::config::CountingFlags;
use crate::model::{Entry, Request};
use crate::rules::escape;
use log::Log;
use mapping::{LogMapping, parse_recipe};
use order::Sorter;
use progress::Progress;
use report::ReplayReport;
use tally::Tally;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The draft: a rule file or a folder of them
    #[arg(long, env = "WEIR_RULES", value_name = "PATH")]
    rules: PathBuf,
    /// The domain, as in Envoy's rate limit filter
    #[arg(long)]
    domain: String,
    /// A descriptor for each line, with values from the log's fields; KEY==TEXT is a fixed value. May be repeated
    #[arg(long, required = true, value_name = "KEY=FIELD[,KEY=FIELD]", value_parser = parse_recipe)]
    descriptor: Vec<Box<[Entry]>>,
    /// The field with the time: ISO 8601, or a number since 1970
    #[arg(long, default_value = "start_time", value_name = "FIELD")]
    time: String,
    /// The field with each call's cost [default: a cost of 1]
    #[arg(long, value_name = "FIELD")]
    cost: Option<String>,
    /// Today's rules, to show who the draft newly denies
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// An access log with one JSON object on each line, or - for standard input
    log: PathBuf,
    #[command(flatten)]
    counting: CountingFlags,
}

pub(super) fn run(args: Args) -> ExitCode {
    let printed = replay(&args).and_then(|report| {
        let text = if args.json {
            serde_json::to_string_pretty(&report)? + "\n"
        } else {
            report.to_string()
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    });
    printed.map_or_else(|error| fail(ERROR, error), |()| ExitCode::SUCCESS)
}

fn replay(args: &Args) -> Result<ReplayReport, Box<dyn Error>> {
    let draft = rehearse(&args.rules, args)?;
    if draft.rules.set().domain(args.domain.as_bytes()).is_none() {
        let miss = draft.rules.set().explain(args.domain.as_bytes(), &[]).miss;
        return Err(miss.map(|miss| miss.cause).unwrap_or_default().into());
    }
    let current = args
        .against
        .as_deref()
        .map(|path| rehearse(path, args))
        .transpose()?;
    let mapping = LogMapping::new(&args.descriptor, &args.time, args.cost.as_deref());

    let name = escape(args.log.as_os_str().as_encoded_bytes());
    let unreadable = |error| format!("cannot read {name}: {error}");
    let unsortable = |error| {
        format!(
            "cannot sort the log in a temporary file; set TMPDIR to a folder with room: {error}"
        )
    };
    let (source, size) = open(&args.log).map_err(unreadable)?;
    let (mut log, mut sorter) = (Log::new(source, &mapping), Sorter::default());
    let mut progress = Progress::new("reading", size);
    while let Some((at, packed)) = log.next_call().map_err(unreadable)? {
        sorter.push(at, packed).map_err(unsortable)?;
        progress.step(log.bytes_read);
    }
    drop(progress);
    let lines = log.finish().map_err(|cause| format!("{name}: {cause}"))?;

    let mut request = Request {
        domain: args.domain.clone().into(),
        descriptors: Vec::new(),
    };
    let (mut tally, mut progress) = (
        Tally::new(&draft),
        Progress::new("deciding", Some(lines.calls)),
    );
    let mut sorted = sorter.finish().map_err(unsortable)?;
    while let Some((at, packed)) = sorted.next().map_err(unsortable)? {
        mapping.unpack(packed, &mut request.descriptors);
        let before = current
            .as_ref()
            .map(|current| current.decide(at, &request))
            .transpose()?;
        tally.count(
            at,
            &request,
            &draft.decide(at, &request)?,
            before.map(|before| before.over_limit),
        );
        progress.step(tally.calls);
    }
    Ok(ReplayReport::new(&tally, lines, current.is_some()))
}

fn rehearse(rules: &Path, args: &Args) -> Result<Rehearsal, String> {
    let counting = args.counting.clone().into_settings();
    let loaded =
        validate::load(rules.into(), &counting.rule_options()).ok_or("the rules do not load")?;
    Rehearsal::new(loaded.rules, &counting)
}

/// The log, and its size if it has one.
fn open(path: &Path) -> io::Result<(Box<dyn Read>, Option<u64>)> {
    if path == Path::new("-") {
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    Ok((Box::new(file), Some(size).filter(|&size| size > 0)))
}
