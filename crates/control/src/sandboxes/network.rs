//! A sandbox's network policy, and the log of the gateway's decisions.

use std::sync::Arc;
use std::time::Duration;

use warren_gateway::Rules;
use warren_model::{Code, EventType, NetworkLog, Paging, Policy, Result};
use warren_node_api::NodeApi;

use super::Sandboxes;
use crate::db::{Connection, Lock};
use crate::fleet::intent::Intent;
use crate::policy::{check, policy_tag, summary};
use crate::tables::events::NewEvent;
use crate::tables::sandbox_row::SandboxRow;
use crate::tables::{decisions, sandboxes};
use crate::{Caller, Selected};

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
        Self::store_policy(&mut tx, &selected.caller, &selected.row, &rules).await?;
        self.commit_and_refresh(tx, selected.id()).await.map_err(|error| {
            error
                .code
                .because(format!("the policy may not be in force yet, so send it again: {error}"))
        })?;
        Ok(rules.policy().clone())
    }

    pub(super) async fn store_policy(
        tx: &mut Connection,
        caller: &Caller,
        sandbox: &SandboxRow,
        rules: &Rules,
    ) -> Result<()> {
        sandboxes::update_network(tx, &sandbox.id, rules.policy()).await?;
        let event = NewEvent::about(EventType::PolicyUpdated, sandbox);
        event.with("network", summary(rules.policy())).record(tx, &caller.actor()).await
    }

    /// Waits up to `wait` for there to be a decision after the cursor. It wakes nothing.
    pub async fn network_log(
        &self,
        selected: &Selected,
        paging: &Paging,
        wait: Duration,
    ) -> Result<NetworkLog> {
        let limit = paging.checked_limit()?;
        let after = paging.cursor.as_deref().map_or(Ok(0), str::parse).map_err(|_| {
            Code::InvalidRequest
                .because("`cursor` is not one of this log's; pass a `next_cursor` unchanged")
        })?;
        let id = selected.id();
        let last = decisions::last_seq(&mut *self.db.read().await?, id).await?;
        // A cursor beyond the end can only be from before a backup was restored.
        let after = if after > last { 0 } else { after };
        let wait = if after < last { Duration::ZERO } else { wait };
        let settle = |api: Arc<dyn NodeApi>| async move { api.settle_log(id, after, wait).await };
        let settling = self.fleet.call_node(id, Intent::Look, settle);
        match self.tasks.stopping.run_until_cancelled(settling).await {
            // It has no node at present, so nothing is added to its log.
            Some(Err(error)) if error.code == Code::SandboxPaused => {
                tokio::time::sleep(wait.min(Duration::from_secs(1))).await;
            }
            settled => settled.unwrap_or(Ok(()))?,
        }
        decisions::list(&mut *self.db.read().await?, id, after, limit).await
    }
}
