//! Where a host gets the checkpoints that other hosts made.

use async_trait::async_trait;
use warren_model::Result;
use warren_store::Checkpoint;

/// Downloads a checkpoint that the local store lacks.
#[async_trait]
pub trait Origin: Send + Sync {
    /// Returns once the store has all of it.
    async fn fetch(&self, checkpoint: &str) -> Result<Checkpoint>;

    /// Returns once its disk has arrived. Reading its memory then waits for only what is read.
    async fn begin_fetching(&self, checkpoint: &str) -> Result<Checkpoint>;
}
