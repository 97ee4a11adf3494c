//! Errors and warnings about rules, each with its file, line and column.
//!
//! Every stage of loading adds to one [`Problems`], which sorts them by place, drops duplicates and
//! caps their number.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use super::wording::escape;

/// The most problems kept of each severity. One mistake in a generated file can repeat 100,000
/// times.
const MAX_REPORTED: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    /// The rules do not load.
    Error,
    /// The rules load, but probably do not do what their author meant.
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Problem {
    pub place: Place,
    pub severity: Severity,
    /// One line, with the user's text escaped.
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
        };
        write!(f, "{}: {severity}: {}", self.place, self.message)
    }
}

/// Problems in the order of their places, each once however many aliases lead to it. Displays one
/// per line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Problems {
    found: BTreeSet<Problem>,
    errors: usize,
    warnings: usize,
}

impl Problems {
    pub(crate) fn of(place: Place, message: impl Into<String>) -> Self {
        let mut problems = Self::default();
        problems.error(place, message);
        problems
    }

    pub(crate) fn error(&mut self, place: Place, message: impl Into<String>) {
        self.add(Problem {
            place,
            severity: Severity::Error,
            message: message.into(),
        });
    }

    pub(crate) fn warn(&mut self, place: Place, message: impl Into<String>) {
        self.add(Problem {
            place,
            severity: Severity::Warning,
            message: message.into(),
        });
    }

    fn add(&mut self, mut problem: Problem) {
        let count = match problem.severity {
            Severity::Error => &mut self.errors,
            Severity::Warning => &mut self.warnings,
        };
        if *count > MAX_REPORTED || self.found.contains(&problem) {
            return;
        }
        if *count == MAX_REPORTED {
            problem.message =
                format!("there are more than {MAX_REPORTED} of these; the rest are not shown");
        }
        *count += 1;
        self.found.insert(problem);
    }

    pub(crate) fn has_errors(&self) -> bool {
        self.errors > 0
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Problem> {
        self.found.iter()
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<String> = self.iter().map(Problem::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Problems {}

/// Where something is written: a file's path, or an xDS resource's name with line and column 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Place {
    pub file: Arc<str>,
    pub line: u32,
    pub column: u32,
}

impl Place {
    /// The whole of a file or resource.
    pub(crate) fn whole(file: impl Into<Arc<str>>) -> Self {
        Self {
            file: file.into(),
            line: 0,
            column: 0,
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = escape(self.file.as_bytes());
        match self.line {
            0 => write!(f, "{file}"),
            line => write!(f, "{file}:{line}:{}", self.column),
        }
    }
}
