//! Changes to the rule files of a running service.

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;

use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

fn rules(key: &str, limit: u32) -> String {
    format!(
        "domain: d\ndescriptors:\n- key: {key}\n  \
         rate_limit: {{unit: day, requests_per_unit: {limit}, align: first_hit}}\n"
    )
}

/// The limit in force for that key.
fn limit(weir: &Weir, key: &str) -> Option<u32> {
    weir.client()
        .hit("d", descriptor(key, "v").cost(0))
        .status()
        .limit()
        .map(|(count, _)| count)
}

/// Makes a change, and waits for a reload with that result.
#[track_caller]
pub(super) fn reload(weir: &Weir, result: &str, change: impl FnOnce()) {
    let count = || weir.metric("weir_rule_reloads_total", &[("result", result)]);
    let before = count();
    change();
    eventually("weir reloads", || count() > before);
}

#[test]
fn files_of_one_domain_come_and_go_and_a_broken_one_changes_nothing() {
    let weir = Weir::serve(&rules("a", 1))
        .file("rules/b.yaml", rules("b", 2))
        .start();
    let limits = || ["a", "b", "c"].map(|key| limit(&weir, key));
    assert_eq!(limits(), [Some(1), Some(2), None]);

    reload(&weir, "ok", || {
        fs::remove_file(weir.path("rules/b.yaml")).unwrap()
    });
    assert_eq!(limits(), [Some(1), None, None]);

    reload(&weir, "error", || {
        weir.write("rules/c.yaml", rules("c", 3).replace("day", "dya"))
    });
    weir.wait_for_log("rules/c.yaml:4:22: error: `unit` is `dya`");
    assert_eq!(limits(), [Some(1), None, None]);

    reload(&weir, "ok", || weir.write("rules/c.yaml", rules("c", 3)));
    assert_eq!(limits(), [Some(1), None, Some(3)]);
}

#[test]
fn a_config_map_swap_changes_the_limit_and_keeps_the_count() {
    let volume = tempfile::tempdir().unwrap();
    let publish = |version: &str, limit| {
        fs::create_dir(volume.path().join(version)).unwrap();
        fs::write(
            volume.path().join(version).join("rules.yaml"),
            rules("a", limit),
        )
        .unwrap();
        symlink(version, volume.path().join("..data_tmp")).unwrap();
        fs::rename(
            volume.path().join("..data_tmp"),
            volume.path().join("..data"),
        )
        .unwrap();
    };
    publish("..2026_1", 2);
    symlink("..data/rules.yaml", volume.path().join("rules.yaml")).unwrap();
    let weir = Weir::serve_path(&volume).start();
    let hit = || weir.client().hit("d", descriptor("a", "v")).verdict();
    assert_eq!([hit(), hit(), hit()], [(true, 1), (true, 0), (false, 0)]);

    reload(&weir, "ok", || publish("..2026_2", 10));
    assert_eq!(hit(), (true, 7));
}

#[test]
fn an_emptied_file_keeps_the_rules_and_sighup_reads_again() {
    let weir = Weir::serve(&rules("a", 1)).start();
    reload(&weir, "ok", || weir.signal(Signal::SIGHUP));
    reload(&weir, "error", || {
        fs::write(weir.path("rules/rules.yaml"), "").unwrap()
    });
    reload(&weir, "error", || weir.signal(Signal::SIGHUP));
    assert_eq!(limit(&weir, "a"), Some(1));
}

#[test]
fn bad_rules_are_fatal_at_start() {
    let log = Weir::serve(&rules("a", 1))
        .file("rules/twin.yaml", rules("a", 2))
        .refused();
    assert!(
        log.contains("rules/twin.yaml:3:3: error: `a` is already defined at rules/rules.yaml:3:3"),
        "{log}"
    );
}
