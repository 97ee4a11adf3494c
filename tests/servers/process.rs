//! What every test server needs: its program, a free port, and a child process that never outlives
//! its test.
//!
//! Each process has a watchdog shell that kills it when the test binary ends, even by SIGKILL.

use std::env;
use std::net::TcpListener;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Finds a program in `$WEIR_TEST_TOOLS/bin` (by default `target/tools/bin`), else on the `PATH`.
pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    let tools = env::var_os("WEIR_TEST_TOOLS").map_or_else(
        || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools"),
        PathBuf::from,
    );
    let path = env::var_os("PATH").unwrap_or_default();
    // Debian puts some servers in /usr/sbin, which is not on an ordinary user's PATH.
    let folders = [tools.join("bin")]
        .into_iter()
        .chain(env::split_paths(&path))
        .chain(["/usr/sbin".into()]);
    folders
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
}

#[track_caller]
pub(crate) fn program(name: &str) -> PathBuf {
    find_program(name).unwrap_or_else(|| panic!("{name} is not installed: run tests/run"))
}

pub(crate) struct Process {
    child: Child,
    /// Kills the child when its standard input, a pipe from this process, closes.
    watchdog: Child,
}

impl Process {
    #[track_caller]
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let watchdog = Command::new("sh")
            .args([
                "-c",
                r#"trap '' INT TERM; read -r _; kill -KILL "$0""#,
                &child.id().to_string(),
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("sh starts");
        Self { child, watchdog }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// The child itself, for its standard input and output.
    pub(crate) fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).expect("the process is running");
    }

    /// Stops it with its sockets open, as a hung machine would.
    pub(crate) fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub(crate) fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// `None` while it runs.
    pub(crate) fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().expect("the process is our child");
        if status.is_some() {
            // The id may now be given to another process.
            end(&mut self.watchdog);
        }
        status
    }

    /// Sends SIGKILL, and waits for the process to end.
    pub(crate) fn kill(&mut self) {
        end(&mut self.watchdog);
        end(&mut self.child);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn end(child: &mut Child) {
    // Both fail only if it has ended already.
    let _ = child.kill();
    let _ = child.wait();
}

/// Ports for servers that cannot be given port 0, or that must come back on the same port. They lie
/// below the ephemeral range, so no outgoing connection takes one.
const PORTS: Range<u16> = 20_000..32_000;
/// A test run owns a block of this many ports by listening on the first until it exits, and hands
/// out each of the others once.
const PORTS_PER_BLOCK: u16 = 50;

struct OwnedPorts {
    claims: Vec<TcpListener>,
    unused: Range<u16>,
}

static OWNED_PORTS: Mutex<OwnedPorts> = Mutex::new(OwnedPorts {
    claims: Vec::new(),
    unused: 0..0,
});

/// A loopback port that nothing listens on, and that no other test is given.
pub(crate) fn free_port() -> u16 {
    let listen = |port| TcpListener::bind(("127.0.0.1", port)).ok();
    let mut owned = OWNED_PORTS.lock().unwrap_or_else(PoisonError::into_inner);
    loop {
        // A listener could leak into a child that another thread is starting, and hold the port a
        // moment longer. The server that gets the port takes longer than that to start.
        if let Some(port) = owned.unused.find(|&port| listen(port).is_some()) {
            return port;
        }
        let (first, claim) = PORTS
            .step_by(PORTS_PER_BLOCK.into())
            .find_map(|first| Some((first, listen(first)?)))
            .expect("a free block of ports");
        owned.claims.push(claim);
        owned.unused = first + 1..first + PORTS_PER_BLOCK;
    }
}
