//! Starts a contender (weir, the Go service, Limitador or the floor) with its store, and reads
//! their CPU and memory from the kernel.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::Options;
use crate::servers::{Cluster, Process, Redis, find_program, free_port, program, wait_until};
use crate::workload::Workload;

/// Where the Go service looks, below `RUNTIME_ROOT`. The others are told.
const RULES: &str = "ratelimit/config/rules.yaml";

pub(crate) const GO: &str = "Go service";
pub(crate) const TUNED_GO: &str = "Go service, tuned";

const CALLGRIND: [&str; 3] = [
    "-q",
    "--tool=callgrind",
    "--callgrind-out-file=callgrind.out",
];

const GO_TUNING: [(&str, &str); 5] = [
    ("REDIS_PIPELINE_WINDOW", "150us"),
    ("REDIS_PIPELINE_LIMIT", "32"),
    ("REDIS_POOL_SIZE", "4"),
    ("LOCAL_CACHE_SIZE_IN_BYTES", "10000000"),
    ("GOGC", "800"),
];

pub(crate) struct Service {
    pub(crate) name: String,
    pub(crate) process: Process,
    pub(crate) store: Store,
    pub(crate) ports: Ports,
    pub(crate) kind: Kind,
    /// Where it runs.
    pub(crate) folder: TempDir,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Floor,
    Weir,
    Peer,
}

#[derive(Clone, Copy)]
pub(crate) struct Ports {
    pub(crate) grpc: u16,
    pub(crate) http: u16,
    pub(crate) admin: u16,
}

impl Service {
    pub(crate) fn floor() -> Self {
        Self::any_floor("floor", &std::env::current_exe().unwrap(), &[])
    }

    pub(crate) fn denying_floor() -> Self {
        let program = std::env::current_exe().unwrap();
        Self::any_floor("floor, denying", &program, &["--floor-denies"])
    }

    pub(crate) fn floor_under_callgrind() -> Self {
        let floor = std::env::current_exe().unwrap();
        let arguments = [&CALLGRIND[..], &[floor.to_str().unwrap()]].concat();
        Self::any_floor("floor", &program("valgrind"), &arguments)
    }

    fn any_floor(name: &str, program: &Path, arguments: &[&str]) -> Self {
        let configure = |command: &mut Command, ports: Ports| {
            command.args(arguments);
            command.args(["--bench", "--floor", &ports.grpc.to_string()]);
        };
        Self::start(name, Kind::Floor, program, Store::Memory, "", configure).unwrap()
    }

    /// With one worker on a Redis of its own, and time for the slowest call.
    pub(crate) fn weir_under_callgrind(weir: &Path, rules: &str) -> Self {
        let weir = std::path::absolute(weir).unwrap();
        let store = Store::redis();
        let url = store.url();
        let configure = |command: &mut Command, ports| {
            command.args(CALLGRIND).arg(weir);
            add_serve_arguments(command, &url, "--workers 1 --store-timeout 30s", ports);
        };
        let valgrind = program("valgrind");
        let service = Self::start("weir", Kind::Weir, &valgrind, store, rules, configure);
        service.unwrap_or_else(|log| panic!("weir did not start:\n{log}"))
    }

    pub(crate) fn weir(options: &Options, name: &str, store: Store, rules: &str) -> Self {
        Self::try_weir(options, name, store, rules)
            .unwrap_or_else(|log| panic!("weir did not start:\n{log}"))
    }

    /// On a Redis of its own, with more flags than the options give.
    pub(crate) fn weir_with(options: &Options, name: &str, flags: &str, rules: &str) -> Self {
        let flags = format!("{} {flags}", options.weir_flags);
        let service = Self::any_weir(name, &options.weir, &flags, Store::redis(), rules);
        service.unwrap_or_else(|log| panic!("weir did not start:\n{log}"))
    }

    /// `weir compat` on a Redis of its own, with more variables.
    pub(crate) fn compat(
        options: &Options,
        name: &str,
        variables: &[(&str, &str)],
        rules: &str,
    ) -> Self {
        let service = Self::go(
            name,
            &options.weir,
            &["compat"],
            variables,
            Redis::start().into(),
            rules,
        );
        service.unwrap_or_else(|log| panic!("weir did not start:\n{log}"))
    }

    /// Gives weir's log if it refuses to start.
    pub(crate) fn try_weir(
        options: &Options,
        name: &str,
        store: Store,
        rules: &str,
    ) -> Result<Self, String> {
        Self::any_weir(name, &options.weir, &options.weir_flags, store, rules)
    }

    /// weir, then every other limiter that the options name and that can use this kind of store.
    pub(crate) fn all_limiters(
        options: &Options,
        store: fn() -> Store,
        workload: &Workload,
    ) -> Vec<Self> {
        let rules = workload.rules(None);
        let mut services = vec![Ok(Self::weir(options, "weir", store(), &rules))];
        if options.other_weir.is_some() || options.other_weir_flags.is_some() {
            let program = options.other_weir.as_ref().unwrap_or(&options.weir);
            let flags = options.other_weir_flags.as_deref().unwrap_or_default();
            services.push(Self::any_weir(
                "other weir",
                program,
                flags,
                store(),
                &rules,
            ));
        }
        for (name, tuning) in [(GO, &[][..]), (TUNED_GO, &GO_TUNING)] {
            if let Some(program) = &options.go
                && let Store::Redis(redis) = store()
            {
                services.push(Self::go(name, program, &[], tuning, redis, &rules));
            }
        }
        if let Some(program) = &options.limitador {
            services.push(Self::limitador(
                program,
                store(),
                &workload.limitador_rules(),
            ));
        }
        services
            .into_iter()
            .map(|service| service.unwrap_or_else(|log| panic!("it did not start:\n{log}")))
            .collect()
    }

