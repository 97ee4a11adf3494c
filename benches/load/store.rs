//! The servers that contenders count in. Each contender has its own, so their CPU is never mixed.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::servers::{Cluster, Process, Redis, find_program, free_port, wait_until};

pub(crate) enum Store {
    Memory,
    Redis(Box<Redis>),
    RedisWithoutScripts(Box<Redis>),
    Cluster(Cluster),
    Other {
        url: String,
        process: Process,
        _data: TempDir,
    },
}

impl Store {
    pub(crate) fn redis() -> Self {
        Self::Redis(Redis::start().into())
    }

    /// `None` if it is not installed.
    pub(crate) fn memcached() -> Option<Self> {
        // It refuses to run as root unless given a user, and ignores that user otherwise.
        let arguments = ["--listen=127.0.0.1", "--user=nobody", "--memory-limit=1024"];
        Self::other("memcached", &arguments, |port| {
            format!("memcached://127.0.0.1:{port}")
        })
    }

    /// `None` if it is not installed.
    pub(crate) fn mongodb() -> Option<Self> {
        let arguments = ["--bind_ip=127.0.0.1", "--nounixsocket", "--dbpath=."];
        Self::other("mongod", &arguments, |port| {
            format!("mongodb://127.0.0.1:{port}/bench")
        })
    }

    fn other(name: &str, arguments: &[&str], url: fn(u16) -> String) -> Option<Self> {
        let (port, data) = (free_port(), tempfile::tempdir().unwrap());
        let mut command = Command::new(find_program(name)?);
        command
            .args(arguments)
            .arg(format!("--port={port}"))
            .current_dir(&data)
            .stdout(Stdio::null());
        let process = Process::spawn(&mut command);
        wait_until("the store listens", || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Some(Self::Other {
            url: url(port),
            process,
            _data: data,
        })
    }

    pub(crate) fn url(&self) -> String {
        match self {
            Self::Memory => "memory://".into(),
            Self::Redis(redis) => redis.url(),
            Self::RedisWithoutScripts(redis) => redis.url() + "?scripts=off",
            Self::Cluster(cluster) => cluster.url(),
            Self::Other { url, .. } => url.clone(),
        }
    }

    pub(crate) fn processes(&self) -> Vec<&Process> {
        match self {
            Self::Memory => Vec::new(),
            Self::Redis(redis) | Self::RedisWithoutScripts(redis) => vec![&redis.process],
            Self::Cluster(cluster) => cluster.nodes.iter().map(|node| &node.process).collect(),
            Self::Other { process, .. } => vec![process],
        }
    }
}
