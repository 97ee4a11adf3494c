//! Holds the code to the map in `docs/architecture.md`: which module may use which, and which may
//! do I/O. It reads the paths that `src/` names outside its comments and tests.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use regex::Regex;

/// Each module of the library, and the others that it may use.
const LIBRARY: [(&str, &[&str]); 13] = [
    ("model", &[]),
    ("algorithm", &["model"]),
    ("rules", &["model"]),
    ("overrides", &["model", "algorithm", "rules", "store"]),
    ("edits", &["model", "algorithm", "rules"]),
    (
        "decide",
        &["model", "rules", "edits", "overrides", "counters"],
    ),
    ("seed", &["model", "algorithm"]),
    ("counters", &["model", "algorithm", "seed"]),
    ("net", &[]),
    ("store", &["model", "algorithm", "net"]),
    ("metrics", &["model", "rules"]),
    (
        "runtime",
        &[
            "model",
            "algorithm",
            "rules",
            "overrides",
            "edits",
            "decide",
            "seed",
            "counters",
            "net",
            "store",
            "metrics",
        ],
    ),
    ("library", &["model", "rules", "decide", "store", "runtime"]),
];
/// The modules of the feature `server`. They may use any other, short of a cycle.
const SERVER: [&str; 17] = [
    "admin",
    "backup",
    "cli",
    "config",
    "console",
    "context",
    "go_compat",
    "health",
    "http_api",
    "listen",
    "proto",
    "replicas",
    "rlqs",
    "rls",
    "rule_source",
    "serve",
    "telemetry",
];
const WITHOUT_IO: [&str; 7] = [
    "edits",
    "model",
    "algorithm",
    "rules",
    "overrides",
    "decide",
    "counters",
];
/// None of these modules of `store` uses another.
const STORES: [&str; 4] = ["redis", "memcached", "mongodb", "memory"];

/// Such as `["store", "redis"]`.
type ModulePath = Vec<String>;

/// The code of each module, without comments and tests.
fn modules() -> BTreeMap<ModulePath, String> {
    let mut modules = BTreeMap::new();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    read_folder(&source, &[], &mut modules);
    modules
}

fn read_folder(folder: &Path, parent: &[String], modules: &mut BTreeMap<ModulePath, String>) {
    let declarations = fs::read_to_string(folder.with_extension("rs"))
        .unwrap_or_default()
        .replace("pub(crate) ", "");
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = [parent, &[name.to_owned()]].concat();
        let is_test =
            name == "tests" || declarations.contains(&format!("#[cfg(test)]\nmod {name};"));
        if is_test || module == ["lib"] || module == ["main"] {
            continue;
        }
        if path.is_dir() {
            read_folder(&path, &module, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            modules.insert(module, code_of(&fs::read_to_string(&path).unwrap()));
        }
    }
}

fn code_of(file: &str) -> String {
    let before_tests = file.split("#[cfg(test)]\nmod tests {").next().unwrap();
    before_tests
        .split_inclusive('\n')
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect()
}

/// Every path of several parts in some code, with `a::{b, c}` as `a::b` and `a::c`.
fn paths(code: &str) -> Vec<ModulePath> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+|::|\S").unwrap());
    let mut found = Vec::new();
    // The path before each `::{` that is still open.
    let mut prefixes = Vec::<ModulePath>::new();
    let mut path = Vec::new();
    let mut previous = "";
    for token in TOKEN.find_iter(code).map(|token| token.as_str()) {
        match token {
            "::" => {}
            "{" if previous == "::" => prefixes.push(std::mem::take(&mut path)),
            _ if previous == "::" => path.push(token.to_owned()),
            _ => {
                found.push(path);
                path = prefixes.last().cloned().unwrap_or_default();
                path.push(token.to_owned());
                if token == "}" {
                    prefixes.pop();
                }
            }
        }
        previous = token;
    }
    found.retain(|path| path.len() > 1);
    found
}