    fn any_weir(
        name: &str,
        program: &Path,
        flags: &str,
        store: Store,
        rules: &str,
    ) -> Result<Self, String> {
        let url = store.url();
        Self::start(name, Kind::Weir, program, store, rules, |command, ports| {
            add_serve_arguments(command, &url, flags, ports);
        })
    }

    fn go(
        name: &str,
        program: &Path,
        arguments: &[&str],
        tuning: &[(&str, &str)],
        redis: Box<Redis>,
        rules: &str,
    ) -> Result<Self, String> {
        let address = redis.address();
        Self::start(
            name,
            Kind::Peer,
            program,
            Store::Redis(redis),
            rules,
            |command, ports| {
                let root = command.get_current_dir().unwrap().to_owned();
                command
                    .args(arguments)
                    .env("RUNTIME_ROOT", root)
                    .env("RUNTIME_SUBDIRECTORY", "ratelimit");
                command
                    .env("RUNTIME_WATCH_ROOT", "false")
                    .env("USE_STATSD", "false");
                command
                    .env("REDIS_SOCKET_TYPE", "tcp")
                    .env("REDIS_URL", address)
                    .envs(tuning.iter().copied());
                for (prefix, port) in [
                    ("GRPC_", ports.grpc),
                    ("", ports.http),
                    ("DEBUG_", ports.admin),
                ] {
                    command
                        .env(format!("{prefix}HOST"), "127.0.0.1")
                        .env(format!("{prefix}PORT"), port.to_string());
                }
            },
        )
    }

    fn limitador(program: &Path, store: Store, rules: &str) -> Result<Self, String> {
        let storage = if let Store::Memory = store {
            vec!["memory".into()]
        } else {
            vec!["redis".into(), store.url()]
        };
        Self::start(
            "Limitador",
            Kind::Peer,
            program,
            store,
            rules,
            |command, ports| {
                command.args([
                    "--rls-ip",
                    "127.0.0.1",
                    "--rls-port",
                    &ports.grpc.to_string(),
                ]);
                command.args([
                    "--http-ip",
                    "127.0.0.1",
                    "--http-port",
                    &ports.http.to_string(),
                ]);
                command.arg(RULES).args(storage);
            },
        )
    }

    fn start(
        name: &str,
        kind: Kind,
        program: &Path,
        store: Store,
        rules: &str,
        configure: impl FnOnce(&mut Command, Ports),
    ) -> Result<Self, String> {
        let folder = tempfile::tempdir().unwrap();
        let rule_file = folder.path().join(RULES);
        let log = folder.path().join("log");
        fs::create_dir_all(rule_file.parent().unwrap()).unwrap();
        fs::write(rule_file, rules).unwrap();
        let ports = Ports {
            grpc: free_port(),
            http: free_port(),
            admin: free_port(),
        };
        let mut command = Command::new(std::path::absolute(program).unwrap());
        command
            .current_dir(&folder)
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap());
        configure(&mut command, ports);
        let mut process = Process::spawn(&mut command);
        wait_until("the service listens", || {
            process.exit_status().is_some() || TcpStream::connect(("127.0.0.1", ports.grpc)).is_ok()
        });
        if process.exit_status().is_some() {
            return Err(fs::read_to_string(log).unwrap());
        }
        Ok(Self {
            name: name.into(),
            process,
            store,
            ports,
            kind,
            folder,
        })
    }

    /// The sum of one of weir's metrics over its series. 0 for other services.
    pub(crate) fn metric(&self, name: &str) -> f64 {
        if self.kind != Kind::Weir {
            return 0.0;
        }
        crate::servers::cryptography();
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .build()
            .unwrap();
        let text = client
            .get(format!("http://127.0.0.1:{}/metrics", self.ports.http))
            .send()
            .unwrap()
            .text()
            .unwrap();
        let samples = text
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        samples.fold(0.0, |sum, (_, value)| sum + value.parse::<f64>().unwrap())
    }

    pub(crate) fn resident_bytes(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let kibibytes = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        kibibytes
            .expect("the service is running")
            .trim()
            .parse::<f64>()
            .unwrap()
            * 1024.0
    }

    pub(crate) fn resident_mib(&self) -> f64 {
        self.resident_bytes() / f64::from(1 << 20)
    }
}

fn add_serve_arguments(command: &mut Command, store_url: &str, flags: &str, ports: Ports) {
    command.args(["serve", "--rules", RULES, "--store", store_url]);
    command.args(flags.split_whitespace());
    for (listener, port) in [
        ("grpc", ports.grpc),
        ("http", ports.http),
        ("admin", ports.admin),
    ] {
        command.arg(format!("--{listener}-addr=127.0.0.1:{port}"));
    }
}

/// Runs `work` on one of the cores that this process may use, counted from 0. The threads and
/// processes that it starts stay there.
pub(crate) fn on_core<T>(number: usize, work: impl FnOnce() -> T) -> T {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).unwrap();
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap());
    let mut one = CpuSet::new();
    one.set(cores.nth(number).expect("this needs more cores"))
        .unwrap();
    sched_setaffinity(this_thread, &one).unwrap();
    let result = work();
    sched_setaffinity(this_thread, &allowed).unwrap();
    result
}

/// User and system time of all threads, in microseconds.
pub(crate) fn cpu_us(process: &Process) -> f64 {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(process.id().cast_signed())).unwrap();
    Duration::from(clock.now().unwrap()).as_secs_f64() * 1e6
}

/// The same for this process, which makes the load.
pub(crate) fn own_cpu_us() -> f64 {
    Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap()).as_secs_f64() * 1e6
}

/// The servers that a contender counts in. Each has its own, so that their CPU is never mixed.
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
        let port = free_port();
        let data = tempfile::tempdir().unwrap();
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
