//! The most overrides that there may be. They are written straight into Redis, which also pins the
//! stored layout.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use super::*;
use crate::servers::Redis;

const LIMIT: usize = 100_000;

pub(crate) fn store_overrides(redis: &Redis, count: usize) {
    let mut pages = BTreeMap::<u128, Vec<String>>::new();
    for user in (0..count).map(|number| number.to_string()) {
        let texts = ["shop", "user", &user]
            .map(|text| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat());
        let id = u128::from_be_bytes(Sha256::digest(texts.concat())[..16].try_into().unwrap());
        pages.entry(id >> 118).or_default().push(format!(
            r#"{{"v":1,"id":"{id:032x}","revision":1,"domain":"shop",
            "entries":[["user","{user}"]],"hashed":false,"algorithm":"sliding_log","limit":9,
            "burst":null,"window_seconds":60,"set_at":0,"expires_at":null}}"#
        ));
    }
    let mut commands = ::redis::pipe();
    for (page, records) in pages {
        commands.sadd(format!("weir:1:ov:{page}"), records);
    }
    commands
        .set("weir:1:ov:index", &[1_u8; 4 * 1025][..])
        .exec(&mut redis.connection().unwrap())
        .unwrap();
}

#[test]
fn the_hundred_thousandth_override_spreads_and_one_more_is_refused() {
    let redis = Redis::start();
    store_overrides(&redis, LIMIT - 1);
    let [one, other] = [(); 2].map(|()| Weir::serve(RULES).store(&redis.url()).start());
    for weir in [&one, &other] {
        eventually("it has read them all", || {
            ok(get(weir, "/config?page_size=1"))["total"] == LIMIT - 1
        });
        assert_eq!(
            [
                grpc_limit(weir, "0"),
                grpc_limit(weir, "99998"),
                grpc_limit(weir, "99999")
            ],
            [9, 9, 5]
        );
    }

    let sent = || redis.info("total_net_output_bytes").parse::<u64>().unwrap();
    let before = sent();
    ok(post(&one, "/config", &yearly("last", 2)));
    wait_for_limit(&other, "last", 2);
    // All of them are over 20 MB.
    assert!(
        sent() - before < 1_000_000,
        "one change made Redis send {} bytes",
        sent() - before
    );

    let refused = post(&other, "/config", &yearly("extra", 2));
    assert!(
        refused.status == 409 && refused.body.contains("100000"),
        "{refused:?}"
    );
    ok(post(&other, "/config", &yearly("7", 3)));
    ok(delete(&other, "/config?domain=shop&key=user&value=8"));
    ok(post(&other, "/config", &yearly("extra", 2)));

    let mut ids = BTreeSet::new();
    let mut after = Some(String::new());
    let mut pages = 0;
    while let Some(cursor) = after {
        let page = ok(get(&other, &format!("/config?page_size=10000{cursor}")));
        ids.extend(
            page["overrides"]
                .as_array()
                .unwrap()
                .iter()
                .map(|each| each["id"].as_str().unwrap().to_owned()),
        );
        after = page["next"].as_str().map(|next| format!("&after={next}"));
        pages += 1;
    }
    assert_eq!((ids.len(), pages), (LIMIT, 10));
}
