//! Launch and capture as a sandbox's task calls them, on real VMs.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use warren_model::{CheckpointId, Error, ProjectId, Result, SandboxId, Size, VmId};
use warren_node_api::{Agent, Captured, Contents};
use warren_protocol::Status;
use warren_store::Checkpoint;

use super::machine::RealMachine;
use super::standbys::Standbys;
use super::{DISCARD_RETRY, Host, capture};
use crate::admission::live_disk::LiveDisk;
use crate::errors::{Explain, blocking};
use crate::machines::{Launch, Machine, Machines, Salvaged, Then};

pub(crate) struct RealMachines {
    host: Arc<Host>,
    pub standbys: Arc<Standbys>,
}

impl RealMachines {
    pub(crate) fn new(host: Arc<Host>) -> Self {
        Self { standbys: Standbys::new(host.clone()), host }
    }

    /// Ends standbys, throwaway VMs and background work. Sandboxes' VMs are left alone.
    pub(crate) async fn close(&self) {
        self.host.closing.cancel();
        self.standbys.end_where(|_, _| true).await;
        self.host.close().await;
    }
}

#[async_trait]
impl Machines for RealMachines {
    async fn launch(&self, launch: Launch<'_>) -> Result<Box<dyn Machine>> {
        Ok(Box::new(self.standbys.launch(launch).await?))
    }

    async fn adopt(&self, vm: &VmId, project: &ProjectId) -> Result<Option<Box<dyn Machine>>> {
        let (host, vm, project) = (self.host.clone(), vm.clone(), project.clone());
        let Some(machine) = blocking(move || RealMachine::adopt(&host, &vm, &project)).await?
        else {
            return Ok(None);
        };
        if machine.metadata.pager.is_some() && machine.pager.is_none() {
            machine.kill().await;
            return Ok(None);
        }
        machine.disk.forget_rate().await;
        // The last server may have died while it had the VM frozen for lack of memory.
        if !*self.host.frozen.borrow() {
            machine.share.controls.thaw();
        }
        Ok(Some(Box::new(machine)))
    }

    async fn salvage(
        &self,
        id: &CheckpointId,
        vm: &VmId,
        base: &CheckpointId,
        size: Size,
    ) -> Result<Option<Salvaged>> {
        let (store, directory, base) = (
            self.host.store.clone(),
            self.host.vms.join(vm.as_str()),
            self.host.store.hold(base).ok(),
        );
        let id = id.clone();
        blocking(move || capture::salvage(&store, &id, &directory, base, size)).await
    }

    async fn find(&self, checkpoint: &CheckpointId) -> Result<Option<Captured>> {
        self.host.find(checkpoint).await
    }

    async fn damage_in(&self, checkpoint: &CheckpointId) -> Option<Error> {
        self.host.damage_in(checkpoint).await
    }

    async fn copy(&self, checkpoint: &CheckpointId, contents: Contents) -> Result<Captured> {
        let (store, original) = (self.host.store.clone(), self.host.obtain(checkpoint).await?);
        blocking(move || capture::copy(&store, &original, contents)).await
    }

    async fn created_at(&self, checkpoint: &CheckpointId) -> Option<Timestamp> {
        Timestamp::from_second(self.host.manifest_of(checkpoint).await.ok()?.created_unix_ms / 1000)
            .ok()
    }

    async fn discard(&self, vm: &VmId) {
        self.host.discard(vm).await;
    }

    async fn expect_rollback(
        &self,
        project: &ProjectId,
        sandbox: &SandboxId,
        checkpoint: &CheckpointId,
    ) {
        self.standbys.stand_by_for_rollback(project, sandbox, checkpoint);
    }

    async fn expect_no_rollback(&self, sandbox: &SandboxId) {
        self.standbys.end_where(|_, pool| pool.is_for(sandbox)).await;
    }

    async fn discard_all_but(&self, wanted: &HashSet<VmId>) {
        self.host.end_spares().await;
        let orphans: Vec<_> =
            self.host.vm_ids().into_iter().filter(|vm| !wanted.contains(vm)).collect();
        futures_util::future::join_all(orphans.iter().map(|vm| self.discard(vm))).await;
    }

    async fn thawed(&self) {
        self.host.thawed().await;
    }

    async fn short_of_memory(&self) -> Duration {
        loop {
            let least_idle = self.host.memory.short().await;
            // End standbys before pausing any sandbox, since they are only a cache.
            let counts = self.standbys.counts();
            if counts.ready + counts.starting == 0 {
                return least_idle;
            }
            let ending = self.standbys.end_where(|_, _| true);
            let _ = tokio::time::timeout(DISCARD_RETRY, ending).await;
        }
    }
}

#[async_trait]
impl Machine for RealMachine {
    fn id(&self) -> &VmId {
        &self.id
    }

    fn size(&self) -> Size {
        self.metadata.size
    }

    fn agent(&self) -> &Agent {
        &self.agent
    }

    fn has_just_booted(&self) -> bool {
        self.metadata.memory_base.is_none()
    }

    fn needs_relaunch(&self) -> bool {
        // Warren 0.1 recorded no snapshot version, and mapped memory from a file whatever the VMM.
        let warren_store::SnapshotOrigin { vmm, vmm_version, snapshot_version, .. } =
            &self.metadata.identity;
        *vmm == warren_model::Vmm::Firecracker
            && snapshot_version.is_none()
            && warren_vmm::has_balloon_flaw(vmm_version)
    }

    fn disk(&self) -> Option<&Arc<LiveDisk>> {
        Some(&self.disk)
    }

    async fn is_damaged(&self) -> bool {
        let bases = [self.disk_base.clone(), self.memory_base.clone()];
        blocking(move || Ok(bases.iter().flatten().any(Checkpoint::is_damaged))).await == Ok(true)
    }

    async fn status(&self) -> Result<Status> {
        tokio::select! {
            status = self.while_alive(self.agent.status()) => status,
            () = self.share.frozen() => Err(self.host.memory.refusal()),
        }
    }

    async fn capture_as(
        &mut self,
        id: &CheckpointId,
        contents: Contents,
        then: Then,
        stopped: &(dyn Fn() + Sync),
    ) -> Result<Captured> {
        capture::capture(self, id, contents, then, stopped).await
    }

    async fn promise_capture(&mut self, contents: Contents) -> Result<Captured> {
        capture::promise(self, contents).await
    }

    async fn flush(&self) {
        capture::flush(self).await;
    }

    async fn halt(&self) -> Result<()> {
        self.vm.monitor.stop().await.explain()
    }

    async fn proceed(&self) -> Result<()> {
        self.proceeding(None).await
    }

    async fn go_online(
        &mut self,
        network: &warren_gateway::Network,
        volumes: &[warren_node_api::MountedVolume],
    ) -> Result<()> {
        self.metadata.had_volumes |= !volumes.is_empty();
        if self.metadata.had_volumes && self.volumes.is_none() {
            self.volumes =
                Some(self.host.volumes.serve(&self.vm.network, volumes, network.clone()).await?);
        }
        self.uplink.connect(network, self.vm.network.namespace()).await
    }

    fn has_volumes(&self) -> bool {
        self.metadata.had_volumes
    }

    fn seal_volumes(&self) {
        self.volumes.iter().for_each(warren_volume::Serving::seal);
    }

    fn go_offline(&mut self) {
        self.uplink.disconnect();
    }

    async fn exited(&self) -> String {
        self.exit_reason().await
    }

    async fn kill(&self) {
        self.vm.process.kill().await;
    }
}
