//! The recipes that ask twice for one request, through a real Envoy and two replicas on real Redis.
//!
//! The tests play the clients and the application over plain sockets, so they decide when and how
//! each request ends.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{
    ASKING_TWICE, BUDGET, ESTIMATES, FAILED_LOGINS, IN_FLIGHT, block, rules, with_two_filters,
};
use crate::servers::{Cluster, Redis};
use crate::support::envoy::{Config, Envoy};
use crate::support::http;
use crate::support::wait::{TEST_TIMEOUT, eventually};
use crate::support::weir::{Launch, Weir};

/// What the LLM recipe charges before a request starts.
const ESTIMATE: u64 = 1000;
const REMOVE_HEADERS: &str = "request_headers_to_remove: [x-api-key, x-user, x-request-id]";

/// One recipe's replicas, and the application behind its Envoy.
struct Site {
    recipe: &'static str,
    app: TcpListener,
    replicas: [Weir; 2],
    /// What the clients send.
    request_line: &'static str,
}

/// What became of some parallel requests.
struct Burst {
    /// The clients' ends of the requests that reached the application, in no order.
    clients: Vec<TcpStream>,
    /// The application's ends of those requests, in no order.
    served: Vec<TcpStream>,
    /// The lines of those requests, as the application got them.
    received: Vec<String>,
    /// The `retry-after` of each 429.
    waits: Vec<u64>,
}

/// Reads the lines of a request or a response, up to its body.
fn head(socket: &TcpStream) -> Vec<String> {
    socket.set_nonblocking(false).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    BufReader::new(socket)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect()
}

/// The LLM recipe's rules, with a budget that no test here can spend.
fn large_budget() -> String {
    rules(ESTIMATES).replace("unit: 10000,", "unit: 1000000,")
}

impl Site {
    fn new(recipe: &'static str, rules: &str, redis: &Redis) -> Self {
        Self::of_replicas(recipe, || Weir::serve(rules).store(&redis.url()))
    }

    fn of_replicas(recipe: &'static str, replica: impl Fn() -> Launch) -> Self {
        let app = TcpListener::bind("127.0.0.1:0").unwrap();
        app.set_nonblocking(true).unwrap();
        Self {
            recipe,
            app,
            replicas: [replica().start(), replica().start()],
            request_line: "POST /login",
        }
    }

    /// Envoy, as the recipe has it.
    fn envoy(&self) -> Config {
        self.edited_envoy(str::to_owned)
    }

    /// `edit` changes the fields that the recipe gives each of its two rate limit filters.
    fn edited_envoy(&self, edit: impl Fn(&str) -> String) -> Config {
        let config = Envoy::in_front_of(&self.replicas.each_ref().map(|weir| &*weir.grpc))
            .upstream(&self.app.local_addr().unwrap().to_string())
            .route("route: { cluster: app, timeout: 0s }");
        with_two_filters(config, self.recipe, edit)
    }

    /// Sends a request from Ann, who always tries to choose its id.
    fn send(&self, envoy: &Envoy) -> TcpStream {
        let request = format!(
            "{} HTTP/1.1\r\nhost: a\r\ncontent-length: 0\r\n\
             x-api-key: ann\r\nx-user: ann\r\nx-request-id: mine\r\n\r\n",
            self.request_line
        );
        let mut client = TcpStream::connect(envoy.url("").trim_start_matches("http://")).unwrap();
        client.write_all(request.as_bytes()).unwrap();
        client.set_nonblocking(true).unwrap();
        client
    }

    /// Sends requests at once, and waits until each is denied or has reached the application.
    fn burst(&self, envoy: &Envoy, count: usize) -> Burst {
        let mut burst = Burst {
            clients: (0..count).map(|_| self.send(envoy)).collect(),
            served: Vec::new(),
            received: Vec::new(),
            waits: Vec::new(),
        };
        eventually("each request is denied or served", || {
            while let Ok((socket, _)) = self.app.accept() {
                burst.received.extend(head(&socket));
                burst.served.push(socket);
            }
            let is_answered = |client: &mut TcpStream| client.peek(&mut [0]).is_ok();
            for client in burst.clients.extract_if(.., is_answered) {
                let head = head(&client);
                assert!(head[0].contains("429"), "{head:?}");
                let wait = head
                    .iter()
                    .find_map(|line| line.strip_prefix("retry-after: "));
                burst.waits.push(wait.unwrap().parse().unwrap());
            }
            burst.served.len() + burst.waits.len() == count
        });
        assert!(!burst.saw("x-request-id: mine"), "the client chose its id");
        burst
    }

