//! Moving checkpoints between this node's store and the object store. Control keeps the catalogue.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use warren_model::{Code, Result};
use warren_node::{Explain, Origin, blocking};
use warren_store::{Checkpoint, Store};

use super::control::Replicas;
use crate::{Ask, Bucket, Object, Unreplicated};

const UPLOADS_AT_ONCE: usize = 4;
/// One that has failed lets the others go first for this long.
const UPLOAD_RETRY: Duration = Duration::from_secs(2);
/// The wait for another node to replicate a checkpoint.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(200);

pub(super) struct Replication {
    control: Arc<Replicas>,
    pub bucket: Bucket,
    store: Arc<Store>,
    /// So that a fork's copies share one download.
    fetching: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Replication {
    pub(super) fn new(control: Arc<Replicas>, bucket: Bucket, store: Arc<Store>) -> Self {
        Self { control, bucket, store, fetching: Mutex::default() }
    }

    /// Never returns.
    pub(super) async fn run(&self) {
        let mut failed: HashMap<String, Instant> = HashMap::new();
        loop {
            failed.retain(|_, when| when.elapsed() < UPLOAD_RETRY);
            let mut waiting = self.unreplicated().await.unwrap_or_default();
            waiting.retain(|it| !failed.contains_key(&it.checkpoint));
            let batch = next_batch(waiting);
            if batch.is_empty() {
                self.control.new_checkpoints.notified().await;
            }
            let outcomes = join_all(batch.iter().map(|id| self.upload(id))).await;
            for (checkpoint, outcome) in batch.into_iter().zip(outcomes) {
                if let Err(error) = outcome {
                    tracing::warn!(checkpoint, %error, "a checkpoint is not replicated yet");
                    failed.insert(checkpoint, Instant::now());
                }
            }
        }
    }

    /// Returns once [`Replication::run`] has nothing left to do.
    pub(super) async fn finish(&self) {
        while !self.unreplicated().await.is_ok_and(|waiting| waiting.is_empty()) {
            sleep(POLL).await;
        }
    }

    async fn unreplicated(&self) -> Result<Vec<Unreplicated>> {
        self.control.ask(Ask::Unreplicated).await
    }

    async fn upload(&self, id: &str) -> Result<()> {
        let (store, checkpoint) = (self.store.clone(), self.store.hold(id).explain()?);
        let parts = blocking(move || {
            let mut parts = checkpoint.parts().explain()?;
            if let Some(machine) = checkpoint.read().explain()?.0.machine {
                parts.extend(store.hold(&machine.modules).and_then(|it| it.parts()).explain()?);
            }
            Ok(parts)
        });
        let parts = parts.await?;
        let names = parts.iter().map(|part| (part.name.clone(), part.parent.clone())).collect();
        let mut objects: Vec<Object> = self.control.ask(Ask::PlanUpload { parts: names }).await?;
        for part in parts {
            if let Some(object) = objects.iter_mut().find(|object| object.name == part.name) {
                object.bytes = self.bucket.put(&object.key, part.file).await?;
            }
        }
        self.control.ask(Ask::FinishUpload { checkpoint: id.into(), objects }).await
    }

    async fn locate(&self, id: &str) -> Result<Vec<Object>> {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Some(objects) = self.control.ask(Ask::Locate { checkpoint: id.into() }).await? {
                return Ok(objects);
            }
            sleep(POLL).await;
        }
        Err(Code::StorageUnavailable
            .because(format!("checkpoint {id} has yet to reach the object store; try again")))
    }

    async fn download(&self, id: &str) -> Result<Checkpoint> {
        let objects = self.locate(id).await?;
        let (store, own_id) = (self.store.clone(), id.to_owned());
        let mut intake = blocking(move || store.intake(&own_id).explain()).await?;
        for object in objects {
            if intake.lacks(&object.name) {
                let file = intake.add(&object.name, object.parent, object.bytes).explain()?;
                self.bucket.get(&object.key, file).await?;
            }
        }
        blocking(move || intake.publish().explain()).await
    }
}

#[async_trait]
impl Origin for Replication {
    async fn fetch(&self, id: &str) -> Result<Checkpoint> {
        let turn = {
            let mut fetching = self.fetching.lock();
            fetching.retain(|_, turn| Arc::strong_count(turn) > 1);
            fetching.entry(id.into()).or_default().clone()
        };
        let _turn = turn.lock().await;
        match self.store.hold(id) {
            Ok(checkpoint) => Ok(checkpoint),
            Err(_) => self.download(id).await,
        }
    }
}

/// Two checkpoints that share layers would each upload them, so a batch has one of each sandbox,
/// and a template's goes alone.
fn next_batch(waiting: Vec<Unreplicated>) -> Vec<String> {
    let size =
        if waiting.first().is_some_and(|it| it.sandbox.is_none()) { 1 } else { UPLOADS_AT_ONCE };
    let mut sandboxes = HashSet::new();
    let distinct = waiting.into_iter().filter(|it| sandboxes.insert(it.sandbox.clone()));
    distinct.take(size).map(|it| it.checkpoint).collect()
}
