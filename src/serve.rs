//! `weir serve`: starts the parts in order, waits for a signal, and stops them in order.
//!
//! Workers answer calls. The main thread accepts connections and serves the admin listener. Parsing
//! rules and rendering metrics happen on other threads.

mod connections;
mod loss_risks;
mod overrides;
mod signals;

use std::sync::Arc;

use futures_util::future::{join, join_all};
use tokio::time::timeout;

use crate::admin::Admin;
use crate::config::{Config, ListenerSettings};
use crate::context::Context;
use crate::go_compat::prometheus::Exporter;
use crate::go_compat::statsd::Statsd;
use crate::health::Health;
use crate::listen::Listener;
use crate::net::tls::ServerTls;
use crate::replicas::{Replicas, count_lapsed_holds};
use crate::rule_source::RuleSource;
use crate::runtime::{Engine, STARTUP_WAIT, Worker, WorkerThread};
use crate::store::sets::Sets;
use crate::store::{Clock, MemoryStore, StoreUrl};
use crate::telemetry::traces::Traces;
use crate::telemetry::unmatched::UnmatchedLog;
use crate::telemetry::webhooks::Webhooks;
use crate::{admin, console, go_compat, http_api, rls};
use connections::{Connections, Destination, GrpcOptions, Protocol};
use signals::{Signal, Signals};

/// Why the service could not start, in words for whoever started it.
pub(crate) type StartError = tower::BoxError;

/// Serves until a signal says to stop.
pub(crate) fn run(config: Config) -> Result<(), StartError> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(config));
    runtime.shutdown_background();
    result
}

async fn serve(config: Config) -> Result<(), StartError> {
    let mut signals = Signals::new()?;
    let traces = Traces::start(&config.traces)
        .map_err(|error| format!("cannot export traces: {error}"))?
        .map(Arc::new);

    let has_admin_routes = config.admin.serves_own_routes();
    let is_listable = has_admin_routes && matches!(config.store.url, StoreUrl::Memory);
    let memory = MemoryStore::new(config.store.max_keys, Clock::default());
    let memory = Arc::new(memory.listable(is_listable));
    let mut behaviour = config.counting.behaviour(config.store.timeout)?;
    behaviour.track_busiest = has_admin_routes;
    let engine = Engine::new(behaviour, memory.clone());
    let tls = ListenerTls::load(&config.listeners)?;
    let webhooks = Webhooks::start(&config.events, &engine)?;

    let mut threads = Vec::new();
    let mut workers = Vec::new();
    for index in 0..config.workers {
        let thread = WorkerThread::start(index)?;
        workers.push(thread.enter(|| new_worker(&config, &engine, &memory))?);
        threads.push(thread);
    }
    let handles = threads.iter().map(WorkerThread::handle).collect();
    let health = Health::new(config.health, workers.clone(), handles);
    let rules = RuleSource::start(&config, &workers[0], &health)?;
    let statsd = Statsd::start(engine.metrics().clone(), &config.go_stats)?;
    if config.rules.wait_for_first {
        tokio::select! {
            () = rules.loaded.cancelled() => {}
            _ = until_stopped(&mut signals, &rules) => return Ok(()),
        }
    }

    let sets = Sets::open(&overrides::patient_store(&config))?;
    let replicas = Replicas::start(engine.clone(), sets, config.counting.replicas);
    count_lapsed_holds(engine.clone(), replicas.clone())?;
    if engine.behaviour().track_busiest {
        crate::admin::announce_denials(&replicas, engine.clone());
    }

    // weir starts even if the store is down, but first gives it a moment to connect.
    let connected = join_all(workers.iter().map(|worker| worker.started()));
    let connected = timeout(STARTUP_WAIT, join(connected, replicas.first_poll()));
    let override_store = tokio::join!(overrides::start(&config, &workers[0]), connected).0?;
    let unread = {
        let override_store = override_store.clone();
        let replicas = replicas.clone();
        move || match override_store.sync_error() {
            Some(_) => Some("the overrides have not been read yet; the log has the cause"),
            None if replicas.is_read() => None,
            None => {
                Some("the replicas and the earlier rules have not been read; the log has the cause")
            }
        }
    };
    health.clone().become_ready(unread).await;
    if config.health.needs_store {
        tokio::spawn(health.clone().follow_store());
    }

    tokio::spawn(loss_risks::watch(workers[0].clone()));

    let unmatched = UnmatchedLog::start(engine.clone())?;
    let context = |worker: &Arc<Worker>| Context {
        worker: worker.clone(),
        health: health.clone(),
        traces: traces.clone(),
        unmatched: unmatched.clone(),
        ietf_headers: config.replies.ietf_headers,
    };
    let contexts: Vec<_> = workers.iter().map(context).collect();
    let admin = Admin {
        context: contexts[0].clone(),
        overrides: override_store,
        replicas: replicas.clone(),
        store: overrides::lazy_store(&config, &memory, engine.behaviour().keys.clone()),
    };
    tokio::spawn(crate::admin::overrides::dating::date_top_ups(admin.clone()));
    let connections = listen(&config, tls, &threads, &contexts, admin).await?;

    let signal = until_stopped(&mut signals, &rules).await;
    health.start_draining().await;
    if signal == Signal::Terminate {
        let drain = config.listeners.drain;
        tracing::info!(drain = %humantime::format_duration(drain), "draining");
        // A second signal to stop cuts the drain short.
        let stopped_again = async { while signals.next().await == Signal::Reload {} };
        _ = timeout(drain, stopped_again).await;
    }
    connections.close(2 * config.store.timeout).await;
    let drained = join_all(workers.iter().map(|worker| worker.drain()));
    join(drained, replicas.leave()).await;
    if let Some(webhooks) = webhooks {
        webhooks.stop().await;
    }
    if let Some(statsd) = statsd {
        statsd.stop().await;
    }
    if let Some(traces) = traces {
        tokio::task::spawn_blocking(move || traces.flush()).await?;
    }
    tracing::info!("stopped");
    Ok(())
}

