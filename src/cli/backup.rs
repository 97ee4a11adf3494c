//! `weir export` and `weir import`: copy overrides and long counters out of a running service and
//! into another.
//!
//! An import reads its file twice, and both times sends it in small batches. The first time, the
//! service only checks them. So a bad file changes nothing, and memory does not grow with the file.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use reqwest::{Method, StatusCode};
use tempfile::NamedTempFile;

use super::admin_client::{AdminArgs, AdminClient, CallError};
use super::input::{Input, Progress, text_of};
use super::{ERROR, fail, plural};
use crate::admin::ImportReply;
use crate::backup::{LineError, Reader, Record, Totals, Writer};
use crate::rules::escape;

const BATCH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    Overrides,
    Counters,
}

#[derive(Debug, clap::Args)]
pub(super) struct ExportArgs {
    /// Write to this file, not to standard output; a failed export leaves the file as it was
    file: Option<PathBuf>,
    /// Export only this part; counters include lockouts
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
    #[command(flatten)]
    admin: AdminArgs,
}

#[derive(Debug, clap::Args)]
pub(super) struct ImportArgs {
    /// What `weir export` wrote, plain or in gzip; - for standard input
    file: PathBuf,
    /// Import only this part; counters include lockouts
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
    /// Check the file, say what it would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    admin: AdminArgs,
}

pub(super) fn run_export(args: &ExportArgs) -> ExitCode {
    match export(args) {
        Ok(totals) => {
            _ = writeln!(io::stderr(), "exported {}", in_words(totals));
            ExitCode::SUCCESS
        }
        Err(error) => fail(ERROR, error),
    }
}

fn export(args: &ExportArgs) -> Result<Totals, String> {
    let client = AdminClient::new(&args.admin)?;
    let Some(path) = args.file.as_ref().filter(|path| *path != Path::new("-")) else {
        return download(&client, args.only, io::stdout().lock());
    };
    let write_error = |error: io::Error| format!("cannot write {}: {error}", name_of(path));
    // A rename would replace a device or a pipe, and not write to it.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return download(&client, args.only, File::create(path).map_err(write_error)?);
    }
    let path = &path.canonicalize().unwrap_or_else(|_| path.clone());
    // Only its owner can read it.
    let file = NamedTempFile::new_in(path.parent().unwrap_or(path)).map_err(write_error)?;
    let totals = download(&client, args.only, file.as_file())?;
    file.as_file().sync_all().map_err(write_error)?;
    file.persist(path).map_err(|it| write_error(it.error))?;
    Ok(totals)
}

/// Checks each line on its way, so that only a whole export counts as success.
fn download(
    client: &AdminClient,
    only: Option<Part>,
    output: impl Write,
) -> Result<Totals, String> {
    let path = match only {
        None => "/export",
        Some(Part::Overrides) => "/export?only=overrides",
        Some(Part::Counters) => "/export?only=counters",
    };
    let response = client.send(client.request(Method::GET, path));
    let response = response.map_err(|error| client.message(&error.cause))?;
    let broken = |error: LineError| {
        let cause = format!("the export is not whole ({error}); the service's log has the cause");
        client.message(&cause)
    };
    let write_error = |error: io::Error| format!("cannot write the export: {error}");
    let mut reader = Reader::new(BufReader::new(response)).map_err(broken)?;
    let mut writer = Writer::new(reader.header.clone());
    let mut output = BufWriter::new(output);
    let mut progress = Progress::new("exporting", "lines", 0);
    while let Some(record) = reader.next().map_err(broken)? {
        writer.write(&record);
        output.write_all(&writer.take()).map_err(write_error)?;
        progress.count(0);
    }
    output.write_all(&writer.finish()).map_err(write_error)?;
    output.flush().map_err(write_error)?;
    Ok(reader.totals())
}

pub(super) fn run_import(args: &ImportArgs) -> ExitCode {
    let reply = match import(args) {
        Ok(reply) => reply,
        Err(error) => return fail(ERROR, error),
    };
    let verb = if args.dry_run {
        "would import"
    } else {
        "imported"
    };
    let mut summary = format!("{verb} {}", in_words(reply.imported));
    if reply.kept > 0 {
        let kept = plural(reply.kept, "override");
        summary += &format!("\nkept {kept} that the store has already, or has a later change of");
    }
    if reply.ended > 0 {
        summary += &format!(
            "\nskipped {} whose time is over",
            plural(reply.ended, "line")
        );
    }
    _ = writeln!(io::stdout(), "{summary}");
    if reply.left_out > 0 {
        _ = writeln!(
            io::stderr(),
            "warning: left out {} with a key that is a digest, which fits only the --key-prefix \
             that it was exported with",
            plural(reply.left_out, "line")
        );
    }
    ExitCode::SUCCESS
}

