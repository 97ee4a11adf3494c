//! Tests that select and watch real files. Each asserts the whole sequence of callbacks.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use tempfile::TempDir;

use super::{RuleFiles, Watcher};
use crate::config::FileFilter;
use crate::rules::{Loaded, Options, Problems};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for a wrong callback to show. On a slow machine a test may miss one, but it cannot
/// fail by mistake.
const QUIET: Duration = Duration::from_millis(900);

struct Folder(TempDir);

impl Folder {
    /// Each file holds one rule, whose key is given.
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, key) in files {
            folder.write(name, key);
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, key: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text(key)).unwrap();
    }

    /// Creates or swaps a link in one step, as Kubernetes does.
    fn link(&self, name: &str, target: &str) {
        symlink(target, self.path(".link")).unwrap();
        fs::rename(self.path(".link"), self.path(name)).unwrap();
    }

    fn load(&self, name: &str, filter: FileFilter) -> String {
        outcome(
            RuleFiles {
                path: self.path(name),
                filter,
            }
            .load(&Options::default()),
        )
    }

    #[track_caller]
    fn watch(&self, name: &str, filter: FileFilter, first: &str) -> Changes {
        let (sender, received) = mpsc::channel();
        let on_change = move |loaded| drop(sender.send(outcome(loaded)));
        let files = RuleFiles {
            path: self.path(name),
            filter,
        };
        let (loaded, watcher) = Watcher::start(files, Options::default(), on_change).unwrap();
        assert_eq!(outcome(Ok(loaded)), first);
        Changes { received, watcher }
    }
}

struct Changes {
    received: Receiver<String>,
    watcher: Watcher,
}

impl Changes {
    fn next(&self) -> String {
        self.received.recv_timeout(TIMEOUT).unwrap()
    }

    /// For a change made in several steps, between which a busy machine may pause.
    fn until(&self, expected: &str) {
        while self.next() != expected {}
    }

    #[track_caller]
    fn assert_quiet(&self) {
        assert_eq!(
            self.received.recv_timeout(QUIET),
            Err(RecvTimeoutError::Timeout)
        );
    }
}

fn text(key: &str) -> String {
    format!(
        "domain: d\ndescriptors:\n- key: {key}\n  \
         rate_limit:\n    unit: day\n    requests_per_unit: 100\n"
    )
}

/// The rules' keys, or the problems.
fn outcome(loaded: Result<Loaded, Problems>) -> String {
    match loaded {
        Ok(loaded) => loaded
            .rules
            .rules()
            .iter()
            .map(|rule| &*rule.path[0].key)
            .collect::<Vec<_>>()
            .join(" "),
        Err(problems) => problems.to_string(),
    }
}

fn everything() -> FileFilter {
    FileFilter::Custom(Arc::new(|_: &Path| true))
}

#[test]
fn a_folder_gives_its_visible_rule_files_in_order() {
    let names = [
        "r/b.yml",
        "r/a.yaml",
        "r/c.JSON",
        "r/.d.yaml",
        "r/e.yaml~",
        "r/sub.yaml/f.yaml",
        "g.txt",
    ];
    let folder = Folder::with(
        &names
            .into_iter()
            .zip(["b", "a", "c", "d", "e", "f", "g"])
            .collect::<Vec<_>>(),
    );
    folder.link("r/g.yaml", "../g.txt");
    folder.link("r/same.yaml", "a.yaml");
    assert_eq!(folder.load("r", FileFilter::Standard), "a b c g");
    assert_eq!(folder.load("g.txt", FileFilter::Standard), "g");
    assert!(
        folder
            .load("", FileFilter::Standard)
            .contains("has no .yaml, .yml or .json file")
    );
    assert!(
        folder
            .load("absent", FileFilter::Standard)
            .contains("absent: error: cannot read it")
    );
    folder.link("r/h.yaml", "absent");
    assert!(
        folder
            .load("r", FileFilter::Standard)
            .contains("h.yaml: error: cannot read it")
    );
}

#[test]
fn a_custom_selection_descends_through_links_but_not_in_circles() {
    let folder = Folder::with(&[
        ("r/v1/a", "a"),
        ("r/v1/deep/b.txt", "b"),
        ("r/other/c.yaml", "c"),
    ]);
    folder.link("r/z", "v1");
    folder.link("r/v1/loop", "..");
    folder.link("r/v1/broken", "absent");
    assert_eq!(
        folder.load(
            "r",
            FileFilter::Custom(Arc::new(|path: &Path| path.starts_with("z")))
        ),
        "a b"
    );
    assert_eq!(folder.load("r", everything()), "c a b");
    assert_eq!(folder.load("absent", everything()), "");
}

#[test]
fn an_oversized_file_is_refused_without_being_read_whole() {
    let folder = Folder::with(&[]);
    File::create(folder.path("a.yaml"))
        .unwrap()
        .set_len(64 << 30)
        .unwrap();
    assert!(
        folder
            .load("", FileFilter::Standard)
            .contains("at most 16 MiB")
    );
}

