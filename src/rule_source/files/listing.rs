//! Which files there are, and enough about each to tell that it has changed without reading it.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{FileFilter, RuleFiles, place};
use crate::rules::Problems;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// Links can make a small tree of folders endless.
const MAX_ENTRIES: usize = 200_000;
const FEW_ENTRIES: usize = 1000;

/// The identity, size and change time of whatever a path leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileStamp {
    device: u64,
    inode: u64,
    length: u64,
    changed: (i64, i64),
}

impl FileStamp {
    fn new(metadata: &Metadata) -> Self {
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            length: metadata.len(),
            changed,
        }
    }

    pub(super) fn of(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().as_ref().map(Self::new)
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct ListedFile {
    pub path: PathBuf,
    /// With links resolved.
    pub real: PathBuf,
    pub stamp: FileStamp,
}

impl ListedFile {
    fn new(path: PathBuf, metadata: &Metadata) -> Self {
        Self {
            real: fs::canonicalize(&path).unwrap_or_else(|_| path.clone()),
            path,
            stamp: FileStamp::new(metadata),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Listing {
    /// In order of name. A file that several names lead to is here once.
    pub files: Vec<ListedFile>,
    pub folders: Vec<ListedFile>,
    /// Selected links that lead nowhere, where the selection tolerates them.
    pub dangling: Vec<PathBuf>,
    pub problems: Problems,
    entries: usize,
}

impl Listing {
    pub(super) fn of(RuleFiles { path, filter }: &RuleFiles) -> Self {
        let mut listing = Self::default();
        let standard = matches!(filter, FileFilter::Standard);
        match fs::metadata(path) {
            Ok(metadata) if metadata.is_dir() => {
                listing.walk(
                    ListedFile::new(path.clone(), &metadata),
                    Path::new(""),
                    filter,
                    &mut Vec::new(),
                );
                if standard && listing.files.is_empty() && !listing.problems.has_errors() {
                    listing
                        .problems
                        .error(place(path), "this folder has no .yaml, .yml or .json file");
                }
            }
            Ok(metadata) => listing.files.push(ListedFile::new(path.clone(), &metadata)),
            Err(error) if !standard && error.kind() == ErrorKind::NotFound => {}
            Err(error) => listing.unreadable(path, &error),
        }
        let mut seen = HashSet::new();
        listing.files.retain(|file| seen.insert(file.real.clone()));
        listing
    }

    /// Whether reading both would give the same result. Other changes to a folder do not count.
    pub(super) fn same_files(&self, other: &Self) -> bool {
        (
            &self.files,
            &self.dangling,
            &self.problems,
            self.folders.is_empty(),
        ) == (
            &other.files,
            &other.dangling,
            &other.problems,
            other.folders.is_empty(),
        )
    }

    /// Whether something was missing, which has no stamp to watch, and listing again is cheap.
    pub(super) fn is_worth_repeating(&self) -> bool {
        let nothing = self.files.is_empty() && self.folders.is_empty();
        (nothing || self.problems.has_errors() || !self.dangling.is_empty())
            && self.entries <= FEW_ENTRIES
    }

    /// `above` holds the real paths of the folders that lead here.
    fn walk(
        &mut self,
        folder: ListedFile,
        relative: &Path,
        filter: &FileFilter,
        above: &mut Vec<PathBuf>,
    ) {
        if above.contains(&folder.real) || self.entries > MAX_ENTRIES {
            return;
        }
        let names = fs::read_dir(&folder.path).and_then(|entries| {
            entries
                .take(MAX_ENTRIES + 1)
                .map(|entry| Ok(entry?.file_name()))
                .collect::<io::Result<Vec<_>>>()
        });
        let mut names = match names {
            Ok(names) => names,
            Err(error) => return self.unreadable(&folder.path, &error),
        };
        self.entries += names.len();
        if self.entries > MAX_ENTRIES {
            return self.problems.error(
                place(&folder.path),
                format!("there are more than {MAX_ENTRIES} files here"),
            );
        }
        names.sort_unstable();
        self.folders.push(folder.clone());
        above.push(folder.real);
        for name in names {
            let (path, relative) = (folder.path.join(&name), relative.join(&name));
            let (selected, descend) = match filter {
                FileFilter::Standard => (is_standard(&relative), false),
                // Kubernetes keeps a volume's real files under `..data` and its twin, and links to them.
                FileFilter::Custom(_) if name.as_encoded_bytes().starts_with(b"..") => {
                    (false, false)
                }
                FileFilter::Custom(passes) => (passes(&relative), true),
            };
            if !selected && !descend {
                continue;
            }
            match fs::metadata(&path) {
                Ok(metadata) if metadata.is_dir() && descend => {
                    self.walk(ListedFile::new(path, &metadata), &relative, filter, above);
                }
                Ok(metadata) if metadata.is_file() && selected => {
                    self.files.push(ListedFile::new(path, &metadata))
                }
                Err(error) if selected && descend && error.kind() == ErrorKind::NotFound => {
                    self.dangling.push(path)
                }
                Err(error) if selected => self.unreadable(&path, &error),
                _ => {}
            }
        }
        above.pop();
    }

    fn unreadable(&mut self, path: &Path, error: &io::Error) {
        self.problems
            .error(place(path), format!("cannot read it: {error}"));
    }
}

fn is_standard(name: &Path) -> bool {
    let known = name.extension().is_some_and(|typed| {
        EXTENSIONS
            .iter()
            .any(|known| typed.eq_ignore_ascii_case(known))
    });
    known && !name.as_os_str().as_encoded_bytes().starts_with(b".")
}
