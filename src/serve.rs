//! `weir serve`: starts the parts in order, waits for a signal, and stops them in order.
//!
//! Workers answer calls. The main thread accepts connections and serves the admin listener. Parsing
//! rules and rendering metrics happen on other threads.

mod connections;
mod overrides;
mod signals;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::admin::Admin;
use crate::config::Config;
use crate::context::Context;
use crate::go_compat::prometheus::Exporter;
use crate::go_compat::statsd::Statsd;
use crate::health::{Health, HealthNeeds};
use crate::listen::Listener;
use crate::rule_source::RuleSource;
use crate::runtime::{Engine, STARTUP_WAIT, Worker, WorkerThread};
use crate::store::{Clock, MemoryStore, StoreUrl};
use crate::telemetry::exposition;
use crate::telemetry::traces::Traces;
use crate::{admin, console, go_compat, http_api, rls};
use connections::{Connections, Destination, GrpcOptions, Protocol};
use signals::{Signal, Signals};

const STORE_HEALTH_INTERVAL: Duration = Duration::from_millis(200);

/// Why the service could not start, in words for whoever started it.
pub(crate) type StartError = tower::BoxError;

/// Serves until a signal says to stop.
pub(crate) fn run(settings: Config) -> Result<(), StartError> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(settings));
    runtime.shutdown_background();
    result
}

async fn serve(settings: Config) -> Result<(), StartError> {
    let mut signals = Signals::new()?;
    let traces = Traces::start(&settings.traces)
        .map_err(|error| format!("cannot export traces: {error}"))?;
    let traces = traces.map(Arc::new);

    let store = &settings.store;
    let listable = matches!(store.url, StoreUrl::Memory) && settings.admin.serves_own_routes();
    let memory = Arc::new(MemoryStore::new(store.max_keys, Clock::default()).listable(listable));
    let mut behaviour = settings.counting.behaviour(store.timeout)?;
    behaviour.track_busiest = settings.admin.serves_own_routes();
    let engine = Engine::new(behaviour, memory.clone());
    let grpc_options = GrpcOptions::new(&settings.listeners, engine.metrics())?;
    let threads = (0..settings.workers)
        .map(WorkerThread::start)
        .collect::<Result<Vec<_>, _>>()?;
    let workers = threads
        .iter()
        .map(|thread| thread.enter(|| worker(&settings, &engine, &memory)));
    let workers = workers.collect::<Result<Vec<_>, _>>()?;
    let needs = HealthNeeds {
        rules: settings.health.needs_rules,
        store: settings.health.needs_store,
        unnamed_ignores_store: settings.health.unnamed_ignores_store,
    };
    let health = Health::new(needs, workers.clone());
    let rules = RuleSource::start(&settings, &workers[0], &health)?;
    let statsd = Statsd::start(engine.metrics().clone(), &settings.go_stats)?;
    if settings.rules.wait_for_first {
        tokio::select! {
            () = rules.loaded.cancelled() => {}
            _ = until_stopped(&mut signals, &rules) => return Ok(()),
        }
    }
    let stores_tried = timeout(
        STARTUP_WAIT,
        join_all(workers.iter().map(|worker| worker.started())),
    );
    let book = tokio::join!(overrides::start(&settings, &workers[0]), stores_tried).0?;
    health.publish().await;
    if needs.store {
        tokio::spawn(follow_store(health.clone()));
    }

    let lister = overrides::lazy_store(&settings, &memory, engine.behaviour().keys.clone());
    let scraped = health.clone();
    let scrape = Arc::new(move || exposition::render(&engine, &scraped.store().nodes));
    let ietf_headers = settings.replies.ietf_headers;
    let context = |worker| Context {
        worker,
        health: health.clone(),
        traces: traces.clone(),
        ietf_headers,
        scrape: scrape.clone(),
    };
    let contexts: Vec<_> = workers.iter().cloned().map(context).collect();
    let admin = Admin {
        context: contexts[0].clone(),
        book,
        store: lister,
    };
    let connections = listen(&settings, grpc_options, &threads, &contexts, admin).await?;

    let signal = until_stopped(&mut signals, &rules).await;
    health.start_draining().await;
    if signal == Signal::Terminate {
        tracing::info!(drain = %humantime::format_duration(settings.listeners.drain), "draining");
        _ = timeout(settings.listeners.drain, async {
            while signals.next().await == Signal::Reload {}
        })
        .await;
    }
    connections.close(2 * store.timeout).await;
    join_all(workers.iter().map(|worker| worker.drain())).await;
    if let Some(statsd) = statsd {
        statsd.stop().await;
    }
    if let Some(traces) = traces {
        tokio::task::spawn_blocking(move || traces.flush()).await?;
    }
    tracing::info!("stopped");
    Ok(())
}

