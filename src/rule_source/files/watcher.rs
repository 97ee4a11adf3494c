//! Reloads rule files when they change, and never from a half-finished change.
//!
//! Each tick looks at a few paths through their links, which shows a swap at any height. File events cover the
//! rest of a large folder, and a slow poll covers lost events.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use super::listing::{FileStamp, Listing};
use super::writes::Writes;
use super::{RuleFiles, RuleTexts, place};
use crate::rules::{Loaded, Options, Problems};

const TICK: Duration = Duration::from_millis(200);
const SLOW_POLL: Duration = Duration::from_secs(5);
/// Of folders, and of files.
const PATHS_PER_TICK: usize = 32;
/// Files must rest this long before they are read, so that a change made in several steps is seen whole.
const REST: Duration = Duration::from_millis(100);
/// Files that never rest are read anyway after this long.
const LONGEST_UNREST: Duration = Duration::from_millis(400);

/// Watching stops when this is dropped.
pub(crate) struct Watcher {
    reloads: SyncSender<()>,
}

impl Watcher {
    /// Loads the files again and calls back, whether they have changed or not. Returns at once.
    pub(crate) fn reload(&self) {
        // A full channel holds the same request already.
        let _ = self.reloads.try_send(());
    }
}

impl RuleFiles {
    /// Loads the rules, then calls `on_change` from a thread of its own whenever the files' content changes.
    pub(crate) fn watch(
        self,
        options: Options,
        on_change: impl Fn(Result<Loaded, Problems>) + Send + 'static,
    ) -> Result<(Loaded, Watcher), Problems> {
        let listing = Listing::of(&self);
        let mut writes = Writes::new();
        writes.follow(&listing);
        let contents = RuleTexts::read(&listing)?;
        let loaded = contents.load(&options)?;
        let (reloads, requests) = mpsc::sync_channel(1);
        // A pipe can be read only once.
        if self
            .path
            .metadata()
            .is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
        {
            return Ok((loaded, Watcher { reloads }));
        }
        let root = place(&self.path);
        let watch = Watch {
            files: self,
            options,
            writes,
            listing,
            good: contents,
            refused: None,
        };
        thread::Builder::new()
            .name("weir-rules".into())
            .spawn(move || watch.run(&requests, on_change))
            .map_err(|error| Problems::of(root, format!("cannot watch it: {error}")))?;
        Ok((loaded, Watcher { reloads }))
    }
}

struct Watch {
    files: RuleFiles,
    options: Options,
    writes: Writes,
    /// The latest.
    listing: Listing,
    /// What the rules in force were loaded from.
    good: RuleTexts,
    /// What was read last, if it did not load.
    refused: Option<Result<RuleTexts, Problems>>,
}

impl Watch {
    fn run(mut self, requests: &Receiver<()>, on_change: impl Fn(Result<Loaded, Problems>)) {
        let mut polled = Instant::now();
        // A write just after the first read may have left the same stamp.
        let mut stale_since = Some(polled);
        let mut forced = false;
        loop {
            match requests.recv_timeout(if stale_since.is_some() { REST } else { TICK }) {
                Ok(()) => forced = true,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let touched = self.writes.take_touched(&self.listing);
            if !(forced
                || touched
                || stale_since.is_some()
                || polled.elapsed() > SLOW_POLL
                || self.glimpses_change())
            {
                continue;
            }
            polled = Instant::now();
            let moving = self.list_again() || touched;
            if moving {
                stale_since.get_or_insert(polled);
            }
            let due =
                stale_since.map_or(forced, |since| !moving || since.elapsed() > LONGEST_UNREST);
            if !due || !forced && self.writes.in_progress(&self.listing) {
                continue;
            }
            let read = RuleTexts::read(&self.listing);
            if self.list_again() {
                stale_since = Some(Instant::now());
                continue;
            }
            if let Some(outcome) = self.judge(read, forced) {
                on_change(outcome);
            }
            (stale_since, forced) = (None, false);
        }
    }

    fn glimpses_change(&self) -> bool {
        let Listing { files, folders, .. } = &self.listing;
        let mut probed = folders
            .iter()
            .take(PATHS_PER_TICK)
            .chain(files.iter().take(PATHS_PER_TICK));
        self.listing.is_worth_repeating()
            || probed.any(|found| FileStamp::of(&found.path) != Some(found.stamp))
    }

    /// Returns whether the files differ from those listed before.
    fn list_again(&mut self) -> bool {
        let listing = Listing::of(&self.files);
        let changed = !listing.same_files(&self.listing);
        if changed || listing.folders != self.listing.folders {
            self.writes.follow(&listing);
        }
        self.listing = listing;
        changed
    }

    /// `None` if there is nothing new to report.
    fn judge(
        &mut self,
        read: Result<RuleTexts, Problems>,
        forced: bool,
    ) -> Option<Result<Loaded, Problems>> {
        let read = read.and_then(|contents| match self.interruption(&contents) {
            Some(problems) if !forced => Err(problems),
            _ => Ok(contents),
        });
        let known = self
            .refused
            .as_ref()
            .map_or(read.as_ref() == Ok(&self.good), |refused| *refused == read);
        if known && !forced {
            return None;
        }
        let outcome = read
            .as_ref()
            .map_err(Problems::clone)
            .and_then(|contents| contents.load(&self.options));
        match read {
            Ok(contents) if outcome.is_ok() => (self.good, self.refused) = (contents, None),
            read => self.refused = Some(read),
        }
        Some(outcome)
    }

    /// Signs that `new` would load, yet is what a stopped writer or an unfinished swap left behind.
    fn interruption(&self, new: &RuleTexts) -> Option<Problems> {
        let refusal = |path, sign| {
            Some(Problems::of(
                place(path),
                format!("{sign}; if that is meant, send SIGHUP"),
            ))
        };
        if new.files.is_empty() && self.listing.folders.is_empty() && !self.good.files.is_empty() {
            return refusal(&self.files.path, "the folder has gone");
        }
        self.good.files.iter().find_map(|(path, old)| {
            if new.skipped.iter().any(|link| path.starts_with(link)) {
                return refusal(path, "its link now leads nowhere");
            }
            // Both lists are in order of path.
            let (_, new) = &new.files[new
                .files
                .binary_search_by(|(other, _)| other.cmp(path))
                .ok()?];
            if is_cut_short(old, new) {
                refusal(path, "the file now stops in the middle of a line")
            } else {
                None
            }
        })
    }
}

/// Whether `new` is `old` up to a point inside a line: `requests_per_unit: 10` out of `100` still parses.
fn is_cut_short(old: &[u8], new: &[u8]) -> bool {
    let Some(lost) = old.strip_prefix(new) else {
        return false;
    };
    let has_text = |line: Option<&[u8]>| line.is_some_and(|line| !line.trim_ascii().is_empty());
    let is_newline = |byte: &u8| *byte == b'\n';
    lost.contains(&b'\n')
        && has_text(lost.split(is_newline).next())
        && has_text(new.rsplit(is_newline).next())
}
