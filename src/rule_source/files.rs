//! Rules from a file or a folder. A set is read whole or not at all.

mod listing;
#[cfg(test)]
mod tests;
mod watcher;
mod writes;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use self::listing::Listing;
pub(crate) use self::watcher::Watcher;
use crate::config::FileFilter;
use crate::rules::{self, Loaded, MAX_BYTES, Options, Place, Problem, Problems, Severity};

#[derive(Clone)]
pub(crate) struct RuleFiles {
    pub path: PathBuf,
    pub filter: FileFilter,
}

impl RuleFiles {
    pub(crate) fn load(&self, options: &Options) -> Result<Loaded, Problems> {
        RuleTexts::read(&Listing::of(self))?.load(options)
    }
}

/// The bytes of a set of files at one moment.
#[derive(Clone, Default, PartialEq, Eq)]
struct RuleTexts {
    files: Vec<(PathBuf, Vec<u8>)>,
    /// Links that lead nowhere.
    skipped: Vec<PathBuf>,
}

impl RuleTexts {
    fn read(listing: &Listing) -> Result<Self, Problems> {
        let mut problems = listing.problems.clone();
        let mut files = Vec::new();
        let mut room = MAX_BYTES + 1;
        for file in &listing.files {
            let mut bytes = Vec::new();
            match File::open(&file.path)
                .and_then(|opened| opened.take(room as u64).read_to_end(&mut bytes))
            {
                Ok(length) => room -= length,
                Err(error) => problems.error(place(&file.path), format!("cannot read it: {error}")),
            }
            files.push((file.path.clone(), bytes));
            if room == 0 {
                problems.error(place(&file.path), rules::too_many_bytes());
                break;
            }
        }
        if problems.has_errors() {
            Err(problems)
        } else {
            Ok(Self {
                files,
                skipped: listing.dangling.clone(),
            })
        }
    }

    fn load(&self, options: &Options) -> Result<Loaded, Problems> {
        let names: Vec<_> = self
            .files
            .iter()
            .map(|(path, _)| path.to_string_lossy())
            .collect();
        let files = names
            .iter()
            .zip(&self.files)
            .map(|(name, (_, bytes))| (&**name, &bytes[..]));
        let mut loaded = rules::load_files(files, options)?;
        loaded
            .warnings
            .extend(self.skipped.iter().map(|path| Problem {
                place: place(path),
                severity: Severity::Warning,
                message: "this link leads nowhere, so it is skipped".into(),
            }));
        Ok(loaded)
    }
}

fn place(path: &Path) -> Place {
    Place::whole(path.to_string_lossy())
}