#[test]
fn writes_renames_creations_and_deletions_reload() {
    let folder = Folder::with(&[("a.yaml", "a")]);
    let changes = folder.watch("", FileFilter::Standard, "a");
    folder.write("a.yaml", "x");
    changes.until("x");
    folder.write(".new", "y");
    fs::rename(folder.path(".new"), folder.path("a.yaml")).unwrap();
    assert_eq!(changes.next(), "y");
    folder.write("b.yaml", "b");
    changes.until("y b");
    fs::remove_file(folder.path("a.yaml")).unwrap();
    assert_eq!(changes.next(), "b");
}

#[test]
fn a_write_to_any_file_of_a_large_folder_reloads() {
    let folder = Folder::with(&[]);
    for n in 100..200 {
        fs::write(folder.path(&format!("{n}.yaml")), "domain: d").unwrap();
    }
    let changes = folder.watch("", FileFilter::Standard, "");
    folder.write("199.yaml", "last");
    changes.until("last");
}

#[test]
fn a_config_map_loads_once_and_follows_its_swaps() {
    for filter in [FileFilter::Standard, everything()] {
        let folder = Folder::with(&[("..2026_1/a.yaml", "one"), ("..2026_2/a.yaml", "two")]);
        folder.link("..data", "..2026_1");
        folder.link("a.yaml", "..data/a.yaml");
        let changes = folder.watch("", filter, "one");
        folder.link("..data", "..2026_2");
        fs::remove_dir_all(folder.path("..2026_1")).unwrap();
        assert_eq!(changes.next(), "two");
        folder.write("..2026_3/a.yaml", "three");
        folder.link("..data", "..2026_3");
        assert_eq!(changes.next(), "three");
    }
}

#[test]
fn a_swapped_link_above_the_folder_or_file_reloads() {
    for path in ["current/app/rules", "current/app/rules/a.yaml"] {
        let folder = Folder::with(&[
            ("v1/app/rules/a.yaml", "one"),
            ("v2/app/rules/a.yaml", "two"),
        ]);
        folder.link("current", "v1");
        let changes = folder.watch(path, FileFilter::Standard, "one");
        folder.link("current", "v2");
        assert_eq!(changes.next(), "two");
        folder.write("v2/app/rules/a.yaml", "edited");
        changes.until("edited");
    }
}

#[test]
fn only_new_content_or_a_request_calls_back_and_dropping_stops_it() {
    let folder = Folder::with(&[("a.yaml", "a"), (".same", "a"), (".bad", "[")]);
    let changes = folder.watch("", FileFilter::Standard, "a");
    fs::rename(folder.path(".same"), folder.path("a.yaml")).unwrap();
    folder.write("notes.txt", "b");
    changes.assert_quiet();
    changes.watcher.reload();
    assert_eq!(changes.next(), "a");

    fs::rename(folder.path(".bad"), folder.path("b.yaml")).unwrap();
    assert!(changes.next().contains("invalid YAML"));
    changes.assert_quiet();
    fs::remove_file(folder.path("b.yaml")).unwrap();
    assert_eq!(changes.next(), "a");

    drop(changes.watcher);
    assert_eq!(
        changes.received.recv_timeout(TIMEOUT),
        Err(RecvTimeoutError::Disconnected)
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_is_not_read_while_its_writer_has_it_open() {
    let folder = Folder::with(&[("r/a.yaml", "a"), ("next/a.yaml", "b")]);
    let changes = folder.watch("r", FileFilter::Standard, "a");
    // The watch must move to a folder that takes over the name.
    fs::rename(folder.path("r"), folder.path("old")).unwrap();
    fs::rename(folder.path("next"), folder.path("r")).unwrap();
    changes.until("b");

    let mut writer = File::create(folder.path("r/a.yaml")).unwrap();
    writer.write_all(text("c").as_bytes()).unwrap();
    changes.assert_quiet();
    writer
        .write_all(b"- {key: e, rate_limit: {unlimited: true}}\n")
        .unwrap();
    drop(writer);
    assert_eq!(changes.next(), "c e");
}

#[test]
fn a_file_that_was_cut_short_is_refused_until_a_reload_is_requested() {
    let folder = Folder::with(&[("a.yaml", "a")]);
    let changes = folder.watch("", FileFilter::Standard, "a");
    let cut = |length: usize| {
        File::options()
            .write(true)
            .open(folder.path("a.yaml"))
            .unwrap()
            .set_len(length as u64)
    };
    cut(text("a").len() - "0\n".len()).unwrap();
    assert!(changes.next().contains("stops in the middle of a line"));
    changes.watcher.reload();
    assert_eq!(changes.next(), "a");
    cut(0).unwrap();
    assert!(changes.next().contains("the file is empty"));
}

#[test]
fn a_custom_folder_may_appear_and_empty_but_not_vanish() {
    let folder = Folder::with(&[("v1/a", "a"), ("target", "b")]);
    let changes = folder.watch("r", everything(), "");
    folder.link("r", "v1");
    assert_eq!(changes.next(), "a");
    fs::remove_file(folder.path("r")).unwrap();
    assert!(changes.next().contains("the folder has gone"));
    folder.link("r", "v1");
    assert_eq!(changes.next(), "a");

    folder.link("v1/a", "../target");
    assert_eq!(changes.next(), "b");
    fs::remove_file(folder.path("target")).unwrap();
    assert!(changes.next().contains("leads nowhere"));
    fs::remove_file(folder.path("v1/a")).unwrap();
    assert_eq!(changes.next(), "");
}
