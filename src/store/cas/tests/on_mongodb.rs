//! MongoDB, with a client of the test's own to see the documents.

use ::mongodb::bson::{Document, doc};
use ::mongodb::{Client, Database};

use super::*;

async fn database(url: &str) -> Database {
    Client::with_uri_str(url).await.unwrap().database("limits")
}

#[test]
fn the_contract_holds() {
    let mongodb = servers::Mongodb::start();
    all_holds(&mongodb.url(), &mongodb.process);
}

#[tokio::test]
async fn an_expired_document_is_hidden_at_once_and_swept_later() {
    let mongodb = servers::Mongodb::start_with(&[
        "--setParameter=ttlMonitorEnabled=false",
        "--setParameter=ttlMonitorSleepSecs=1",
    ]);
    let items = open(&mongodb.url(), LONG_TIMEOUT);
    let database = database(&mongodb.url()).await;
    let count = async || {
        database
            .collection::<Document>("weir")
            .count_documents(doc! {})
            .await
            .unwrap()
    };
    write(&items, "lasting", put(b"a")).await.unwrap();
    write(
        &items,
        "brief",
        Write::Put {
            value: b"b".into(),
            lifetime: Some(Duration::from_millis(1)),
        },
    )
    .await
    .unwrap();
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!((items.read("brief").await, count().await), (Ok(None), 2));

    let sweep = doc! { "setParameter": 1, "ttlMonitorEnabled": true };
    database
        .client()
        .database("admin")
        .run_command(sweep)
        .await
        .unwrap();
    let deadline = Instant::now() + LONG_TIMEOUT;
    while count().await > 1 {
        assert!(Instant::now() < deadline, "the document was not swept");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(items.read("lasting").await, Ok(Some(b"a".into())));
}

#[tokio::test]
async fn a_user_logs_in_with_a_password_file_and_a_wrong_password_is_not_quoted() {
    let mongodb = servers::Mongodb::start_with(&["--auth"]);
    let url = |login: &str| {
        format!(
            "mongodb://{login}@{}/limits?authSource=admin",
            mongodb.address()
        )
    };
    let users = [
        (mongodb.url(), "root", "root", "admin"),
        (url("root:hunter2"), "weir", "readWrite", "limits"),
    ];
    for (creator, name, role, scope) in users {
        let user =
            doc! { "createUser": name, "pwd": "hunter2", "roles": [{ "role": role, "db": scope }] };
        database(&creator)
            .await
            .client()
            .database("admin")
            .run_command(user)
            .await
            .unwrap();
    }

    let refusal = open(&url("weir:hunter3"), LONG_TIMEOUT)
        .read("key")
        .await
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains("login failed") && !refusal.contains("hunter"),
        "{refusal}"
    );
    let refusal = open(&mongodb.url(), LONG_TIMEOUT)
        .read("key")
        .await
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("Unauthorized"), "{refusal}");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "hunter2\n").unwrap();
    let url = url("weir").parse().unwrap();
    let store_password_file = Some(file.path().into());
    let settings = StoreSettings {
        url,
        store_password_file,
        timeout: LONG_TIMEOUT,
        ..StoreSettings::default()
    };
    write(&store::items(&settings).unwrap(), "key", put(b"a"))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_collection_that_refuses_writes_is_not_called_healthy() {
    let mongodb = servers::Mongodb::start();
    let database = database(&mongodb.url()).await;
    database
        .run_command(doc! { "create": "weir", "validator": { "absent": { "$exists": true } } })
        .await
        .unwrap();
    let settings = StoreSettings {
        url: mongodb.url().parse().unwrap(),
        timeout: LONG_TIMEOUT,
        ..StoreSettings::default()
    };
    let memory = Arc::new(store::MemoryStore::new(1, Clock::default()));
    let store = store::open(&settings, &memory, Clock::default(), &KeyFormat::default()).unwrap();
    let until_refusing = async |refusing: bool| {
        let deadline = Instant::now() + LONG_TIMEOUT;
        while store.nodes()[0].refusing != refusing {
            assert!(Instant::now() < deadline, "{:?}", store.nodes());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    until_refusing(true).await;
    database
        .run_command(doc! { "collMod": "weir", "validator": {} })
        .await
        .unwrap();
    until_refusing(false).await;
}

#[tokio::test]
async fn the_options_that_the_docs_rule_out_are_refused() {
    let refused = "compressors=zstd zlibCompressionLevel=1 proxyHost=a tlsCertificateKeyFilePassword=a \
                   tlsAllowInvalidHostnames=true authMechanism=MONGODB-AWS authMechanism=GSSAPI timeoutMS=5";
    let accepted = refused.split(' ').filter(|option| {
        let url = format!("mongodb://user@127.0.0.1:1/?{option}")
            .parse()
            .unwrap();
        store::items(&StoreSettings {
            url,
            ..StoreSettings::default()
        })
        .is_ok()
    });
    assert_eq!(Vec::from_iter(accepted), [""; 0]);
}
