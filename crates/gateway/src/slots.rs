//! A sandbox's allowance of open connections.
//!
//! A guest that closes a connection looks the same as one that has only finished sending, so the
//! connection lasts until the server closes it too. Some servers never do. When the slots run out,
//! the connection that the guest closed longest ago gives up its own.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::limits;

pub(crate) struct Slots {
    free: Arc<Semaphore>,
    /// The oldest first.
    half_closed: Mutex<Vec<Weak<CancellationToken>>>,
}

impl Slots {
    pub(crate) fn new() -> Self {
        Self { free: Arc::new(Semaphore::new(limits::CONNECTIONS)), half_closed: Mutex::default() }
    }

    /// `None` if there is none to be had. Otherwise it is free already, or is about to be.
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

    /// `closing` ends the connection, and is dropped with it.
    pub(crate) fn note_half_closed(&self, closing: &Arc<CancellationToken>) {
        let mut half_closed = self.half_closed.lock();
        half_closed
            .retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(closing));
        half_closed.push(Arc::downgrade(closing));
    }
}
