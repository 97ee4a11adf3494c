//! What the system says about writes to the rule files. Its events are hints: any of them may be lost.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;

use super::listing::Listing;

/// How long a writer that keeps a file open may pause before the file counts as finished.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Only Linux reports that a writer has closed a file.
const CLOSES_ARE_REPORTED: bool = cfg!(target_os = "linux");

pub(super) struct Writes {
    /// `None` if the system has no watch to spare.
    watcher: Option<RecommendedWatcher>,
    folders: HashSet<PathBuf>,
    seen: Arc<Mutex<Seen>>,
}

/// By real path.
#[derive(Default)]
struct Seen {
    touched: HashSet<PathBuf>,
    /// Files that have not been closed since a write, with its time.
    unfinished: HashMap<PathBuf, Instant>,
}

impl Seen {
    fn note(&mut self, event: Event) {
        for path in event.paths {
            match event.kind {
                EventKind::Modify(ModifyKind::Data(_)) if CLOSES_ARE_REPORTED => {
                    self.unfinished.insert(path.clone(), Instant::now());
                }
                EventKind::Access(AccessKind::Close(AccessMode::Write))
                | EventKind::Modify(ModifyKind::Name(_))
                | EventKind::Remove(_) => {
                    self.unfinished.remove(&path);
                }
                _ => {}
            }
            self.touched.insert(path);
        }
    }
}

impl Writes {
    pub(super) fn new() -> Self {
        let seen = Arc::new(Mutex::new(Seen::default()));
        let shared = seen.clone();
        let handler = move |event: notify::Result<Event>| {
            event
                .into_iter()
                .for_each(|event| shared.lock().note(event))
        };
        let config =
            Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let watcher = RecommendedWatcher::new(handler, config)
            .inspect_err(|error| tracing::warn!(%error, "no file events; rule changes are found by polling alone"))
            .ok();
        Self {
            watcher,
            folders: HashSet::new(),
            seen,
        }
    }

    /// Watches the folders that really hold the listed files, and no others.
    pub(super) fn follow(&mut self, listing: &Listing) {
        let Some(watcher) = &mut self.watcher else {
            return;
        };
        let parents = listing.files.iter().filter_map(|file| file.real.parent());
        let wanted: HashSet<PathBuf> = parents
            .chain(listing.folders.iter().map(|folder| &*folder.real))
            .map(Path::to_owned)
            .collect();
        // Either call fails if the folder has just gone, which the next listing shows. A folder that is watched
        // already is watched again, because its name may now belong to another.
        for folder in self.folders.difference(&wanted) {
            let _ = watcher.unwatch(folder);
        }
        for folder in &wanted {
            let _ = watcher.watch(folder, RecursiveMode::NonRecursive);
        }
        self.folders = wanted;
    }

    /// Whether a listed file has had an event since the last call.
    pub(super) fn take_touched(&self, listing: &Listing) -> bool {
        let mut seen = self.seen.lock();
        seen.unfinished
            .retain(|_, written| written.elapsed() < LONGEST_PAUSE);
        let touched = std::mem::take(&mut seen.touched);
        !touched.is_empty()
            && listing
                .files
                .iter()
                .any(|file| touched.contains(&file.real))
    }

    pub(super) fn in_progress(&self, listing: &Listing) -> bool {
        let seen = self.seen.lock();
        listing
            .files
            .iter()
            .any(|file| seen.unfinished.contains_key(&file.real))
    }
}
