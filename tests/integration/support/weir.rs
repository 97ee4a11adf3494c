//! The real binary, started as an operator would start it, in a folder of its own and an empty
//! environment.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};
use std::sync::LazyLock;

use nix::sys::signal::Signal;
use regex::Regex;
use tempfile::TempDir;

use super::grpc::Client;
use super::http::{self, Reply};
use super::metrics::Metrics;
use super::wait::{eventually, eventually_some};
use crate::servers::Process;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_weir");

/// What `serve` gets unless the test sets the flag or its variable. A busy machine must not look
/// like a dead store.
const SERVE_DEFAULTS: [(&str, &str); 4] = [
    ("--grpc-addr", "127.0.0.1:0"),
    ("--http-addr", "127.0.0.1:0"),
    ("--admin-addr", "127.0.0.1:0"),
    ("--store-timeout", "30s"),
];

/// Runs a command that ends by itself, such as `validate`.
pub(crate) fn run(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Output {
    Command::new(BINARY)
        .args(arguments)
        .env_clear()
        .output()
        .unwrap()
}

/// A weir that has yet to start.
pub(crate) struct Launch {
    program: PathBuf,
    wrapper: Vec<OsString>,
    arguments: Vec<OsString>,
    environment: Vec<(String, OsString)>,
    folder: TempDir,
}

/// A running weir. It is killed when dropped, and its log is printed if the test has failed.
pub(crate) struct Weir {
    pub(crate) process: Process,
    /// The bound addresses, as the log gives them.
    pub(crate) grpc: String,
    pub(crate) http: String,
    pub(crate) admin: String,
    folder: TempDir,
}

impl Launch {
    pub(crate) fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.arguments.push(argument.as_ref().into());
        self
    }

    pub(crate) fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(name).arg(value)
    }

    pub(crate) fn store(self, url: &str) -> Self {
        self.flag("--store", url)
    }

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), value.as_ref().into()));
        self
    }

    /// Writes a file in the working directory, so `name` is also its path for a flag.
    pub(crate) fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        replace_file(&self.folder.path().join(name), contents.as_ref());
        self
    }

    /// Runs the binary through a symlink of that name.
    pub(crate) fn invoked_as(mut self, name: &str) -> Self {
        self.program = self.folder.path().join(name);
        std::os::unix::fs::symlink(BINARY, &self.program).unwrap();
        self
    }

    /// Runs it by way of another program.
    pub(crate) fn through(mut self, command: &[&str]) -> Self {
        self.wrapper = command.iter().map(OsString::from).collect();
        self
    }

    /// Starts it and waits for its listeners.
    #[track_caller]
    pub(crate) fn start(self) -> Weir {
        static ADDRESSES: LazyLock<[Regex; 3]> = LazyLock::new(|| {
            ["grpc", "http", "admin"]
                .map(|name| Regex::new(&format!(r#"\b{name}(?:=|":")([^\s"]+)"#)).unwrap())
        });
        let mut weir = self.spawn();
        let [grpc, http, admin] = eventually_some("weir listens", || {
            assert_eq!(weir.process.exit_status(), None, "weir ended at its start");
            let logs = weir.logs();
            let line = logs
                .split_inclusive('\n')
                .find(|line| line.contains("listening") && line.ends_with('\n'))?;
            Some(ADDRESSES.each_ref().map(|address| {
                address
                    .captures(line)
                    .map_or(String::new(), |c| c[1].to_owned())
            }))
        });
        weir.grpc = grpc;
        weir.http = http;
        weir.admin = admin;
        weir
    }

    /// Expects it to refuse to start, and gives its log.
    #[track_caller]
    pub(crate) fn refused(self) -> String {
        let mut weir = self.spawn();
        let status = weir.wait();
        assert!(matches!(status.code(), Some(1 | 2)), "{status}");
        weir.logs()
    }

    /// Starts it without waiting, so the addresses are empty. For log levels that hide the
    /// `listening` line.
    pub(crate) fn spawn(mut self) -> Weir {
        if self
            .arguments
            .first()
            .is_some_and(|command| command == "serve")
        {
            for (flag, value) in SERVE_DEFAULTS {
                let variable = format!("WEIR_{}", flag[2..].replace('-', "_").to_uppercase());
                if !self.arguments.contains(&flag.into())
                    && self.environment.iter().all(|(name, _)| *name != variable)
                {
                    self = self.flag(flag, value);
                }
            }
        }
        let mut words = self
            .wrapper
            .into_iter()
            .chain([self.program.into()])
            .chain(self.arguments);
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .env_clear()
            .envs(self.environment)
            .current_dir(&self.folder);
        command
            .stdin(Stdio::null())
            .stderr(File::create(self.folder.path().join(".log")).unwrap());
        Weir {
            process: Process::spawn(&mut command),
            grpc: String::new(),
            http: String::new(),
            admin: String::new(),
            folder: self.folder,
        }
    }
}

impl Weir {
    /// Any command line. Only `serve` is given defaults.
    pub(crate) fn command(arguments: &[&str]) -> Launch {
        let arguments = arguments.iter().map(OsString::from).collect();
        let folder = tempfile::tempdir().unwrap();
        Launch {
            program: BINARY.into(),
            wrapper: Vec::new(),
            arguments,
            environment: Vec::new(),
            folder,
        }
    }

    /// `weir serve --rules rules`, with this text in `rules/rules.yaml`.
    pub(crate) fn serve(rules: &str) -> Launch {
        Self::serve_path("rules").file("rules/rules.yaml", rules)
    }

    pub(crate) fn serve_path(rules: impl AsRef<Path>) -> Launch {
        Self::command(&["serve"]).flag("--rules", rules.as_ref())
    }

    /// A path in its working directory.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Creates or replaces a file in its working directory, in one step.
    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        replace_file(&self.path(name), contents.as_ref());
    }

    /// A new gRPC connection.
    #[track_caller]
    pub(crate) fn client(&self) -> Client {
        Client::connect(&self.grpc)
    }

    pub(crate) fn http_url(&self, path: &str) -> String {
        format!("http://{}{path}", self.http)
    }

    pub(crate) fn admin_url(&self, path: &str) -> String {
        format!("http://{}{path}", self.admin)
    }

    /// From the HTTP port.
    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Reply {
        http::get(&self.http_url(path))
    }

    pub(crate) fn metrics(&self) -> Metrics {
        Metrics::scrape(&self.http_url("/metrics"))
    }

    /// The sum of the series of that name which have all of `labels`.
    pub(crate) fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.metrics().sum(name, labels)
    }

    #[track_caller]
    pub(crate) fn wait_until_ready(&self) {
        eventually("weir is ready", || self.get("/healthcheck").status == 200);
    }

    #[track_caller]
    pub(crate) fn wait_for_replicas(&self, count: u32) {
        eventually(&format!("weir counts {count} replicas"), || {
            self.metric("weir_replicas", &[]) == f64::from(count)
        });
    }

    /// Its standard error so far.
    pub(crate) fn logs(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path(".log")).unwrap()).into_owned()
    }

    #[track_caller]
    pub(crate) fn wait_for_log(&self, text: &str) {
        eventually(&format!("weir logs {text:?}"), || {
            self.logs().contains(text)
        });
    }

    pub(crate) fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    #[track_caller]
    pub(crate) fn wait(&mut self) -> ExitStatus {
        eventually_some("weir ends", || self.process.exit_status())
    }
}

impl Drop for Weir {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "---- the log of weir at {} ----\n{}",
                self.grpc,
                self.logs()
            );
        }
    }
}

fn replace_file(path: &Path, contents: &[u8]) {
    let folder = path.parent().unwrap();
    fs::create_dir_all(folder).unwrap();
    let hidden = folder.join(".new");
    fs::write(&hidden, contents).unwrap();
    fs::rename(hidden, path).unwrap();
}
