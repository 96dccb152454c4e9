//! Uploading this node's checkpoints to the object store. Control keeps the catalogue.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::FusedFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep};
use warren_admission::FairSemaphore;
use warren_model::{CheckpointId, HOST_PROJECT, Result};
use warren_node::{Explain, blocking};
use warren_store::Store;

use super::control::ControlClient;
use crate::{Bucket, ControlCall, Object, Unreplicated};

const UPLOADS_PER_PROJECT: u64 = 4;
/// The backoff before a failed upload is retried.
const UPLOAD_RETRY: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);

pub(super) struct Replication {
    control: Arc<ControlClient>,
    pub bucket: Arc<Bucket>,
    store: Arc<Store>,
}

impl Replication {
    pub(super) fn new(control: Arc<ControlClient>, bucket: Arc<Bucket>, store: Arc<Store>) -> Self {
        Self { control, bucket, store }
    }

    /// Never returns. Each upload begins as soon as it may, whatever the others are doing.
    pub(super) async fn run(&self) {
        let admission = FairSemaphore::new(2 * UPLOADS_PER_PROJECT, UPLOADS_PER_PROJECT);
        let (mut uploads, mut begun) = (FuturesUnordered::new(), HashSet::new());
        let mut failed: HashMap<CheckpointId, Instant> = HashMap::new();
        let mut listing = self.unreplicated().boxed().fuse();
        let mut is_stale = false;
        loop {
            tokio::select! {
                waiting = &mut listing, if !listing.is_terminated() => {
                    failed.retain(|_, when| when.elapsed() < UPLOAD_RETRY);
                    let mut waiting = waiting.unwrap_or_default();
                    waiting.retain(|it| !failed.contains_key(&it.checkpoint));
                    let new = ready(waiting).filter(|it| begun.insert(it.checkpoint.clone()));
                    uploads.extend(new.map(|it| self.upload_in_permit(it, &admission)));
                }
                Some((checkpoint, outcome)) = uploads.next() => {
                    begun.remove(&checkpoint);
                    if let Err(error) = outcome {
                        tracing::warn!(%checkpoint, %error, "a checkpoint is not replicated yet");
                        failed.insert(checkpoint, Instant::now());
                    }
                    // Restart the listing: one that is in flight may still include this checkpoint.
                    (listing, is_stale) = (self.unreplicated().boxed().fuse(), false);
                }
                () = self.control.new_checkpoints.notified() => is_stale = true,
            }
            if is_stale && listing.is_terminated() {
                (listing, is_stale) = (self.unreplicated().boxed().fuse(), false);
            }
        }
    }

    async fn upload_in_permit(
        &self,
        it: Unreplicated,
        admission: &FairSemaphore,
    ) -> (CheckpointId, Result<()>) {
        let _permit = admission.take(it.project.as_ref().unwrap_or(HOST_PROJECT)).await;
        let outcome = self.upload(&it.checkpoint).await;
        (it.checkpoint, outcome)
    }

    /// Returns once [`Replication::run`] has nothing left to do.
    pub(super) async fn finish(&self) {
        while !self.unreplicated().await.is_ok_and(|waiting| waiting.is_empty()) {
            sleep(POLL).await;
        }
    }

    async fn unreplicated(&self) -> Result<Vec<Unreplicated>> {
        self.control.ask(ControlCall::Unreplicated).await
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
        let mut objects: Vec<Object> =
            self.control.ask(ControlCall::PlanUpload { parts: names }).await?;
        for part in parts {
            if let Some(object) = objects.iter_mut().find(|object| object.name == part.name) {
                object.disk = part.disk;
                object.bytes = self.bucket.put(&object.key, part.file).await?;
            }
        }
        self.control.ask(ControlCall::FinishUpload { checkpoint: id.into(), objects }).await
    }
}

/// Two checkpoints that share layers would each upload them. So each waits for its sandbox's older
/// ones, and for the older templates that it may be based on.
fn ready(oldest_first: Vec<Unreplicated>) -> impl Iterator<Item = Unreplicated> {
    let (mut sandboxes, mut with_templates) = (HashSet::new(), HashSet::new());
    oldest_first.into_iter().filter(move |it| {
        let waits = with_templates.contains(&None) || with_templates.contains(&it.project);
        let is_first = match &it.sandbox {
            Some(sandbox) => sandboxes.insert(sandbox.clone()),
            None => with_templates.insert(it.project.clone()),
        };
        is_first && !waits
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upload_waits_only_for_what_it_may_lie_on() {
        let waiting = [
            ("a1", Some("a"), Some("one")),
            ("a2", Some("a"), Some("one")),
            ("template", None, Some("one")),
            ("b1", Some("b"), Some("one")),
            ("c1", Some("c"), Some("two")),
            ("base", None, None),
            ("d1", Some("d"), Some("two")),
        ];
        let waiting = waiting.map(|(checkpoint, sandbox, project)| Unreplicated {
            checkpoint: checkpoint.into(),
            sandbox: sandbox.map(Into::into),
            project: project.map(Into::into),
        });
        let ready = Vec::from_iter(ready(waiting.into()).map(|it| it.checkpoint));
        assert_eq!(ready, ["a1", "template", "c1", "base"].map(CheckpointId::from));
    }
}
