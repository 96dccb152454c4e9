//! Keeping a running sandbox within its limits, and within what the host has.

use std::sync::Arc;

use async_trait::async_trait;
use warren_model::{Code, Error, Result, SandboxId, VmId};
use warren_node_api::lifecycle::Input;
use warren_node_api::{DiskUse, Record, RecordStore, bytes_per_s};

use super::{Running, Task};
use crate::admission::disk_guard::{DiskLimits, Guard, Overflow, Quota};
use crate::machines::Machine;

struct ProjectQuota {
    records: Arc<dyn RecordStore>,
    sandbox: SandboxId,
    vm: VmId,
}

#[async_trait]
impl Quota for ProjectQuota {
    async fn report(&self, used: DiskUse) -> Result<u64> {
        self.records.report_disk(&self.sandbox, &self.vm, used).await
    }
}

pub(super) fn disk_limits(Record { settings, ceilings, .. }: &Record) -> DiskLimits {
    DiskLimits {
        bytes_per_s: bytes_per_s(settings.disk_mib_per_s, ceilings.disk_mib_per_s),
        has_quota: ceilings.storage_mib.is_some(),
    }
}

pub(super) fn stalled() -> Error {
    Code::HostDiskFull.because(
        "the sandbox kept writing when the host's disk was nearly full, so it stands still until there is room; delete sandboxes or checkpoints",
    )
}

impl Running {
    pub(super) fn overflow(&mut self) -> Option<Overflow> {
        *self.guard.as_mut()?.overflow.borrow_and_update()
    }
}

impl Task {
    pub(super) fn guard_disk(&self, machine: &dyn Machine) -> Option<Guard> {
        let (records, sandbox) = (self.services.records.clone(), self.id.clone());
        let quota = ProjectQuota { records, sandbox, vm: machine.id().clone() };
        Some(Guard::new(machine.disk()?.clone(), disk_limits(&self.record), quota))
    }

    /// Fails unless the project has room for a checkpoint, counting all that the guest has written.
    pub(super) async fn admit_checkpoint(&self) -> Result<()> {
        let machine = self.running.as_ref().map(|running| &running.machine);
        if let (Some(machine), Some(_)) = (machine, self.record.ceilings.storage_mib)
            && let Some(disk) = machine.disk()
        {
            // A trim also flushes the disk. If the guest refuses, its freed space still counts.
            let _ = disk.trim().await;
            self.services
                .records
                .report_disk(&self.id, machine.id(), disk.measure().await?.0)
                .await?;
        }
        self.services.records.admit_checkpoint(&self.id).await
    }

    /// Returns whether the sandbox has been stopped for writing too much.
    pub(super) async fn stop_if_overflowing(&mut self) -> Result<bool> {
        let Some(running) = &mut self.running else { return Ok(false) };
        let overflow = running.overflow();
        // A pause would need more disk space, so the guest is only halted.
        if overflow == Some(Overflow::Host) {
            running.is_stalled = true;
            self.gate.close();
            return running.machine.halt().await.map(|()| true);
        }
        if std::mem::take(&mut running.is_stalled) {
            self.continue_guest().await;
            self.open_gate();
        }
        if overflow == Some(Overflow::Quota) {
            self.apply(Input::OverQuota, None).await?;
        }
        Ok(overflow.is_some())
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.is_stalled)
    }
}