    /// A burst that must reach the application whole.
    #[track_caller]
    fn admitted(&self, envoy: &Envoy, count: usize) -> Burst {
        let burst = self.burst(envoy, count);
        assert_eq!(burst.served.len(), count, "some requests were denied");
        burst
    }

    /// Has 100 clients hang up, each `delay` of its number after it has sent its request. Returns
    /// how many of their requests Envoy had passed on by then.
    fn hang_up(&self, envoy: &Envoy, delay: impl Fn(u64) -> Duration) -> u64 {
        let passed_on = || envoy.stat("cluster.app.upstream_rq_total");
        let closed = || envoy.stat("http.front.downstream_cx_destroy");
        let passed_on_before = passed_on();
        // Earlier clients may still be closing.
        eventually("Envoy has no client", || {
            envoy.stat("http.front.downstream_cx_active") == 0
        });
        let closed_before = closed();
        for number in 0..100 {
            let client = self.send(envoy);
            sleep(delay(number));
            drop(client);
        }
        // A connection that Envoy opened for one of them must not carry a later request.
        eventually("Envoy has let them all go", || {
            while self.app.accept().is_ok() {}
            closed() == closed_before + 100 && envoy.stat("cluster.app.upstream_cx_active") == 0
        });
        passed_on() - passed_on_before
    }

    /// The sum of a metric over the replicas.
    fn total(&self, metric: &str, labels: &[(&str, &str)]) -> usize {
        let each = self.replicas.iter().map(|weir| weir.metric(metric, labels));
        each.sum::<f64>() as usize
    }

    #[track_caller]
    fn wait_for_settles(&self, count: usize) {
        eventually("Envoy has settled", || {
            self.total("weir_settles_total", &[]) == count
        });
    }

    /// The recipe's domain, and the entries by which it counts Ann.
    fn subject(&self) -> Value {
        let entry = |key, value| json!({ "key": key, "value": value });
        let (domain, entries) = match self.recipe {
            IN_FLIGHT => ("api", vec![entry("api_key", "ann")]),
            FAILED_LOGINS => ("auth", vec![entry("action", "login"), entry("user", "ann")]),
            _ if self.request_line.contains("/v1/chat") => (
                "llm",
                vec![entry("path", "/v1/chat"), entry("api_key", "ann")],
            ),
            _ => ("llm", vec![entry("api_key", "ann")]),
        };
        json!({ "domain": domain, "entries": entries })
    }

    fn usage(&self) -> Value {
        let mut check = self.subject();
        check["cost"] = json!(0);
        check["dry_run"] = json!(true);
        http::send(http::build("POST", &self.replicas[0].http_url("/check")).json(&check)).json()
    }

    /// Ann's count: her tokens, her slots or her failed logins.
    fn used(&self) -> u64 {
        self.usage()["requests_in_window"].as_u64().unwrap()
    }

    /// Waits until no call is open, nothing is owed to the store, and Ann's count stays at
    /// `expected`.
    #[track_caller]
    fn assert_ends_at(&self, envoy: &Envoy, expected: u64) {
        let start = Instant::now();
        // A count may pass through the right value on its way to a wrong one.
        let mut right_in_a_row = 0;
        while right_in_a_row < 10 {
            let is_idle = envoy.stat("cluster.ratelimit.upstream_rq_active") == 0
                && self.total("weir_write_back_keys", &[]) == 0;
            let used = self.used();
            if is_idle && used == expected {
                right_in_a_row += 1;
            } else {
                right_in_a_row = 0;
            }
            assert!(
                start.elapsed() < TEST_TIMEOUT,
                "the count is {used}, not {expected}"
            );
            sleep(Duration::from_millis(20));
        }
    }
}

impl Burst {
    /// Whether the application got a line that starts with this text.
    fn saw(&self, start: &str) -> bool {
        self.received.iter().any(|line| line.starts_with(start))
    }

    /// Ends every request with this status line, headers and body.
    fn answer(self, status: &str, headers: &str, body: &str) {
        let length = body.len();
        let response = format!(
            "HTTP/1.1 {status}\r\n{headers}connection: close\r\n\
             content-length: {length}\r\n\r\n{body}"
        );
        for mut socket in self.served {
            socket.write_all(response.as_bytes()).unwrap();
        }
        for client in &self.clients {
            assert!(head(client)[0].contains(status));
        }
    }