async fn until_stopped(signals: &mut Signals, rules: &RuleSource) -> Signal {
    loop {
        match signals.next().await {
            Signal::Reload => rules.reload(),
            signal => return signal,
        }
    }
}

fn worker(
    settings: &Config,
    engine: &Arc<Engine>,
    memory: &Arc<MemoryStore>,
) -> Result<Arc<Worker>, StartError> {
    let open =
        |store: &_| crate::store::open(store, memory, Clock::default(), &engine.behaviour().keys);
    Ok(Worker::new(
        engine.clone(),
        open(&settings.store)?,
        settings.per_second_store.as_ref().map(open).transpose()?,
    ))
}

async fn listen(
    settings: &Config,
    grpc_options: GrpcOptions,
    threads: &[WorkerThread],
    contexts: &[Context],
    for_admin: Admin,
) -> Result<Connections, StartError> {
    let grpc = Listener::bind(&settings.listeners.grpc_addr, "--grpc-addr").await?;
    let http = Listener::bind(&settings.listeners.http_addr, "--http-addr").await?;
    let admin = Listener::bind(&settings.listeners.admin_addr, "--admin-addr").await?;
    let admin_routes = admin::router(
        for_admin.clone(),
        console::router(&for_admin),
        console::pages(),
        &settings.admin,
        admin.is_local(),
        http.address(),
    )?;

    let (mut grpc_destinations, mut http_destinations) = (Vec::new(), Vec::new());
    for (thread, context) in threads.iter().zip(contexts) {
        let services = rls::GrpcService::new(context, &settings.replies)?;
        grpc_destinations.push(Destination::new(
            thread.handle(),
            Protocol::Grpc(services, grpc_options.clone().into()),
        ));
        let routes = http_api::router(context)
            .merge(go_compat::routes::http_router(context, &settings.replies));
        http_destinations.push(Destination::new(thread.handle(), Protocol::Http(routes)));
    }
    let connections = Connections::new(contexts[0].worker.engine().metrics())?;
    if let Some(address) = &settings.listeners.metrics_addr {
        let listener = Listener::bind(address, "--metrics-addr").await?;
        tracing::info!(address = %listener.address(), "serving metrics and health");
        connections.accept(
            listener,
            vec![Destination::here(http_api::observing_router(&contexts[0]))],
        );
    }
    if let Some(address) = &settings.go_stats.prometheus_addr {
        let exporter = Exporter::new(
            contexts[0].worker.engine().metrics().clone(),
            &settings.go_stats,
        )?;
        let listener = Listener::bind(address, "--go-metrics-addr").await?;
        tracing::info!(address = %listener.address(), "serving the metrics of envoyproxy/ratelimit");
        let routes =
            go_compat::routes::metrics_router(exporter, settings.go_stats.prometheus_path.clone());
        connections.accept(listener, vec![Destination::here(routes)]);
    }
    tracing::info!(grpc = %grpc.address(), http = %http.address(), admin = %admin.address(), workers = threads.len(), "listening");
    connections.accept(grpc, grpc_destinations);
    connections.accept(http, http_destinations);
    connections.accept(admin, vec![Destination::here(admin_routes)]);
    Ok(connections)
}

async fn follow_store(health: Arc<Health>) {
    loop {
        sleep(STORE_HEALTH_INTERVAL).await;
        health.publish().await;
    }
}
