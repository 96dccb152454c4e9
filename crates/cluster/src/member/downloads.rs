//! Downloading the checkpoints that this node lacks.
//!
//! A disk is downloaded whole. Memory is not waited for: the VM starts, what its guest touches is
//! fetched by ranged requests, and the rest follows in the background.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use warren_model::{Code, Result};
use warren_node::{Explain, Origin, blocking};
use warren_store::{Checkpoint, Source, Store, disk_beside};

use super::control::ControlClient;
use super::partial::PartialObject;
use crate::{Bucket, ControlCall, Object};

/// How long to wait for another node to replicate a checkpoint.
const TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(200);
const OBJECTS_AT_ONCE: usize = 8;
/// The rest of the memory waits until the guest has had no need of the link for this long...
const QUIET_TIME: Duration = Duration::from_secs(2);
/// ...but no longer than this in all.
const LONGEST_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Downloads {
    control: Arc<ControlClient>,
    bucket: Arc<Bucket>,
    store: Arc<Store>,
    /// By checkpoint, so that a fork's copies share one.
    under_way: Arc<Mutex<HashMap<String, Arc<Download>>>>,
}

#[derive(Default)]
struct Download {
    progress: watch::Sender<Progress>,
    /// Notified when somebody waits for all of it.
    is_wanted_whole: Notify,
}

#[derive(Clone, Default)]
enum Progress {
    #[default]
    Begun,
    Readable(Checkpoint),
    Ended(Result<Checkpoint>),
}

impl Downloads {
    pub(super) fn new(control: Arc<ControlClient>, bucket: Arc<Bucket>, store: Arc<Store>) -> Self {
        Self { control, bucket, store, under_way: Arc::default() }
    }

    /// A download has a task of its own, since it outlasts the launch that began it.
    fn join(&self, id: &str) -> Arc<Download> {
        let mut under_way = self.under_way.lock();
        let begin = || {
            let (this, id, download) = (self.clone(), id.to_owned(), Arc::<Download>::default());
            let own = download.clone();
            tokio::spawn(async move {
                let outcome = this.download(&id, &own).await;
                this.under_way.lock().remove(&id);
                own.progress.send_replace(Progress::Ended(outcome));
            });
            download
        };
        under_way.entry(id.into()).or_insert_with(begin).clone()
    }

    async fn wait(&self, id: &str, wants_whole: bool) -> Result<Checkpoint> {
        let download = self.join(id);
        if wants_whole {
            download.is_wanted_whole.notify_one();
        }
        let mut progress = download.progress.subscribe();
        loop {
            match progress.borrow_and_update().clone() {
                Progress::Ended(outcome) => return outcome,
                Progress::Readable(checkpoint) if !wants_whole => return Ok(checkpoint),
                _ => {}
            }
            progress.changed().await.map_err(|error| Code::Internal.because(error))?;
        }
    }

    async fn locate(&self, id: &str) -> Result<Vec<Object>> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            if let Some(objects) =
                self.control.ask(ControlCall::Locate { checkpoint: id.into() }).await?
            {
                return Ok(objects);
            }
            sleep(POLL).await;
        }
        Err(Code::StorageUnavailable
            .because(format!("checkpoint {id} has yet to reach the object store; try again")))
    }

    async fn download(&self, id: &str, download: &Download) -> Result<Checkpoint> {
        // An earlier download may have just ended.
        if let Ok(checkpoint) = self.store.hold(id) {
            return Ok(checkpoint);
        }
        let objects = self.locate(id).await?;
        let (mut intake, mut lacking) = (self.store.intake(id), Vec::new());
        let missed = Arc::<Notify>::default();
        for Object { name, parent, disk, key, bytes } in objects {
            if intake.lacks(&name) {
                let file = intake.add(&name, parent.into_iter().chain(disk).collect(), bytes);
                let (bucket, file) = (self.bucket.clone(), file.explain()?);
                let object = PartialObject::new(bucket, key, bytes, file, missed.clone());
                lacking.push((name, Arc::new(object)));
            }
        }
        let is_memory = |name: &str| disk_beside(name).is_some();
        let beginnings = lacking.clone().into_iter().map(|(name, object)| async move {
            if is_memory(&name) { object.fetch_ends().await } else { object.fetch_all().await }
        });
        at_once(beginnings.collect()).await?;

        lacking.retain(|(name, _)| is_memory(name));
        if lacking.iter().any(|(_, object)| !object.is_whole()) {
            let sources =
                lacking.iter().map(|(name, it)| (name.clone(), it.clone() as Arc<dyn Source>));
            let checkpoint = intake.preview(sources.collect()).explain()?;
            download.progress.send_replace(Progress::Readable(checkpoint));
            tokio::select! {
                () = download.is_wanted_whole.notified() => {}
                () = async { while timeout(QUIET_TIME, missed.notified()).await.is_ok() {} } => {}
                () = sleep(LONGEST_DELAY) => {}
            }
            let rests = lacking.into_iter().map(|(_, it)| async move { it.fetch_all().await });
            at_once(rests.collect()).await?;
        }
        blocking(move || intake.publish().explain()).await
    }
}

async fn at_once(fetches: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(fetches).buffer_unordered(OBJECTS_AT_ONCE).try_collect().await
}

#[async_trait]
impl Origin for Downloads {
    async fn fetch(&self, id: &str) -> Result<Checkpoint> {
        self.wait(id, true).await
    }

    async fn begin_fetching(&self, id: &str) -> Result<Checkpoint> {
        self.wait(id, false).await
    }
}