    /// Ends every request well, at this real cost.
    fn cost(self, tokens: u64) {
        self.answer("200 OK", &format!("x-total-tokens: {tokens}\r\n"), "");
    }

    /// The application dies before it has answered.
    fn crash(self) {
        drop(self.served);
        for client in &self.clients {
            assert!(head(client)[0].contains("503"));
        }
    }

    /// The application dies halfway through each response.
    fn crash_midway(self) {
        for mut socket in &self.served {
            socket
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\nhalf")
                .unwrap();
        }
        for client in &self.clients {
            assert!(head(client)[0].contains("200"));
        }
        drop(self.served);
        // Leaving before Envoy ends the response would make this a hang-up.
        for mut client in &self.clients {
            _ = std::io::copy(&mut client, &mut std::io::sink());
        }
    }

    /// The clients leave while the application works, and Envoy hangs up on it in turn.
    fn hang_up(self) {
        drop(self.clients);
        for socket in &self.served {
            assert!(head(socket).is_empty());
        }
    }
}

/// Delays of 0 to 5 ms, which span Envoy's first call.
fn at_any_moment(number: u64) -> Duration {
    Duration::from_micros(50 * number)
}

fn fifty_requests_spend_their_real_cost(site: &Site, envoy: &Envoy, headers: &str, body: &str) {
    let burst = site.burst(envoy, 50);
    assert_eq!((burst.served.len(), site.used()), (10, 10_000));
    burst.answer("200 OK", headers, body);
    site.wait_for_settles(50);
    site.assert_ends_at(envoy, 3500);
    assert_eq!(site.total("weir_settles_total", &[("hold", "found")]), 10);
    for weir in &site.replicas {
        assert!(weir.metric("weir_decisions_total", &[]) > 0.0);
    }

    // A client that leaves pays its estimate. A cached denial may outlast the settles by a second.
    let mut sent = 50;
    eventually("the budget admits a request again", || {
        let burst = site.burst(envoy, 1);
        let is_served = burst.waits.is_empty();
        burst.hang_up();
        sent += 1;
        is_served
    });
    site.wait_for_settles(sent);
    site.assert_ends_at(envoy, 4500);

    site.admitted(envoy, 1)
        .answer("503 Service Unavailable", headers, body);
    site.wait_for_settles(sent + 1);
    site.assert_ends_at(envoy, 4500);
}

#[test]
fn parallel_requests_cannot_overspend_a_budget() {
    let redis = Redis::start();
    let site = Site::new(ESTIMATES, rules(ESTIMATES), &redis);
    let envoy = site.envoy().start();
    fifty_requests_spend_their_real_cost(&site, &envoy, "x-total-tokens: 350\r\n", "");
}

#[test]
fn a_streamed_reply_is_charged_what_its_last_event_says() {
    let redis = Redis::start();
    let site = Site::new(ESTIMATES, rules(ESTIMATES), &redis);
    let envoy = site.edited_envoy(|filter| {
        let last_line = block(ESTIMATES, "Envoy: the last line of the format").unwrap();
        let Some((start, _)) = filter.split_once("'x-total-tokens' in") else {
            return filter.to_owned();
        };
        format!("{start}{last_line}")
    });
    let envoy = envoy
        .first_filter(block(ESTIMATES, "Envoy: the first HTTP filter").unwrap())
        .start();
    let events = "data: {\"text\": \"hi\"}\n\n\
                  data: {\"usage\": {\"total_tokens\": 350}}\n\n\
                  data: [DONE]\n\n";
    let headers = "content-type: text/event-stream\r\n";
    fifty_requests_spend_their_real_cost(&site, &envoy, headers, events);
}

/// otari 128
#[test]
fn a_failed_request_costs_no_tokens() {
    let redis = Redis::start();
    let site = Site::new(ESTIMATES, rules(ESTIMATES), &redis);
    let envoy = site.envoy().start();
    for _ in 0..10 {
        site.admitted(&envoy, 1)
            .answer("503 Service Unavailable", "", "");
    }
    site.assert_ends_at(&envoy, 0);

    site.admitted(&envoy, 2).crash();
    site.assert_ends_at(&envoy, 0);
    site.admitted(&envoy, 2).crash_midway();
    site.assert_ends_at(&envoy, 0);

    // A success that does not say what it cost pays the estimate.
    site.admitted(&envoy, 1).answer("200 OK", "", "");
    site.wait_for_settles(15);
    site.assert_ends_at(&envoy, ESTIMATE);
}

