//! The audit log: one line for each change to a running weir.

use super::*;
use crate::servers::free_port;

fn audit(weir: &Weir) -> Vec<Value> {
    let lines = weir.logs();
    let lines = lines
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines.filter(|line| line["audit"].is_string()).collect()
}

/// A port is chosen beforehand, since the log does not name it below `info`.
fn logging_at(level: &str) -> Weir {
    let admin = format!("127.0.0.1:{}", free_port());
    let launch = Weir::serve(RULES)
        .flag("--log-level", level)
        .flag("--log-format", "json");
    let mut weir = launch.flag("--admin-addr", &admin).spawn();
    weir.admin = admin;
    eventually("it listens", || {
        http::try_send(http::build("GET", &weir.admin_url("/config"))).is_ok()
    });
    weir
}

#[test]
fn each_change_gives_one_line_at_every_level_but_off() {
    let change = |weir: &Weir| {
        ok(post(weir, "/config", &yearly("a", 9)));
        ok(post(
            weir,
            "/config",
            &with(yearly("a", 1), json!({"reason": "abuse\nfake line"})),
        ));
        ok(delete(
            weir,
            "/config?domain=shop&key=user&value=a&reason=over",
        ));
        ok(post(
            weir,
            "/reset",
            &with(shop("user", "a"), json!({"reason": "asked"})),
        ));
        weir.write(
            "rules/rules.yaml",
            RULES.replace("requests_per_unit: 5", "requests_per_unit: 6"),
        );
        eventually("the rules are reloaded", || {
            ok(get(weir, "/usage?domain=shop&key=user&value=a"))["limit"] == 6
        });
    };
    let silent = logging_at("off");
    let weir = logging_at("error");
    change(&silent);
    change(&weir);
    assert_eq!(silent.logs(), "");

    weir.wait_for_log("rules_reloaded");
    let lines = audit(&weir);
    assert_eq!(lines.len(), weir.logs().lines().count());
    let field = |name: &str| {
        lines
            .iter()
            .map(|line| line[name].clone())
            .collect::<Value>()
    };
    assert_eq!(
        field("audit"),
        json!([
            "override_set",
            "override_set",
            "override_removed",
            "reset",
            "rules_reloaded"
        ])
    );
    assert_eq!(
        field("reason"),
        json!([null, "abuse\nfake line", "over", "asked", null])
    );
    let inner = |index: usize, name: &str| {
        serde_json::from_str::<Value>(lines[index][name].as_str().unwrap()).unwrap()
    };
    assert_eq!(
        [inner(1, "before"), inner(1, "after")].map(|each| each["limit"].clone()),
        [9, 1]
    );
    assert_eq!(
        (inner(0, "before"), inner(2, "after")),
        (Value::Null, Value::Null)
    );
    assert_eq!(
        (inner(3, "subject"), &inner(3, "before")[0]["limit"]),
        (shop("user", "a"), &json!(5))
    );
    assert!(
        lines[..4]
            .iter()
            .all(|line| line["caller"].as_str().unwrap().starts_with("127.0.0.1:"))
    );
    let digests = [inner(4, "before"), inner(4, "after")].map(|each| each["digest"].clone());
    assert!(
        digests[0] != digests[1]
            && digests == [0, 4].map(|index| lines[index]["rules_digest"].clone())
    );
}
