//! Shares a build's log and cancellation through the database, so that any replica can serve them.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use warren_model::{BuildLog, OperationId, OperationKind, Paging, Result};

use super::Templates;
use super::build_log::Log;
use super::running_builds::{Build, no_log};
use crate::Caller;
use crate::tables::build_logs;

const SHARING_INTERVAL: Duration = Duration::from_millis(250);

impl Templates {
    /// Never returns.
    pub(super) async fn keep_sharing(&self, build: &Build) {
        let mut shared = 0;
        while self.fleet.cluster().is_some() {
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
        if build_logs::share(&mut *self.db.autocommit().await?, &build.operation, log).await? {
            build.cancel.cancel();
        }
        Ok(())
    }

    pub(super) async fn shared_log(
        &self,
        caller: &Caller,
        id: &OperationId,
        paging: &Paging,
        wait: Duration,
    ) -> Result<BuildLog> {
        let began = Instant::now();
        loop {
            // Read before the log, which is complete by the time that its operation ends.
            let operation = self.operations.get(caller, id, Duration::ZERO).await?;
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
}
