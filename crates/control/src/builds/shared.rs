//! In a cluster, a build's log, its cancellation and its uploads are for every replica to reach.

use std::fs::File;
use std::io::Seek;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use warren_model::{BuildLog, OperationKind, Paging, Result};

use super::uploads::{check_quota, lapsed, unwritable};
use super::{Build, Log, no_log};
use crate::cluster::Cluster;
use crate::db::Sql;
use crate::tables::{build_logs, objects, uploads};
use crate::{Caller, Control};

const SHARING_INTERVAL: Duration = Duration::from_millis(250);

impl Control {
    /// Never returns.
    pub(super) async fn keep_sharing(&self, build: &Build) {
        let mut shared = 0;
        while self.cluster().is_some() {
            let length = build.log.length();
            if self.share(build, length != shared).await.is_ok() {
                shared = length;
            }
            sleep(SHARING_INTERVAL).await;
        }
        std::future::pending().await
    }

    pub(super) async fn share(&self, build: &Build, with_log: bool) -> Result<()> {
        let log = with_log.then(|| build.log.to_json()).transpose()?;
        if build_logs::share(&mut *self.db.write_at_once().await?, &build.operation, log).await? {
            build.cancel.cancel();
        }
        Ok(())
    }

    pub(super) async fn shared_log(
        &self,
        caller: &Caller,
        id: &str,
        paging: &Paging,
        wait: Duration,
    ) -> Result<BuildLog> {
        let began = Instant::now();
        loop {
            // Read first: a log is whole before its operation ends.
            let operation = self.operation(caller, id, Duration::ZERO).await?;
            if operation.kind != OperationKind::Build {
                return Err(no_log(id));
            }
            let stored = build_logs::get(&mut *self.db.read().await?, id).await?;
            let log = stored.as_deref().map_or(Ok(Log::default()), Log::from_json)?;
            if operation.state.has_ended() {
                log.end();
            }
            let page = log.page(paging, Duration::ZERO).await?;
            if !page.items.is_empty() || page.next_cursor.is_none() || began.elapsed() >= wait {
                return Ok(page);
            }
            sleep(SHARING_INTERVAL).await;
        }
    }

    pub(super) async fn share_upload(
        &self,
        cluster: &Cluster,
        project: &str,
        id: &str,
        file: File,
    ) -> Result<()> {
        let key = objects::expect(&mut *self.db.write_at_once().await?).await?;
        let bytes = cluster.bucket.put(&key, file).await?;
        let mut tx = self.db.write().await?;
        uploads::put(&mut tx, project, id, &key, bytes).await?;
        check_quota(&uploads::sizes(&mut tx, project).await?)?;
        tx.commit().await.sql()
    }

    /// Its key and its bytes.
    pub(super) async fn shared_upload(&self, project: &str, id: &str) -> Result<(String, u64)> {
        let found = uploads::take(&mut *self.db.write_at_once().await?, project, id).await?;
        found.map(|(key, bytes)| (key, bytes.cast_unsigned())).ok_or_else(|| lapsed(id))
    }

    pub(super) async fn download_upload(
        &self,
        cluster: &Cluster,
        project: &str,
        id: &str,
    ) -> Result<File> {
        let (key, _) = self.shared_upload(project, id).await?;
        let mut file = tempfile::tempfile_in(&self.uploads.scratch).map_err(unwritable)?;
        cluster.bucket.get(&key, file.try_clone().map_err(unwritable)?).await?;
        file.rewind().map(|()| file).map_err(unwritable)
    }
}
