//! twemproxy on a unix socket, sharding keys over several Redis servers.

use std::fs;
use std::os::unix::net::UnixStream;
use std::process::Command;

use tempfile::TempDir;

use super::{Process, Redis, free_port, program, wait_until};

pub(crate) struct Nutcracker {
    pub process: Process,
    folder: TempDir,
}

impl Nutcracker {
    /// With a `password`, it asks its clients for it and gives it to the servers.
    pub(crate) fn start(servers: &[Redis], password: Option<&str>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("proxy.sock");
        let mut config = format!(
            "pool:\n  listen: {} 0600\n  redis: true\n  hash: murmur\n",
            socket.display()
        );
        config.extend(password.map(|password| format!("  redis_auth: {password}\n")));
        config.push_str("  servers:\n");
        config.extend(
            servers
                .iter()
                .enumerate()
                .map(|(name, server)| format!("   - {}:1 s{name}\n", server.address())),
        );
        fs::write(folder.path().join("proxy.yml"), config).unwrap();
        let mut command = Command::new(program("nutcracker"));
        command.args([
            "-c",
            "proxy.yml",
            "-o",
            "proxy.log",
            "-a",
            "127.0.0.1",
            "-s",
            &free_port().to_string(),
        ]);
        let mut process = Process::spawn(command.current_dir(&folder));
        wait_until("nutcracker listens", || {
            assert_eq!(process.exit_status(), None, "nutcracker ended");
            UnixStream::connect(&socket).is_ok()
        });
        Self { process, folder }
    }

    /// For `--store`.
    pub(crate) fn url(&self) -> String {
        format!(
            "redis+unix://{}",
            self.folder.path().join("proxy.sock").display()
        )
    }
}
