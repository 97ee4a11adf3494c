//! One Memcached process.
//!
//! Tests reach it over a port of their own that never has TLS, so they can turn its main port into
//! a TLS port.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use super::{Process, free_port, program, wait_until};

pub(crate) struct Memcached {
    pub process: Process,
    pub port: u16,
    plain_port: u16,
    command: Command,
}

impl Memcached {
    pub(crate) fn start() -> Self {
        Self::start_with(&[])
    }

    /// `arguments` are as on its command line.
    pub(crate) fn start_with(arguments: &[&str]) -> Self {
        let port = free_port();
        let plain_port = free_port();
        let plain = if arguments.contains(&"--enable-ssl") {
            "notls:"
        } else {
            ""
        };
        let mut command = Command::new(program("memcached"));
        // It will not run as root unless it is told to. Other users stay who they are.
        command.args([
            "--user=root",
            "--threads=2",
            &format!("--listen=127.0.0.1:{port},{plain}127.0.0.1:{plain_port}"),
        ]);
        command.args(arguments).stdin(Stdio::null());
        let mut memcached = Self {
            process: Process::spawn(&mut command),
            port,
            plain_port,
            command,
        };
        memcached.wait_for_start();
        memcached
    }

    /// Kills it if it runs, and starts it again, empty, on the same port.
    pub(crate) fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command);
        self.wait_for_start();
    }

    fn wait_for_start(&mut self) {
        wait_until("Memcached answers", || {
            assert_eq!(self.process.exit_status(), None, "Memcached ended");
            self.try_ask("version").is_ok_and(|reply| !reply.is_empty())
        });
    }

    /// `host:port`
    pub(crate) fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// For `--store`.
    pub(crate) fn url(&self) -> String {
        format!("memcached://{}", self.address())
    }

    fn try_ask(&self, command: &str) -> io::Result<Vec<String>> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.plain_port))?;
        stream.write_all(format!("{command}\r\nquit\r\n").as_bytes())?;
        BufReader::new(stream).lines().collect()
    }

    /// The lines of the reply to a command.
    #[track_caller]
    pub(crate) fn ask(&self, command: &str) -> Vec<String> {
        self.try_ask(command).unwrap()
    }

    /// One number from `stats`.
    #[track_caller]
    pub(crate) fn stat(&self, name: &str) -> u64 {
        let prefix = format!("STAT {name} ");
        self.ask("stats")
            .iter()
            .find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
            .unwrap()
    }

    /// The seconds that an item has left: -1 if it never expires, and `None` if there is no such
    /// item.
    #[track_caller]
    pub(crate) fn ttl(&self, key: &str) -> Option<i64> {
        self.ask(&format!("mg {key} t"))[0]
            .strip_prefix("HD t")
            .map(|seconds| seconds.parse().unwrap())
    }
}
