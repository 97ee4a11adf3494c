//! The recipes with holds, through a real Envoy and two replicas on one Redis. The test plays the clients and the
//! application over plain sockets, so it decides when each request ends.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{ESTIMATES, FAILED_LOGINS, IN_FLIGHT, block, rules};
use crate::servers::Redis;
use crate::support::envoy::{Config, Envoy};
use crate::support::http;
use crate::support::wait::{PATIENCE, eventually};
use crate::support::weir::Weir;

struct Site {
    recipe: &'static str,
    app: TcpListener,
    replicas: [Weir; 2],
    _redis: Redis,
}

/// What became of some parallel requests.
struct Burst {
    /// Both ends of each request that reached the application, in no order.
    clients: Vec<TcpStream>,
    served: Vec<TcpStream>,
    /// The `retry-after` of each 429.
    waits: Vec<u64>,
}

fn head(socket: &TcpStream) -> Vec<String> {
    socket
        .set_nonblocking(false)
        .and_then(|()| socket.set_read_timeout(Some(PATIENCE)))
        .unwrap();
    BufReader::new(socket)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect()
}

impl Site {
    fn new(recipe: &'static str, rules: &str) -> Self {
        let (redis, app) = (Redis::start(), TcpListener::bind("127.0.0.1:0").unwrap());
        app.set_nonblocking(true).unwrap();
        let replicas = [(); 2].map(|()| {
            Weir::serve(rules)
                .store(&redis.url())
                .flag("--store-timeout", "20s")
                .start()
        });
        Self {
            recipe,
            app,
            replicas,
            _redis: redis,
        }
    }

    fn envoy(&self, edit: impl Fn(&str) -> String) -> Config {
        Envoy::in_front_of(&self.replicas.each_ref().map(|weir| &*weir.grpc))
            .upstream(&self.app.local_addr().unwrap().to_string())
            .route("route: { cluster: app, timeout: 0s }")
            .manager(block(self.recipe, "Envoy: HTTP connection manager").unwrap())
            .filter(&edit(
                block(self.recipe, "Envoy: rate limit filter").unwrap(),
            ))
    }

    /// Sends requests at once, all with the same id, and waits until each is denied or has reached the application.
    fn burst(&self, envoy: &Envoy, count: usize) -> Burst {
        let open = |_| {
            let mut client =
                TcpStream::connect(envoy.url("").trim_start_matches("http://")).unwrap();
            client
                .write_all(b"GET / HTTP/1.1\r\nhost: a\r\nx-api-key: ann\r\nx-user: ann\r\nx-request-id: mine\r\n\r\n")
                .unwrap();
            client.set_nonblocking(true).unwrap();
            client
        };
        let mut burst = Burst {
            clients: (0..count).map(open).collect(),
            served: Vec::new(),
            waits: Vec::new(),
        };
        eventually("each request is denied or served", || {
            for (socket, _) in std::iter::from_fn(|| self.app.accept().ok()) {
                assert!(
                    !head(&socket).contains(&"x-request-id: mine".into()),
                    "the client chose its id"
                );
                burst.served.push(socket);
            }
            for client in burst
                .clients
                .extract_if(.., |client| client.peek(&mut [0]).is_ok())
            {
                let head = head(&client);
                assert!(head[0].contains("429"), "{head:?}");
                burst.waits.push(
                    head.iter()
                        .find_map(|line| line.strip_prefix("retry-after: ")?.parse().ok())
                        .unwrap(),
                );
            }
            burst.served.len() + burst.waits.len() == count
        });
        burst
    }

    fn total(&self, metric: &str, labels: &[(&str, &str)]) -> usize {
        self.replicas
            .iter()
            .map(|weir| weir.metric(metric, labels))
            .sum::<f64>() as usize
    }

    fn wait_for_settles(&self, count: usize) {
        eventually("Envoy has settled", || {
            self.total("weir_settles_total", &[]) == count
        });
    }

    fn usage(&self, domain: &str, key: &str) -> Value {
        let subject = json!({ "domain": domain, "entries": [{ "key": key, "value": "ann" }], "cost": 0, "dry_run": true });
        http::send(http::build("POST", &self.replicas[0].http_url("/check")).json(&subject)).json()
    }
}

impl Burst {
    /// Ends every request with this status line, headers and body.
    fn answer(self, status: &str, headers: &str, body: &str) {
        for mut socket in self.served {
            let length = body.len();
            write!(socket, "HTTP/1.1 {status}\r\n{headers}connection: close\r\ncontent-length: {length}\r\n\r\n{body}")
                .unwrap();
        }
        for client in &self.clients {
            assert!(head(client)[0].contains(status));
        }
    }
}