/// Pairs of a module and one that it names.
fn uses() -> BTreeSet<(ModulePath, ModulePath)> {
    let modules = modules();
    let mut uses = BTreeSet::new();
    for (module, code) in &modules {
        for path in paths(code) {
            let ups = path.iter().take_while(|part| *part == "super").count();
            let absolute = match path[0].as_str() {
                "crate" => path[1..].to_vec(),
                "super" => [&module[..module.len().saturating_sub(ups)], &path[ups..]].concat(),
                _ => continue,
            };
            let mut prefixes = (1..=absolute.len()).rev().map(|parts| &absolute[..parts]);
            if let Some(named) = prefixes.find(|prefix| modules.contains_key(*prefix)) {
                uses.insert((module.clone(), named.to_vec()));
            }
        }
    }
    assert!(
        uses.iter()
            .any(|(from, to)| from[0] == "library" && to[0] == "runtime"),
        "paths are found"
    );
    uses
}

/// Which of [`STORES`] a module belongs to.
fn store_of(module: &ModulePath) -> Option<&'static str> {
    STORES
        .into_iter()
        .find(|store| module[0] == "store" && module.iter().any(|part| part == store))
}

fn may_use(from: &ModulePath, to: &ModulePath) -> bool {
    let Some((_, allowed)) = LIBRARY.iter().find(|(name, _)| *name == from[0]) else {
        return SERVER.contains(&from[0].as_str());
    };
    if let (Some(from), Some(to)) = (store_of(from), store_of(to)) {
        return from == to;
    }
    from[0] == to[0] || allowed.contains(&to[0].as_str())
}

#[test]
fn a_module_uses_only_what_it_may() {
    let mut faults = BTreeSet::new();
    for (from, to) in uses() {
        if !may_use(&from, &to) {
            faults.insert(format!("{} uses {}", from.join("::"), to.join("::")));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_core_has_no_io_and_only_the_server_has_a_command_line() {
    let io = concat!(
        "^(tokio|redis::|std::(fs|io|env|process|thread|os|net::(Tcp|Udp|ToSocket)))",
        "|SystemTime|Instant::now",
    );
    let io = Regex::new(io).unwrap();
    let mut faults = BTreeSet::new();
    for (module, code) in modules() {
        if SERVER.contains(&module[0].as_str()) {
            continue;
        }
        let is_storage = module.join("::").starts_with("overrides::storage");
        let is_pure = WITHOUT_IO.contains(&module[0].as_str()) && !is_storage;
        for path in paths(&code) {
            let path = path.join("::");
            if path.starts_with("clap::") || (is_pure && io.is_match(&path)) {
                faults.insert(format!("{} uses {path}", module.join("::")));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// A module and its children count as one, so a cycle is always one among siblings.
#[test]
fn no_modules_use_each_other() {
    let mut edges = BTreeSet::new();
    for (from, to) in uses() {
        if let Some(last) = from.iter().zip(&to).position(|(from, to)| from != to) {
            edges.insert((from[..=last].join("::"), to[..=last].join("::")));
        }
    }
    // An edge that nothing leads to, or that leads nowhere, is in no cycle.
    while let Some(loose) = edges.iter().find(|(from, to)| {
        !edges.iter().any(|(_, other)| other == from) || !edges.iter().any(|(other, _)| other == to)
    }) {
        edges.remove(&loose.clone());
    }
    assert!(edges.is_empty(), "these uses form cycles: {edges:#?}");
}

/// What `cargo tree` lists with these options.
fn dependencies(options: &[&str]) -> String {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--locked", "--offline"])
        .args(["--edges=no-dev", "--prefix=none"])
        .args(options)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_library_alone_builds_none_of_the_servers_crates() {
    let server = dependencies(&[]);
    let library = dependencies(&["--no-default-features"]);
    for name in [
        "clap",
        "opentelemetry",
        "prost",
        "protox",
        "prometheus",
        "mimalloc",
        "notify",
        "reqwest",
        "utoipa",
        "tonic-health",
        "tracing-subscriber",
    ] {
        let has = |tree: &str| tree.lines().any(|line| line.starts_with(name));
        assert!(has(&server) && !has(&library), "{name}");
    }
}

/// A value has no `Display` and no `Debug`, and `expose` is the one way to its bytes.
#[test]
fn no_log_line_exposes_a_value() {
    let log_line = Regex::new(r"(?s)tracing::\w+!\(.*?\)[;,]\n").unwrap();
    let mut lines = 0;
    for (module, code) in modules() {
        for line in log_line.find_iter(&code).map(|line| line.as_str()) {
            assert!(!line.contains(".expose()"), "{module:?}: {line}");
            lines += 1;
        }
    }
    assert!(lines > 50, "only {lines} log lines were found");
}