fn import(args: &ImportArgs) -> Result<ImportReply, String> {
    let name = name_of(&args.file);
    let import = Import {
        client: AdminClient::new(&args.admin)?,
        file: rereadable(&args.file).map_err(|error| format!("cannot read {name}: {error}"))?,
        name,
        only: args.only,
    };
    let unchanged = |error| format!("{error} (nothing was imported)");
    let checked = import.send(Pass::Check).map_err(unchanged)?;
    if checked.added > checked.room {
        let (added, room) = (plural(checked.added, "override"), checked.room);
        let error = format!("it would add {added}, and the store has room for {room}");
        return Err(unchanged(error));
    }
    if args.dry_run {
        return Ok(checked);
    }
    let unfinished = |error| format!("{error} (part of it may be imported; run this again)");
    import.send(Pass::Apply).map_err(unfinished)
}

/// The file itself, or if it is a pipe, a copy that has no name.
fn rereadable(path: &Path) -> io::Result<File> {
    if path != Path::new("-") && path.metadata()?.is_file() {
        return File::open(path);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut Input::open(path)?, &mut copy)?;
    Ok(copy)
}

#[derive(Clone, Copy)]
enum Pass {
    Check,
    Apply,
}

struct Import {
    client: AdminClient,
    file: File,
    name: String,
    only: Option<Part>,
}

impl Import {
    /// Sends the whole file, and sums the replies.
    fn send(&self, pass: Pass) -> Result<ImportReply, String> {
        let read_error = |error: io::Error| format!("cannot read {}: {error}", self.name);
        let line_error = |error: LineError| format!("{}: {error}", self.name);
        let mut file = self.file.try_clone().map_err(read_error)?;
        file.rewind().map_err(read_error)?;
        let input = Input::of_file(file).map_err(read_error)?;
        let bytes_read = input.bytes_read.clone();
        let task = match pass {
            Pass::Check => "checking",
            Pass::Apply => "importing",
        };
        let mut progress = Progress::new(task, "lines", input.size);
        let mut reader = Reader::new(text_of(input).map_err(read_error)?).map_err(line_error)?;

        let first_line = reader.line();
        let mut sum = ImportReply::default();
        let mut has_more = true;
        while has_more {
            let mut batch = Writer::new(reader.header.clone());
            let mut lines = vec![first_line];
            while batch.pending() < BATCH_BYTES {
                let Some(record) = reader.next().map_err(line_error)? else {
                    has_more = false;
                    break;
                };
                if self.only.is_none_or(|part| part == part_of(&record)) {
                    batch.write(&record);
                    lines.push(reader.line());
                }
                progress.count(bytes_read.get());
            }
            let reply = self.send_batch(batch, pass);
            sum.include(reply.map_err(|error| self.explain(&error, &lines))?);
        }
        Ok(sum)
    }

    fn send_batch(&self, batch: Writer, pass: Pass) -> Result<ImportReply, CallError> {
        let path = match pass {
            Pass::Check => "/import?dry_run=true",
            Pass::Apply => "/import",
        };
        let request = self.client.request(Method::POST, path).body(batch.finish());
        serde_json::from_reader(BufReader::new(self.client.send(request)?)).map_err(|error| {
            CallError {
                status: None,
                cause: format!("its reply cannot be read: {error}"),
            }
        })
    }

    /// `lines` has the file's number of each line of the batch.
    fn explain(&self, error: &CallError, lines: &[u64]) -> String {
        if let Some(LineError { line, cause }) = LineError::parse(&error.cause)
            && let Some(line) = lines.get((line as usize).wrapping_sub(1))
        {
            return format!("{}: line {line}: {cause}", self.name);
        }
        let mut message = self.client.message(&error.cause);
        if error.status == Some(StatusCode::NOT_IMPLEMENTED) {
            message += "; `--only counters` imports the rest";
        }
        message
    }
}

fn part_of(record: &Record) -> Part {
    match record {
        Record::Override(_) => Part::Overrides,
        Record::Counter(_) | Record::Periods(_) | Record::Lockout(_) => Part::Counters,
        Record::Rules(_) | Record::Announced(_) => Part::Counters,
    }
}

fn in_words(totals: Totals) -> String {
    format!(
        "{}, {} and {}",
        plural(totals.overrides, "override"),
        plural(totals.counters, "counter"),
        plural(totals.lockouts, "lockout")
    )
}

fn name_of(path: &Path) -> String {
    escape(path.as_os_str().as_encoded_bytes())
}