#[test]
fn a_client_that_hangs_up_pays_only_if_its_request_was_passed_on() {
    let redis = Redis::start();
    let site = Site::new(ESTIMATES, &large_budget(), &redis);
    let envoy = site.envoy().start();
    let passed_on = site.hang_up(&envoy, |_| Duration::ZERO) + site.hang_up(&envoy, at_any_moment);
    site.assert_ends_at(&envoy, passed_on * ESTIMATE);
}

#[test]
fn a_budget_is_settled_though_the_route_removes_the_key() {
    for (recipe, while_open) in [(ESTIMATES, 3 * ESTIMATE), (BUDGET, 0)] {
        let redis = Redis::start();
        let site = Site::new(recipe, rules(recipe), &redis);
        let envoy = site.envoy().route(REMOVE_HEADERS).start();
        let burst = site.admitted(&envoy, 3);
        assert!(!burst.saw("x-api-key"));
        assert_eq!(site.used(), while_open);
        burst.cost(350);
        site.assert_ends_at(&envoy, 1050);

        site.admitted(&envoy, 1)
            .answer("500 Internal Server Error", "x-total-tokens: 9\r\n", "");
        site.assert_ends_at(&envoy, 1050);
    }
}

#[test]
fn a_budget_is_settled_though_the_route_rewrites_the_path() {
    let redis = Redis::start();
    let by_path = rules(ESTIMATES).replace(
        "descriptors:\n",
        "descriptors:\n- key: path\n  value: /v1/chat\n  descriptors:\n",
    );
    let site = Site {
        request_line: "POST /v1/chat",
        ..Site::new(ESTIMATES, &by_path, &redis)
    };
    let action = block(ASKING_TWICE, "Envoy: an action for the path").unwrap();
    let action = action.trim_end().replace('\n', "\n      ");
    let envoy = site
        .edited_envoy(|filter| filter.replace("- actions:", &format!("- actions:\n      {action}")))
        .route("route: { cluster: app, timeout: 0s, prefix_rewrite: /internal/ }")
        .start();
    let burst = site.admitted(&envoy, 3);
    assert!(burst.saw("POST /internal/v1/chat"));
    assert_eq!(site.used(), 3 * ESTIMATE);
    burst.cost(350);
    site.assert_ends_at(&envoy, 1050);
}

#[test]
fn keys_that_envoy_cannot_copy_share_one_limit() {
    let redis = Redis::start();
    let site = Site::new(
        IN_FLIGHT,
        &rules(IN_FLIGHT).replace("concurrent: 5", "concurrent: 0"),
        &redis,
    );
    let envoy = site.envoy().start();
    assert_eq!(envoy.get("/", &[]).status, 429);
    for key in ["", &"k".repeat(9000)] {
        assert_eq!(envoy.get("/", &[("x-api-key", key)]).status, 429);
    }
}

