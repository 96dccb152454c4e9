//! Spare jails: the part of a launch that is the same for every checkpoint, done ahead of need.
//!
//! A spare has its directory, namespaces, cgroup and gateway listeners and, for Firecracker, a VMM
//! that waits for a guest. Like a standby it is used once, and is only ever a cache.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use warren_model::{Result, VmId};
use warren_vmm::{Vm, Vmm};

use super::spare_pool::Spare;
use super::{Host, uplink};
use crate::errors::{Explain, blocking};

/// A file that tells operators and tools why a VM's directory has no `vm.json`.
pub(super) const MARKER: &str = "spare";
/// The pool grows by one at each miss, up to this.
const MAX_SPARES: u64 = 32;
const SPARE_MIB: u64 = 2;
/// The pool is filled once no launch has ended for this long, so that it never slows a fork.
const QUIET_TIME: Duration = Duration::from_secs(1);
const UNUSED_LIMIT: Duration = Duration::from_secs(30 * 60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

impl Host {
    /// Makes a jail now. A failure leaves nothing behind.
    pub(super) async fn make_jail(&self, vmm: &dyn Vmm, has_network: bool) -> Result<Spare> {
        let id = VmId::generate();
        let making = async {
            let (store, directory) = (self.store.clone(), self.vms.join(id.as_str()));
            let own_directory = directory.clone();
            blocking(move || {
                store.make_room(0).explain()?;
                fs::create_dir(own_directory).explain()
            })
            .await?;
            let jail = Vm::prepare(vmm, self.cgroups, &directory).await.explain()?;
            if !has_network {
                return Ok((jail, None));
            }
            match uplink::listen(jail.network().namespace()).await {
                Ok(listeners) => Ok((jail, Some(listeners))),
                Err(error) => {
                    jail.end().await;
                    Err(error)
                }
            }
        };
        match making.await {
            Ok((jail, listeners)) => Ok(Spare { id, jail, listeners }),
            Err(error) => {
                self.discard(&id).await;
                Err(error)
            }
        }
    }

    /// A jail for the current VMM, with a network: a spare, or else a new one.
    pub(super) async fn take_jail(&self) -> Result<Spare> {
        let spare = {
            let mut spares = self.spares.lock();
            spares.last_launch = Some(Instant::now());
            if spares.ready.is_empty() {
                let limit = MAX_SPARES.min(self.standby_memory_mib / SPARE_MIB);
                spares.depth = limit.min(spares.depth + 1);
            }
            spares.ready.pop()
        };
        match spare {
            Some(spare) if !spare.jail.is_broken() => return Ok(spare),
            Some(broken) => self.end_spare(broken).await,
            None => {}
        }
        self.make_jail(&*self.vmms.current, true).await
    }

    /// Call it when a launch that took a jail has ended.
    pub(super) fn refill_spares(self: &Arc<Self>) {
        let mut spares = self.spares.lock();
        spares.last_launch = Some(Instant::now());
        if spares.depth > 0 && !std::mem::replace(&mut spares.is_filling, true) {
            self.background.spawn(self.clone().fill_spares());
        }
    }

    pub(crate) fn is_making_spares(&self) -> bool {
        self.spares.lock().is_filling
    }

    async fn fill_spares(self: Arc<Self>) {
        let quiet = async || {
            while let Some(wait) = { QUIET_TIME.checked_sub(self.spares.lock().idle_for()) } {
                sleep(wait).await;
            }
            self.thawed().await;
        };
        while self.closing.run_until_cancelled(quiet()).await.is_some() {
            {
                let mut spares = self.spares.lock();
                spares.is_making_one =
                    (spares.ready.len() as u64) < spares.depth && self.memory.has_to_spare(0);
                if !spares.is_making_one {
                    spares.is_filling = false;
                    return;
                }
            }
            let made = self.make_jail(&*self.vmms.current, true).await;
            if let Ok(spare) = &made {
                let _ = tokio::fs::write(self.vms.join(spare.id.as_str()).join(MARKER), "").await;
            }
            let mut spares = self.spares.lock();
            spares.is_making_one = false;
            match made {
                Ok(spare) => spares.ready.push(spare),
                Err(error) => {
                    tracing::debug!(%error, "a spare jail was not made");
                    spares.depth = spares.ready.len() as u64;
                }
            }
        }
    }

    /// Never returns. Ends the spares when nobody uses them, or the host is short of room.
    pub(super) async fn retire_spares(self: Arc<Self>) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            let is_unused = self.spares.lock().idle_for() > UNUSED_LIMIT;
            if is_unused || self.check_room().is_err() {
                // In a task of its own, so that closing the host leaves no jail behind.
                let host = self.clone();
                self.background.spawn(async move { host.end_spares().await });
            }
        }
    }

    pub(super) async fn end_spares(&self) {
        let ready = {
            let mut spares = self.spares.lock();
            spares.depth = 0;
            std::mem::take(&mut spares.ready)
        };
        join_all(ready.into_iter().map(|spare| self.end_spare(spare))).await;
    }

    pub(super) async fn end_spare(&self, spare: Spare) {
        spare.jail.end().await;
        self.discard(&spare.id).await;
    }
}