/// Reloads the rules at each SIGHUP, until a signal says to stop.
async fn until_stopped(signals: &mut Signals, rules: &RuleSource) -> Signal {
    loop {
        match signals.next().await {
            Signal::Reload => rules.reload(),
            signal => return signal,
        }
    }
}

fn new_worker(
    config: &Config,
    engine: &Arc<Engine>,
    memory: &Arc<MemoryStore>,
) -> Result<Arc<Worker>, StartError> {
    let open =
        |store: &_| crate::store::open(store, memory, Clock::default(), &engine.behaviour().keys);
    Ok(Worker::new(
        engine.clone(),
        open(&config.store)?,
        config.per_second_store.as_ref().map(open).transpose()?,
    ))
}

/// The certificates of each listener that has TLS.
struct ListenerTls {
    grpc: Option<ServerTls>,
    http: Option<ServerTls>,
    admin: Option<ServerTls>,
}

impl ListenerTls {
    fn load(settings: &ListenerSettings) -> Result<Self, StartError> {
        let grpc_files = settings
            .grpc_tls_cert
            .clone()
            .zip(settings.grpc_tls_key.clone());
        let http_files = settings
            .http_tls_cert
            .clone()
            .zip(settings.http_tls_key.clone());
        let admin_files = settings
            .admin_tls_cert
            .clone()
            .zip(settings.admin_tls_key.clone());
        let client_ca = settings.grpc_tls_client_ca.clone();
        let client_sans = settings.grpc_tls_client_san.clone();
        let for_grpc = |(cert, key)| ServerTls::new(cert, key, client_ca, client_sans, "h2");
        let for_http = |(cert, key)| ServerTls::new(cert, key, None, Vec::new(), "http/1.1");
        Ok(Self {
            grpc: grpc_files.map(for_grpc).transpose()?,
            http: http_files.map(for_http).transpose()?,
            admin: admin_files.map(for_http).transpose()?,
        })
    }
}

/// Opens every listener. `contexts` has one item for each of `threads`.
async fn listen(
    config: &Config,
    tls: ListenerTls,
    threads: &[WorkerThread],
    contexts: &[Context],
    for_admin: Admin,
) -> Result<Connections, StartError> {
    let grpc = Listener::bind(&config.listeners.grpc_addr, "--grpc-addr").await?;
    let http = Listener::bind(&config.listeners.http_addr, "--http-addr").await?;
    let admin = Listener::bind(&config.listeners.admin_addr, "--admin-addr").await?;
    let metrics = contexts[0].worker.engine().metrics();
    let grpc = grpc.with_tls(tls.grpc, metrics)?;
    let http = http.with_tls(tls.http, metrics)?;
    let admin = admin.with_tls(tls.admin, metrics)?;
    let admin_routes = admin::router(
        for_admin.clone(),
        console::router(&for_admin),
        console::pages(),
        go_compat::routes::debug_router(&contexts[0], &config.go_stats),
        &config.admin,
        admin.is_local(),
        &http,
    )?;

    let http_tokens = config.listeners.http_token_file.as_deref();
    let http_tokens = http_tokens.map(http_api::read_tokens).transpose()?;
    let mut grpc_destinations = Vec::new();
    let mut http_destinations = Vec::new();
    for (thread, context) in threads.iter().zip(contexts) {
        let services = rls::GrpcService::new(context, &config.replies)?;
        grpc_destinations.push(Destination::new(
            thread.handle(),
            Protocol::Grpc(services, GrpcOptions::new(&config.listeners)),
        ));
        let go_routes = go_compat::routes::http_router(context, &config.replies);
        let routes = http_api::router(context, go_routes, http_tokens.clone());
        http_destinations.push(Destination::new(thread.handle(), Protocol::Http(routes)));
    }
    let connections = Connections::new(metrics)?;
    listen_for_scrapers(config, &contexts[0], &connections).await?;
    tracing::info!(
        grpc = %grpc.address(),
        http = %http.address(),
        admin = %admin.address(),
        workers = threads.len(),
        "listening"
    );
    connections.accept(grpc, grpc_destinations);
    connections.accept(http, http_destinations);
    connections.accept(admin, vec![Destination::here(admin_routes)]);
    Ok(connections)
}

/// Opens the optional listeners that serve only metrics.
async fn listen_for_scrapers(
    config: &Config,
    context: &Context,
    connections: &Connections,
) -> Result<(), StartError> {
    if let Some(address) = &config.listeners.metrics_addr {
        let listener = Listener::bind(address, "--metrics-addr").await?;
        tracing::info!(address = %listener.address(), "serving metrics and health");
        let routes = http_api::observing_router(context);
        connections.accept(listener, vec![Destination::here(routes)]);
    }
    if let Some(address) = &config.go_stats.prometheus_addr {
        let metrics = context.worker.engine().metrics().clone();
        let exporter = Exporter::new(metrics, &config.go_stats)?;
        let listener = Listener::bind(address, "--go-metrics-addr").await?;
        let address = listener.address();
        tracing::info!(%address, "serving the metrics of envoyproxy/ratelimit");
        let path = config.go_stats.prometheus_path.clone();
        let routes = go_compat::routes::metrics_router(exporter, path);
        connections.accept(listener, vec![Destination::here(routes)]);
    }
    Ok(())
}