fn fifty_requests_spend_their_real_cost(site: &Site, envoy: &Envoy, headers: &str, body: &str) {
    let used = || {
        site.usage("llm", "api_key")["requests_in_window"]
            .as_u64()
            .unwrap()
    };
    let burst = site.burst(envoy, 50);
    assert_eq!((burst.served.len(), used()), (10, 10_000));
    burst.answer("200 OK", headers, body);
    site.wait_for_settles(10);
    assert_eq!(
        (
            used(),
            site.total("weir_settles_total", &[("hold", "found")])
        ),
        (3500, 10)
    );
    assert!(
        site.replicas
            .iter()
            .all(|weir| weir.metric("weir_decisions_total", &[]) > 0.0)
    );

    // A client that leaves pays its estimate. A cached denial may outlast the settles by a second.
    let mut served = Vec::new();
    eventually("the budget has room again", || {
        served = site.burst(envoy, 1).served;
        !served.is_empty()
    });
    assert_eq!(head(&served[0]), [""; 0], "Envoy hangs up");
    assert_eq!(used(), 4500);
}

#[test]
fn parallel_requests_cannot_overspend_a_budget() {
    let site = Site::new(ESTIMATES, rules(ESTIMATES));
    fifty_requests_spend_their_real_cost(
        &site,
        &site.envoy(str::to_owned).start(),
        "x-total-tokens: 350\r\n",
        "",
    );
}

#[test]
fn a_streamed_reply_is_charged_what_its_last_event_says() {
    let site = Site::new(ESTIMATES, rules(ESTIMATES));
    let envoy = site
        .envoy(|filter| filter.replace("%RESP(x-total-tokens)%", "%DYNAMIC_METADATA(llm:tokens)%"));
    let envoy = envoy
        .first_filter(block(ESTIMATES, "Envoy: the first HTTP filter").unwrap())
        .start();
    let events = "data: {\"text\": \"hi\"}\n\ndata: {\"usage\": {\"total_tokens\": 350}}\n\ndata: [DONE]\n\n";
    fifty_requests_spend_their_real_cost(
        &site,
        &envoy,
        "content-type: text/event-stream\r\n",
        events,
    );
}

#[test]
fn the_application_never_sees_a_sixth_request() {
    let site = Site::new(IN_FLIGHT, rules(IN_FLIGHT));
    let envoy = site.envoy(str::to_owned).start();
    let mut first = site.burst(&envoy, 20);
    assert_eq!((first.served.len(), &first.waits[..]), (5, &[1; 15][..]));
    // Envoy settles the denied requests too, which frees nothing, although the client gave them all one id.
    site.wait_for_settles(15);
    assert_eq!(site.burst(&envoy, 5).served.len(), 0);

    first.clients.truncate(3);
    site.wait_for_settles(22);
    let second = site.burst(&envoy, 5);
    assert_eq!(second.served.len(), 2);
    second.answer("200 OK", "", "");
    site.wait_for_settles(27);
    assert_eq!(site.usage("api", "api_key")["requests_in_window"], 3);
    assert!(
        site.replicas
            .iter()
            .all(|weir| !weir.logs().contains("WARN"))
    );
}

#[test]
fn the_slots_of_a_killed_envoy_lapse() {
    let site = Site::new(IN_FLIGHT, &rules(IN_FLIGHT).replace("2m", "3s"));
    let [killed, other] = [(); 2].map(|()| site.envoy(str::to_owned).start());
    let (started, open) = (Instant::now(), site.burst(&killed, 5));
    assert_eq!(open.served.len(), 5);
    drop(killed);
    eventually("a slot lapses", || !site.burst(&other, 1).served.is_empty());
    assert!(started.elapsed() >= Duration::from_secs(3));
}

#[test]
fn only_failed_logins_count_and_lockouts_grow() {
    let site = Site::new(FAILED_LOGINS, rules(FAILED_LOGINS));
    let envoy = site.envoy(str::to_owned).start();
    for round in 1..=3 {
        let successes = site.burst(&envoy, 4);
        assert_eq!(successes.served.len(), 4);
        successes.answer("200 OK", "", "");
        site.wait_for_settles(4 * round);
    }
    assert_eq!(site.usage("auth", "user")["requests_in_window"], 0);

    let guesses = site.burst(&envoy, 30);
    assert_eq!(guesses.served.len(), 5);
    guesses.answer("401 Unauthorized", "", "");
    site.wait_for_settles(42);
    let usage = site.usage("auth", "user");
    assert_eq!(
        (&usage["requests_in_window"], &usage["locked_out"]),
        (&json!(5), &json!(true))
    );
    assert_eq!(site.total("weir_lockouts_total", &[]), 1);

    // The same in a shorter time. The limit outlasts the first lockout, so the next attempt is a violation again.
    let site = Site::new(FAILED_LOGINS, &rules(FAILED_LOGINS).replace("[1m,", "[1s,"));
    let envoy = site.envoy(str::to_owned).start();
    site.burst(&envoy, 6).answer("401 Unauthorized", "", "");
    eventually("the second lockout starts", || {
        site.burst(&envoy, 1).waits.iter().any(|&wait| wait > 60)
    });
    assert!((500..=600).contains(&site.burst(&envoy, 1).waits[0]));
}
