//! Limits a sandbox's open connections.
//!
//! A guest's close looks the same as a half-close, so the connection lasts until the server closes
//! it too. Some servers never do. When the slots run out, the connection that the guest closed
//! longest ago is evicted.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::limits;

pub(crate) struct Slots {
    free: Arc<Semaphore>,
    /// The connections that the guest has half-closed, oldest first.
    half_closed: Mutex<Vec<Weak<CancellationToken>>>,
}

impl Slots {
    pub(crate) fn new() -> Self {
        Self { free: Arc::new(Semaphore::new(limits::CONNECTIONS)), half_closed: Mutex::default() }
    }

    /// `None` if no slot is free and no connection can be evicted. Otherwise the future resolves at
    /// once, or as soon as the evicted connection has closed.
    pub(crate) fn take(
        &self,
    ) -> Option<impl Future<Output = Option<OwnedSemaphorePermit>> + use<>> {
        let (free, at_once) = (self.free.clone(), self.free.clone().try_acquire_owned().ok());
        if at_once.is_none() {
            let mut half_closed = self.half_closed.lock();
            let oldest = half_closed.iter().position(|closing| closing.strong_count() > 0)?;
            half_closed.remove(oldest).upgrade().inspect(|closing| closing.cancel());
        }
        Some(async {
            match at_once {
                Some(slot) => Some(slot),
                None => free.acquire_owned().await.ok(),
            }
        })
    }

    /// Makes a connection evictable. `closing` ends the connection, and is dropped with it.
    pub(crate) fn note_half_closed(&self, closing: &Arc<CancellationToken>) {
        let mut half_closed = self.half_closed.lock();
        half_closed
            .retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(closing));
        half_closed.push(Arc::downgrade(closing));
    }
}
