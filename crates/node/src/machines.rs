//! The two primitives, launch and capture, as a sandbox's task sees them. They are traits so that
//! the lifecycle can be tested against failures that real VMs do not produce on demand.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use warren_gateway::Network;
use warren_model::{CheckpointId, Error, ProjectId, Result, SandboxId, Size, VmId};
use warren_node_api::{Agent, Captured, Contents, MountedVolume, Record};
use warren_protocol::Status;

use crate::admission::live_disk::LiveDisk;

#[async_trait]
pub(crate) trait Machines: Send + Sync {
    /// Returns once the agent has answered. A failure leaves nothing behind.
    async fn launch(&self, launch: Launch<'_>) -> Result<Box<dyn Machine>>;

    /// Takes over a VM from an earlier server, in whatever state it is in. `None` if it is dead.
    async fn adopt(&self, vm: &VmId, project: &ProjectId) -> Result<Option<Box<dyn Machine>>>;

    /// Captures the disk of a dead VM as `id`, on top of any earlier checkpoint of it. `None` if the disk
    /// is gone too.
    async fn salvage(
        &self,
        id: &CheckpointId,
        vm: &VmId,
        base: &CheckpointId,
        size: Size,
    ) -> Result<Option<Salvaged>>;

    /// The checkpoint, if a capture has stored all of it on this host.
    async fn find(&self, checkpoint: &CheckpointId) -> Result<Option<Captured>>;

    /// Reads all of the checkpoint's memory, and returns the error if it is damaged.
    async fn damage_in(&self, _: &CheckpointId) -> Option<Error> {
        None
    }

    /// A new checkpoint with the same contents.
    async fn copy(&self, checkpoint: &CheckpointId, contents: Contents) -> Result<Captured>;

    async fn created_at(&self, checkpoint: &CheckpointId) -> Option<Timestamp>;

    /// Ends a VM, alive or not, and removes its cgroup and directory. A failure is retried, also by
    /// the next server.
    async fn discard(&self, vm: &VmId);

    /// Hints at the checkpoint that a sandbox may be rolled back to. Replaces any earlier hint.
    async fn expect_rollback(
        &self,
        project: &ProjectId,
        sandbox: &SandboxId,
        checkpoint: &CheckpointId,
    );

    /// Withdraws that hint, and returns once its standby has ended.
    async fn expect_no_rollback(&self, sandbox: &SandboxId);

    async fn discard_all_but(&self, wanted: &HashSet<VmId>);

    /// Returns once VMs may run. They may not while the node has no lease.
    async fn thawed(&self) {}

    /// Resolves when memory is short, with how long a sandbox must have been idle to be paused.
    async fn short_of_memory(&self) -> Duration {
        std::future::pending().await
    }
}

#[async_trait]
pub(crate) trait Machine: Send + Sync {
    fn id(&self) -> &VmId;
    fn size(&self) -> Size;
    fn agent(&self) -> &Agent;

    /// Whether the VM booted from a disk, and so has no restored processes.
    fn has_just_booted(&self) -> bool;

    /// Whether the VM was adopted with an unsafe configuration, which a new launch would fix.
    fn needs_relaunch(&self) -> bool {
        false
    }

    /// Absent only in tests.
    fn disk(&self) -> Option<&Arc<LiveDisk>> {
        None
    }

    /// Whether the store has found damage in the layers that the VM's next checkpoint builds on.
    async fn is_damaged(&self) -> bool {
        false
    }

    async fn status(&self) -> Result<Status>;

    /// After a failure the guest keeps running, and the next capture is still correct. `stopped` is
    /// called as soon as nothing that the guest does can get into the checkpoint.
    async fn capture_as(
        &mut self,
        id: &CheckpointId,
        contents: Contents,
        then: Then,
        stopped: &(dyn Fn() + Sync),
    ) -> Result<Captured>;

    async fn capture(&mut self, contents: Contents, then: Then) -> Result<Captured> {
        self.capture_as(&CheckpointId::generate(), contents, then, &|| {}).await
    }

    /// Describes a capture that is to come, and reserves the host's room for it. The room is held
    /// until the next capture begins to write, or the description is dropped.
    async fn promise_capture(&mut self, contents: Contents) -> Result<Captured>;

    /// Asks the guest to flush its disk and stop its workload. Waits long only for volumes.
    async fn flush(&self) {}

    /// Stops the guest's CPUs at once, without asking it.
    async fn halt(&self) -> Result<()>;

    /// Lets the guest and its workload run, however they were stopped.
    async fn proceed(&self) -> Result<()>;

    /// Connects the guest to the gateway and its volumes, unless it is connected. A sandbox's
    /// launch does this.
    async fn go_online(&mut self, network: &Network, volumes: &[MountedVolume]) -> Result<()>;

    /// Whether its memory may hold writes that are meant for a volume.
    fn has_volumes(&self) -> bool {
        false
    }

    /// Refuses the guest's writes to its volumes, for good.
    fn seal_volumes(&self) {}

    /// Resets the guest's connections, and refuses new ones.
    fn go_offline(&mut self);

    /// Resolves when the VMM has exited, with whatever is known of the cause.
    async fn exited(&self) -> String;

    /// Kills the VMM, and leaves its disk for `salvage` or `discard`.
    async fn kill(&self);
}

#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub project: &'a ProjectId,
    pub checkpoint: &'a CheckpointId,
    /// A checkpoint without memory boots its disk, whatever this says.
    pub contents: Contents,
    /// Applies only to a boot. Restored memory brings its own size, and a disk never shrinks.
    pub size: Size,
    pub role: Role<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Role<'a> {
    /// The only kind of VM that has a network from its launch.
    Sandbox(&'a SandboxId, &'a Network, &'a Record),
    Template,
    /// Waits to be claimed, with its workload frozen. The id is its hostname until then.
    Standby(&'a SandboxId),
    /// Serves files, with its workload frozen.
    Inspection,
}

pub(crate) struct Salvaged {
    pub disk: Captured,
    /// Whether the disk differs from that of the base checkpoint.
    pub has_changed: bool,
}

/// What follows a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Then {
    Run,
    /// As `Run`, with a launch from the checkpoint to come soon.
    RunAndLaunch,
    /// The guest stays stopped, to be ended.
    End,
}
