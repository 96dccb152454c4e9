//! A sandbox's network policy, and the log of the gateway's decisions.

use std::sync::Arc;
use std::time::Duration;

use warren_model::{Code, EventType, NetworkLog, Paging, Policy, Result};
use warren_node_api::NodeApi;

use super::Sandboxes;
use crate::Selected;
use crate::db::Lock;
use crate::fleet::intent::Intent;
use crate::policy::{check, policy_tag, summary};
use crate::tables::events::NewEvent;
use crate::tables::sandboxes;

impl Sandboxes {
    /// Returns once the policy is in force, for open connections too. It wakes nothing. With
    /// `if_match`, the policy that it replaces must have one of those tags.
    pub async fn set_network(
        self: &Arc<Self>,
        selected: &Selected,
        policy: Policy,
        if_match: Option<&[&str]>,
    ) -> Result<Policy> {
        let rules = check(policy)?;
        let mut tx = self.db.write_with(&[Lock::Sandbox(selected.id())]).await?;
        let old = sandboxes::get(&mut tx, selected.id()).await?.record.network;
        let tag = policy_tag(&old)?;
        if if_match.is_some_and(|tags| !tags.contains(&tag.as_str())) {
            return Err(Code::PreconditionFailed
                .because("the policy has changed since it was read; read it again"));
        }
        if let Err(refusal) = selected.caller.require_whole_project("widen its network policy")
            && !rules.narrows(&check(old)?)
        {
            return Err(refusal);
        }
        sandboxes::update_network(&mut tx, selected.id(), rules.policy()).await?;
        let event = NewEvent::about(EventType::PolicyUpdated, &selected.row);
        event
            .with("network", summary(rules.policy()))
            .record(&mut tx, &selected.caller.actor())
            .await?;
        self.commit_and_refresh(tx, selected.id()).await.map_err(|error| {
            error
                .code
                .because(format!("the policy may not be in force yet, so send it again: {error}"))
        })?;
        Ok(rules.policy().clone())
    }

    /// Waits up to `wait` for there to be a decision after the cursor. It wakes nothing.
    pub async fn network_log(
        &self,
        selected: &Selected,
        paging: &Paging,
        wait: Duration,
    ) -> Result<NetworkLog> {
        let limit = paging.checked_limit()? as usize;
        let after = paging.cursor.as_deref().map_or(Ok(0), str::parse).map_err(|_| {
            Code::InvalidRequest
                .because("`cursor` is not one of this log's; pass a `next_cursor` unchanged")
        })?;
        let id = selected.id();
        let read = |wait| {
            let call = move |api: Arc<dyn NodeApi>| async move {
                api.network_log(id, after, limit, wait).await
            };
            self.fleet.call_node(id, Intent::Look, call)
        };
        let log = match self.tasks.stopping.run_until_cancelled(read(wait)).await {
            Some(log) => log,
            None => read(Duration::ZERO).await,
        };
        match log {
            // Its node has gone, and the log with it.
            Err(error) if error.code == Code::SandboxPaused => {
                tokio::time::sleep(wait.min(Duration::from_secs(1))).await;
                Ok(NetworkLog { items: Vec::new(), next_cursor: after.to_string(), missed: 0 })
            }
            log => log,
        }
    }
}
