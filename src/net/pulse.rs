//! What is known of one server beyond whether it answers: which link leads to it, and whether it refuses its work.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

static LINKS: AtomicU64 = AtomicU64::new(1);

/// An error reply that a call got.
#[derive(Clone, Debug)]
pub(crate) struct Rebuff {
    pub cause: String,
    /// False if the fault may lie with the one key or moment, and not with the server.
    pub certain: bool,
}

pub(crate) struct Pulse {
    /// What messages call this sort of server.
    pub kind: &'static str,
    pub address: String,
    /// Why the server counts as refusing. Whoever takes the rebuffs sets it, and health shows it.
    pub refusal: Mutex<Option<Arc<str>>>,
    rebuff: Mutex<Option<Rebuff>>,
    link: AtomicU64,
}

impl Pulse {
    pub(super) fn new(kind: &'static str, address: String) -> Self {
        Self {
            kind,
            address,
            refusal: Mutex::default(),
            rebuff: Mutex::default(),
            link: AtomicU64::new(0),
        }
    }

    /// A number that no other link of this process has, or `None` while there is no link.
    pub(crate) fn link(&self) -> Option<u64> {
        Some(self.link.load(Relaxed)).filter(|&link| link != 0)
    }

    pub(super) fn set_linked(&self, linked: bool) {
        self.link.store(
            if linked {
                LINKS.fetch_add(1, Relaxed)
            } else {
                0
            },
            Relaxed,
        );
    }

    /// Notes an error reply, and gives its cause with the server's name.
    pub(crate) fn rebuffed(&self, cause: impl Display, certain: bool) -> Arc<str> {
        let mut noted = self.rebuff.lock();
        if certain || !noted.as_ref().is_some_and(|noted| noted.certain) {
            *noted = Some(Rebuff {
                cause: cause.to_string(),
                certain,
            });
        }
        self.says(cause)
    }

    /// The gravest rebuff since this was last called.
    pub(crate) fn take_rebuff(&self) -> Option<Rebuff> {
        self.rebuff.lock().take()
    }

    /// Puts the server's name before `cause`.
    pub(crate) fn says(&self, cause: impl Display) -> Arc<str> {
        format!("{} at {}: {cause}", self.kind, self.address).into()
    }
}
