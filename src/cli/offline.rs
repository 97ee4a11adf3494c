//! Decides calls with no running service, for `weir test` and `weir replay`.
//!
//! It is the service's own decision path, with counters in memory and a clock that the caller sets.

use std::cell::RefCell;
use std::io::{self, BufRead, Cursor, Read};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde::Deserialize;

use crate::admin::overrides::dating::dated;
use crate::admin::overrides::json::ListedOverride;
use crate::admin::overrides::request::{Draft, OverrideRequest};
use crate::admin::read_override;
use crate::admin::usage::reset_request;
use crate::backup::{self, LineError, Reader, Record};
use crate::config::CountingSettings;
use crate::http_api::{ApiError, Subject, parse_body};
use crate::model::{Millis, Request};
use crate::overrides::{Effect, Override};
use crate::rules::RuleSet;
use crate::runtime::{ActiveRules, Engine, Event, Outcome, Refusal, Worker};
use crate::store::{Clock, MemoryStore};

/// So many that no counter is evicted before it expires, which would change a result.
const MAX_KEYS: usize = u32::MAX as usize;

pub(super) struct OfflineService {
    worker: Arc<Worker>,
    store: Arc<MemoryStore>,
    clock: Clock,
    /// The top-ups whose billing periods have no dates yet.
    undated: RefCell<Vec<Override>>,
    pub rules: Arc<ActiveRules>,
}

impl OfflineService {
    pub(super) fn new(rules: RuleSet, settings: &CountingSettings) -> Result<Self, String> {
        let clock = Clock::manual(0);
        let store = Arc::new(MemoryStore::new(MAX_KEYS, clock.clone()));
        let engine = Engine::new(settings.behaviour(Duration::from_secs(1))?, store.clone());
        engine.set_rules(rules);
        let rules = engine.rules().ok_or(Refusal::NoRules.to_string())?;
        Ok(Self {
            worker: Worker::new(engine, store.clone(), None),
            store,
            clock,
            undated: RefCell::default(),
            rules,
        })
    }

    /// Also removes the overrides, which the two services share.
    pub(super) fn with_empty_counters(&self) -> Self {
        self.worker.engine().overrides().clear();
        let store = Arc::new(MemoryStore::new(MAX_KEYS, self.clock.clone()));
        let worker = Worker::new(self.worker.engine().clone(), store.clone(), None);
        Self {
            worker,
            store,
            clock: self.clock.clone(),
            undated: RefCell::default(),
            rules: self.rules.clone(),
        }
    }

    /// Checks the body of a `POST /config`.
    pub(super) fn draft_override(&self, at: Millis, body: &str) -> Result<Draft, ApiError> {
        self.clock.set(at);
        parse_body::<OverrideRequest>(body.as_bytes())?.into_draft(&self.worker)
    }

    /// Does what `POST /config` does.
    pub(super) fn set_override(&self, at: Millis, body: &str) -> Result<(), ApiError> {
        let mut draft = self.draft_override(at, body)?;
        if draft.needs_expiry() {
            futures_executor::block_on(draft.end_with_window(&self.worker, &*self.store))?;
        }
        let overrides = self.worker.engine().overrides();
        // At the time 0 none has expired, so a reference is remembered after its top-up's end.
        let is_repeat = matches!(draft.value.effect, Effect::Add(_))
            && overrides.get(draft.value.id(), 0).is_some();
        if !is_repeat {
            if draft.value.undated_period().is_some() {
                self.undated.borrow_mut().push(draft.value.clone());
            }
            overrides.insert([draft.value], Some(self.rules.set()));
        }
        Ok(())
    }

    /// Does what `POST /reset` does.
    pub(super) fn reset(
        &self,
        at: Millis,
        subject: &Subject,
        limit_name: Option<&str>,
    ) -> Result<(), ApiError> {
        self.clock.set(at);
        let request = reset_request(&self.worker, subject, limit_name)?;
        self.decide(at, &request)?;
        Ok(())
    }

    pub(super) fn add_overrides(&self, overrides: Vec<Override>) {
        let table = self.worker.engine().overrides();
        table.insert(overrides, Some(self.rules.set()));
    }

    /// Reads an export, or the pages of `GET /config` one after the other.
    pub(super) fn read_overrides(&self, mut text: impl BufRead) -> Result<Vec<Override>, String> {
        let mut start = Vec::new();
        let read = text.by_ref().take(256).read_to_end(&mut start);
        read.map_err(|error| error.to_string())?;
        let is_export = backup::is_export(&start);
        let text = Cursor::new(start).chain(text);
        if is_export {
            return self.read_export(text).map_err(|error| error.to_string());
        }
        self.read_pages(&io::read_to_string(text).map_err(|error| error.to_string())?)
    }

    fn read_export(&self, text: impl BufRead) -> Result<Vec<Override>, LineError> {
        let mut reader = Reader::new(text)?;
        let mut overrides = Vec::new();
        while let Some(record) = reader.next()? {
            if let Record::Override(json) = record {
                let read = read_override(&json, &self.worker);
                overrides.push(read.map_err(|cause| reader.error(cause))?);
            }
        }
        Ok(overrides)
    }

    fn read_pages(&self, pages: &str) -> Result<Vec<Override>, String> {
        #[derive(Deserialize)]
        struct Page {
            overrides: Vec<ListedOverride>,
            total: Option<usize>,
            matching: Option<usize>,
            next: Option<String>,
        }
        let mut overrides = Vec::new();
        let mut last_total = None;
        let mut has_more = None;
        for page in serde_json::Deserializer::from_str(pages).into_iter::<Page>() {
            let foreign = "this is not an export, and not a reply of GET /config";
            let page = page.map_err(|error| format!("{foreign}: {error}"))?;
            for listed in page.overrides {
                let number = overrides.len() + 1;
                let read = listed.into_override(&self.worker);
                overrides.push(read.map_err(|error| format!("override {number}: {error}"))?);
            }
            last_total = page.matching.or(page.total);
            has_more = Some(page.next.is_some());
        }
        match has_more {
            None => Err("it is empty".into()),
            Some(true) => {
                let count = overrides.len();
                let total = last_total.unwrap_or_default();
                Err(format!(
                    "it has only {count} of {total} overrides; append the following pages"
                ))
            }
            Some(false) => Ok(overrides),
        }
    }

    /// From now on keeps each event, of this service and of those that are made from it.
    pub(super) fn record_events(&self) -> Receiver<Event> {
        let (sender, receiver) = channel();
        let events = self.worker.engine().events();
        events.listen(move |event| _ = sender.send(event.clone()));
        receiver
    }

    pub(super) fn decide(&self, at: Millis, request: &Request) -> Result<Outcome, Refusal> {
        self.clock.set(at);
        // Counters in memory answer at once, so this never waits and needs no runtime.
        let outcome = futures_executor::block_on(self.worker.decide(request, None));
        self.undated.borrow_mut().retain(|top_up| {
            let Some(dated) = futures_executor::block_on(dated(top_up, &self.worker)) else {
                return true;
            };
            self.add_overrides(vec![dated]);
            false
        });
        outcome
    }
}
