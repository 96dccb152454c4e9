//! The extra calls that control makes to a node in its own process. In a cluster, each node does
//! these things for itself.

use std::collections::HashMap;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use warren_model::{CheckpointId, Result, Size};

use crate::{LayerUse, NodeApi, Report, Unsettled};

/// The `reason` of a sandbox whose stored state has failed its checksum begins with this.
pub const DAMAGED: &str =
    "a file beneath its checkpoint is damaged on the host, so that will not launch";

#[async_trait]
pub trait LocalNode: NodeApi {
    fn report(&self) -> Report;

    /// Fails if the host could never run a VM of this size.
    fn check_fits(&self, size: Size) -> Result<()>;

    /// Fails if the host lacks the memory or disk for one more VM now.
    fn check_room(&self) -> Result<()>;

    /// Takes over these sandboxes' VMs from an earlier server, and ends every other VM. The
    /// returned future resolves once all are adopted or recovered.
    async fn reconcile(&self, sandboxes: Unsettled) -> BoxFuture<'static, ()>;

    /// Refuses further work, and pauses every sandbox.
    async fn shut_down(&self) -> Result<()>;

    /// Ends the standbys and background work.
    async fn close(&self);

    /// The checkpoints that could be collected now, and those that a VM is using.
    fn unheld_checkpoints(&self) -> (Vec<CheckpointId>, Vec<CheckpointId>);

    async fn end_standbys_of(&self, checkpoints: &[CheckpointId]);

    /// Deletes the garbage. Returns the bytes that each remaining checkpoint accounts for.
    async fn collect(&self, garbage: Vec<CheckpointId>) -> Result<HashMap<CheckpointId, u64>>;

    /// The checkpoints that depend on a layer which is known to be damaged.
    fn damaged_checkpoints(&self) -> Vec<CheckpointId>;

    fn layers(&self) -> Vec<LayerUse>;
}
