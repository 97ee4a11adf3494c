//! `weir replay`: runs an access log through draft rules, on the log's own clock.
//!
//! The first pass reads the log (`log`), splits each line into fields (`formats`), makes a call of
//! those (`mapping`), and sorts the calls by time (`sort`). The second pass decides each call,
//! counts the outcomes (`totals`), and prints them (`report`).

mod formats;
mod log;
mod mapping;
mod report;
mod sort;
mod totals;

use std::cell::Cell;
use std::error::Error;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::offline::OfflineService;
use super::{ERROR, fail, load_rules};
use crate::config::{CountingFlags, CountingSettings};
use crate::model::Request;
use crate::rules::escape;
use log::{LineCounts, Log};
use mapping::{Mapping, MappingArgs};
use report::Report;
use sort::{SortedCalls, Sorter};
use totals::Totals;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The draft: a rule file or a folder of them
    #[arg(long, env = "WEIR_RULES", value_name = "PATH")]
    rules: PathBuf,
    /// The domain, as in Envoy's rate limit filter
    #[arg(long)]
    domain: String,
    #[command(flatten)]
    mapping: MappingArgs,
    /// Today's rules, to show who the draft newly denies
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,
    /// Overrides to apply, as GET /config lists them
    #[arg(long, value_name = "FILE")]
    overrides: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// An access log, or - for standard input: JSON lines, Envoy's or Istio's default text, or
    /// nginx's combined format; plain or in gzip
    log: PathBuf,
    #[command(flatten)]
    counting: CountingFlags,
}

pub(super) fn run(args: Args) -> ExitCode {
    match replay(&args).and_then(|report| print(&report, args.json)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => fail(ERROR, error),
    }
}

fn print(report: &Report, json: bool) -> Result<(), Box<dyn Error>> {
    let text = if json {
        serde_json::to_string_pretty(report)? + "\n"
    } else {
        report.to_string()
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn replay(args: &Args) -> Result<Report, Box<dyn Error>> {
    let counting = args.counting.clone().into_settings();
    let draft = service(&args.rules, &counting)?;
    let domain = args.domain.as_bytes();
    if draft.rules.set().domain(domain).is_none() {
        let miss = draft.rules.set().explain(domain, &[]).miss;
        return Err(miss.map(|miss| miss.cause).unwrap_or_default().into());
    }
    let current = match &args.against {
        Some(path) => Some(service(path, &counting)?),
        None => None,
    };
    if let Some(path) = &args.overrides {
        let name = escape(path.as_os_str().as_encoded_bytes());
        let export = read_text(path).map_err(|error| format!("cannot read {name}: {error}"))?;
        for service in [&draft].into_iter().chain(&current) {
            service
                .import_overrides(&export)
                .map_err(|cause| format!("{name}: {cause}"))?;
        }
    }
    let mapping = Mapping::new(&args.mapping);
    let (mut calls, lines) = read_calls(&args.log, &mapping)?;

    let mut request = Request {
        domain: args.domain.clone().into(),
        descriptors: Vec::new(),
    };
    let mut totals = Totals::new(draft.rules.clone());
    let mut progress = Progress::new("deciding", lines.calls);
    while let Some((time, packed)) = calls.next().map_err(sort_error)? {
        mapping.unpack(packed, &mut request.descriptors);
        let was_denied = match &current {
            Some(current) => Some(current.decide(time, &request)?.over_limit),
            None => None,
        };
        totals.count(time, &request, &draft.decide(time, &request)?, was_denied);
        progress.count_call(totals.calls);
    }
    Ok(Report::new(&totals, lines, current.is_some()))
}

fn service(rules: &Path, counting: &CountingSettings) -> Result<OfflineService, String> {
    let loaded = load_rules(rules, &counting.rule_options()).ok_or("the rules do not load")?;
    OfflineService::new(loaded.rules, counting)
}

/// UTF-8, or the UTF-16 that PowerShell's `>` writes.
fn read_text(path: &Path) -> io::Result<String> {
    io::read_to_string(
        DecodeReaderBytesBuilder::new()
            .strip_bom(true)
            .build(File::open(path)?),
    )
}

fn read_calls(path: &Path, mapping: &Mapping) -> Result<(SortedCalls, LineCounts), String> {
    let name = escape(path.as_os_str().as_encoded_bytes());
    let read_error = |error| format!("cannot read {name}: {error}");
    let input = Input::open(path).map_err(read_error)?;
    let bytes_read = input.bytes_read.clone();
    let mut progress = Progress::new("reading", input.size);

    let mut log = Log::new(input, mapping).map_err(read_error)?;
    let mut sorter = Sorter::default();
    while let Some((time, packed)) = log.next_call().map_err(read_error)? {
        sorter.push(time, packed).map_err(sort_error)?;
        progress.count_call(bytes_read.get());
    }
    let lines = log.finish().map_err(|cause| format!("{name}: {cause}"))?;
    Ok((sorter.finish().map_err(sort_error)?, lines))
}

fn sort_error(error: io::Error) -> String {
    format!("cannot sort the log in a temporary file; set TMPDIR to a folder with room: {error}")
}

/// The log's file or standard input. It counts the bytes that are read, before decompression.
struct Input {
    reader: Box<dyn Read>,
    /// 0 if it is unknown, as for a pipe.
    size: u64,
    bytes_read: Rc<Cell<u64>>,
}

impl Input {
    fn open(path: &Path) -> io::Result<Self> {
        let mut size = 0;
        let reader: Box<dyn Read> = if path == Path::new("-") {
            Box::new(io::stdin())
        } else {
            let file = File::open(path)?;
            size = file.metadata()?.len();
            Box::new(file)
        };
        Ok(Self {
            reader,
            size,
            bytes_read: Rc::default(),
        })
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        self.bytes_read.update(|total| total + length as u64);
        Ok(length)
    }
}

/// A progress line on standard error, if that is a terminal. Dropping this erases the line.
struct Progress {
    task: &'static str,
    /// 0 if it is unknown.
    total: u64,
    calls: u64,
    on_terminal: bool,
}

impl Progress {
    /// A few hundredths of a second of work.
    const CALLS_PER_UPDATE: u64 = 20_000;

    fn new(task: &'static str, total: u64) -> Self {
        Self {
            task,
            total,
            calls: 0,
            on_terminal: io::stderr().is_terminal(),
        }
    }

    /// `done` is in the unit of the total.
    fn count_call(&mut self, done: u64) {
        self.calls += 1;
        if self.on_terminal && self.calls.is_multiple_of(Self::CALLS_PER_UPDATE) {
            let share = match (done * 100).checked_div(self.total) {
                Some(percent) => format!(", {}%", percent.min(100)),
                None => String::new(),
            };
            _ = write!(io::stderr(), "\r{}: {} calls{share}", self.task, self.calls);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_terminal && self.calls >= Self::CALLS_PER_UPDATE {
            _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