/// A block, hang-ups and an outage, each between a hold and its settle.
#[test]
fn on_a_cluster_the_count_ends_at_the_sum_of_the_real_costs() {
    let cluster = Cluster::start(3, 0);
    cluster.disable_failure_detection();
    let site = Site::of_replicas(ESTIMATES, || {
        Weir::serve(&large_budget())
            .store(&cluster.url())
            .flag("--store-timeout", "2s")
            .flag("--replicas", "2")
    });
    let envoy = site.envoy().route(REMOVE_HEADERS).start();
    let all_healthy = |is_ok: bool| {
        site.replicas
            .iter()
            .all(|weir| (weir.get("/health").json()["status"] == "ok") == is_ok)
    };
    eventually("the replicas reach the cluster", || all_healthy(true));

    site.admitted(&envoy, 4).cost(350);
    site.admitted(&envoy, 3)
        .answer("503 Service Unavailable", "", "");
    let mut sum = 4 * 350;
    site.assert_ends_at(&envoy, sum);

    // The real cost of a request that its client abandons is never known, so the estimate stands.
    sum += ESTIMATE * site.hang_up(&envoy, at_any_moment);
    site.admitted(&envoy, 2).hang_up();
    sum += 2 * ESTIMATE;
    site.assert_ends_at(&envoy, sum);

    let open = site.admitted(&envoy, 2);
    let mut block = site.subject();
    block["limit"] = json!(0);
    block["window_seconds"] = json!(60);
    let config = site.replicas[0].admin_url("/config");
    assert_eq!(
        http::send(http::build("POST", &config).json(&block)).status,
        200
    );
    let all_list = |blocks: bool| {
        site.replicas
            .iter()
            .all(|weir| http::get(&weir.admin_url("/config")).body.contains("ann") == blocks)
    };
    eventually("both replicas have the block", || all_list(true));
    assert_eq!(site.burst(&envoy, 4).waits.len(), 4);
    open.cost(3000);
    sum += 2 * 3000;
    eventually("Envoy has settled", || {
        envoy.stat("cluster.ratelimit.upstream_rq_active") == 0
    });
    let unblock = format!("{config}?domain=llm&key=api_key&value=ann");
    assert_eq!(http::send(http::build("DELETE", &unblock)).status, 200);
    eventually("both replicas have lifted the block", || all_list(false));
    site.assert_ends_at(&envoy, sum);

    let held_before = site.admitted(&envoy, 3);
    for node in &cluster.nodes {
        node.process.freeze();
    }
    // These calls reach Redis's sockets, and run when it thaws, long after weir gave up on them.
    let held_in_doubt = site.admitted(&envoy, 3);
    held_before.cost(120);
    held_in_doubt.cost(80);
    eventually("the replicas miss the cluster", || all_healthy(false));
    site.admitted(&envoy, 3).cost(45);
    site.admitted(&envoy, 2)
        .answer("503 Service Unavailable", "", "");
    sum += ESTIMATE * site.hang_up(&envoy, at_any_moment);
    let settled_after = site.admitted(&envoy, 3);
    for node in &cluster.nodes {
        node.process.thaw();
    }
    eventually("the replicas reach the cluster again", || all_healthy(true));
    settled_after.cost(7);
    sum += 3 * (120 + 80 + 45 + 7);
    site.assert_ends_at(&envoy, sum);

    // New replicas remember nothing, so they read what the cluster really has.
    let Site { mut replicas, .. } = site;
    for weir in &mut replicas {
        weir.signal(nix::sys::signal::Signal::SIGTERM);
    }
    drop(envoy);
    for weir in &mut replicas {
        assert!(weir.wait().success());
    }
    let fresh = Site::of_replicas(ESTIMATES, || {
        Weir::serve(&large_budget()).store(&cluster.url())
    });
    assert_eq!(fresh.used(), sum);
}

#[test]
fn the_application_never_sees_a_sixth_request() {
    let redis = Redis::start();
    let site = Site::new(IN_FLIGHT, rules(IN_FLIGHT), &redis);
    let envoy = site.envoy().start();
    let mut first = site.burst(&envoy, 20);
    assert_eq!((first.served.len(), &first.waits[..]), (5, &[1; 15][..]));
    // Envoy settles the denied requests too. That frees nothing, although the client gave all its
    // requests one id.
    site.wait_for_settles(15);
    assert_eq!(site.burst(&envoy, 5).served.len(), 0);

    first.clients.truncate(3);
    site.wait_for_settles(22);
    let second = site.burst(&envoy, 5);
    assert_eq!(second.served.len(), 2);
    second.answer("200 OK", "", "");
    site.wait_for_settles(27);
    assert_eq!(site.used(), 3);
    for weir in &site.replicas {
        assert!(!weir.logs().contains("WARN"));
    }
}

/// litellm 28160
#[test]
fn clients_that_hang_up_leak_no_slot() {
    let redis = Redis::start();
    // Enough slots that each leak shows, and none that lapses during the test.
    let rules = rules(IN_FLIGHT).replace(
        "concurrent: 5, max_hold: 2m",
        "concurrent: 500, max_hold: 1h",
    );
    let site = Site::new(IN_FLIGHT, &rules, &redis);
    let envoy = site.envoy().start();
    let open = site.admitted(&envoy, 2);
    assert_eq!(site.used(), 2);
    open.hang_up();

    site.hang_up(&envoy, |_| Duration::ZERO);
    site.assert_ends_at(&envoy, 0);
    site.hang_up(&envoy, at_any_moment);
    site.assert_ends_at(&envoy, 0);

    // Each hold now waits in Redis's socket while its client leaves, and runs afterwards.
    redis.process.freeze();
    assert_eq!(site.hang_up(&envoy, at_any_moment), 0);
    redis.process.thaw();
    site.assert_ends_at(&envoy, 0);
}

