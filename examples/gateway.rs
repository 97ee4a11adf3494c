//! An HTTP service with two limits that fail in opposite ways.
//!
//! ```sh
//! cargo run --example gateway -- [STORE_URL [ADDRESS]]
//! curl -i -X POST http://127.0.0.1:3000/login
//! curl -i -H 'x-api-key: alice' http://127.0.0.1:3000/api
//! ```

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, Response};
use axum::routing::{get, post};
use tokio::net::TcpListener;
use weir::{Limit, RateLimitLayer, Store};

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default: &str| {
        std::env::args()
            .nth(index)
            .unwrap_or_else(|| default.into())
    };
    let store = Store::builder(&argument(1, "memory://"))
        .hash_values()
        .timeout(Duration::from_secs(2))
        .open()?;

    // Exactly five attempts in any minute for each address. Without the store nobody logs in, or
    // guesses passwords.
    let logins = RateLimitLayer::by_peer(store.limiter("login", Limit::sliding_log(5, MINUTE))?)
        .on_denied(|_| Response::new("Too many attempts. Try again in a minute.\n".into()))
        .on_error(|error| eprintln!("refusing a login: {error}"));

    // Each API key may burst to 20, and then gets 60 a minute. Without the store the API stays up.
    let calls = store.limiter("api", Limit::token_bucket(60, MINUTE, 20))?;
    let calls = RateLimitLayer::by_header(calls, HeaderName::from_static("x-api-key"))
        .fail_open()
        .on_error(|error| eprintln!("not limiting the API: {error}"));

    let app = Router::new()
        .route("/login", post(async || "welcome\n").route_layer(logins))
        .route("/api", get(async || "hello\n").route_layer(calls));

    let listener = TcpListener::bind(argument(2, "127.0.0.1:3000")).await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(
        listener,
        app.into_make_service_with_connect_info::<SocketAddr>(),
    )
    .await?)
}