#[test]
fn slots_are_freed_though_the_route_removes_the_key_and_the_upstream_fails() {
    let redis = Redis::start();
    let site = Site::new(IN_FLIGHT, rules(IN_FLIGHT), &redis);
    let envoy = site.envoy().route(REMOVE_HEADERS).start();
    let burst = site.admitted(&envoy, 5);
    assert!(!burst.saw("x-api-key"));
    assert_eq!(site.used(), 5);
    burst.crash();
    site.assert_ends_at(&envoy, 0);
}

#[test]
fn the_slots_of_a_killed_envoy_lapse() {
    let redis = Redis::start();
    let site = Site::new(IN_FLIGHT, &rules(IN_FLIGHT).replace("2m", "3s"), &redis);
    let killed = site.envoy().start();
    let other = site.envoy().start();
    let started = Instant::now();
    let _open = site.admitted(&killed, 5);
    drop(killed);
    eventually("a slot lapses", || !site.burst(&other, 1).served.is_empty());
    assert!(started.elapsed() >= Duration::from_secs(3));
}

const LOGGED_IN: &str = "x-login: ok\r\n";

#[test]
fn only_failed_logins_count_and_lockouts_grow() {
    let redis = Redis::start();
    let site = Site::new(FAILED_LOGINS, rules(FAILED_LOGINS), &redis);
    let envoy = site.envoy().start();
    for round in 1..=3 {
        site.admitted(&envoy, 4).answer("200 OK", LOGGED_IN, "");
        site.wait_for_settles(4 * round);
        site.assert_ends_at(&envoy, 0);
    }

    let guesses = site.burst(&envoy, 30);
    assert_eq!(guesses.served.len(), 5);
    guesses.answer("401 Unauthorized", "", "");
    site.assert_ends_at(&envoy, 5);
    assert_eq!(site.usage()["locked_out"], true);
    assert_eq!(site.total("weir_lockouts_total", &[]), 1);

    // The same in a shorter time. The limit outlasts the first lockout, so the next attempt is a
    // violation again.
    let redis = Redis::start();
    let site = Site::new(
        FAILED_LOGINS,
        &rules(FAILED_LOGINS).replace("[1m,", "[1s,"),
        &redis,
    );
    let envoy = site.envoy().start();
    site.burst(&envoy, 6).answer("401 Unauthorized", "", "");
    eventually("the second lockout starts", || {
        site.burst(&envoy, 1).waits.iter().any(|&wait| wait > 60)
    });
    assert!((500..=600).contains(&site.burst(&envoy, 1).waits[0]));
}

#[test]
fn only_a_confirmed_login_clears_the_failures() {
    let redis = Redis::start();
    let rules = rules(FAILED_LOGINS)
        .replace("unit: minute", "unit: day")
        .replace("unit: 5", "unit: 500");
    let mut site = Site::new(FAILED_LOGINS, &rules, &redis);
    let envoy = site
        .envoy()
        .route(REMOVE_HEADERS)
        .route("route: { cluster: app, timeout: 0s, prefix_rewrite: /internal/ }")
        .start();
    let statuses = [
        "401 Unauthorized",
        "200 OK",
        "302 Found",
        "429 Too Many Requests",
        "503 Service Unavailable",
    ];
    for status in statuses {
        site.admitted(&envoy, 1).answer(status, "", "");
    }
    site.admitted(&envoy, 1).crash();
    site.admitted(&envoy, 1).hang_up();
    site.assert_ends_at(&envoy, 7);

    // The login page itself is no attempt.
    site.request_line = "GET /login";
    site.admitted(&envoy, 1).answer("200 OK", "", "");
    site.assert_ends_at(&envoy, 7);

    // Each guess that reaches the application counts, however soon its client leaves.
    site.request_line = "POST /login";
    let guesses = site.hang_up(&envoy, at_any_moment);
    assert!(site.used() >= 7 + guesses);

    site.admitted(&envoy, 1).answer("200 OK", LOGGED_IN, "");
    site.assert_ends_at(&envoy, 0);
}
