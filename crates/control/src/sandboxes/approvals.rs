//! Listing what the gateway holds for approval, and deciding about it.

use std::sync::Arc;

use jiff::Timestamp;
use warren_model::{
    Approval, ApprovalDecision, ApprovalState, Code, EventType, Page, Paging, Result, word,
};
use warren_node_api::NodeApi;

use super::Sandboxes;
use crate::db::{Lock, Sql};
use crate::fleet::intent::Intent;
use crate::tables::approvals::{self, ApprovalRow};
use crate::tables::sandboxes;
use crate::{Caller, Permission, policy};

impl Sandboxes {
    /// Those that are pending, oldest first.
    pub async fn approvals(
        &self,
        caller: &Caller,
        sandbox: Option<&str>,
        paging: &Paging,
    ) -> Result<Page<Approval>> {
        let only = match sandbox {
            Some(reference) => Some(self.select(caller, reference, None).await?.id().clone()),
            None => caller.key.sandbox_id.clone(),
        };
        let mut db = self.db.read().await?;
        let Page { items, next_cursor } =
            approvals::pending(&mut db, &caller.project, only.as_ref(), paging).await?;
        let view = |ApprovalRow { mut approval, created_by, .. }| {
            if !caller.owns(created_by.as_deref()) || caller.require(Permission::Create).is_err() {
                approval.held.query = None;
            }
            approval
        };
        Ok(Page { items: items.into_iter().map(view).collect(), next_cursor })
    }

    /// The decision is stored before the gateway hears of it. Sending it again changes nothing, but
    /// tells the gateway again.
    pub async fn decide_approval(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        decision: ApprovalDecision,
    ) -> Result<Approval> {
        let found = approvals::get(&mut *self.db.read().await?, id).await?;
        if found.project != caller.project {
            return Err(approvals::missing(id));
        }
        caller.check_made("sandbox", found.created_by.as_deref())?;
        let (this, caller) = (self.clone(), caller.clone());
        // In a task of its own, so that a caller who hangs up cannot leave the node unaware.
        self.tasks.run_detached(async move { this.decide(&caller, found, decision).await }).await
    }

    async fn decide(
        self: &Arc<Self>,
        caller: &Caller,
        found: ApprovalRow,
        decision: ApprovalDecision,
    ) -> Result<Approval> {
        let (id, sandbox) = (&found.approval.id, &found.approval.sandbox_id);
        let is_approved = decision != ApprovalDecision::Deny;
        let state = if is_approved { ApprovalState::Approved } else { ApprovalState::Denied };
        let mut tx = self.db.write_with(&[Lock::Sandbox(sandbox)]).await?;
        let is_first = found.approval.expires_at > Timestamp::now()
            && approvals::end(&mut tx, id, state).await?;
        if is_first {
            let event = found.event(EventType::ApprovalDecided).with("decision", word(&decision));
            event.record(&mut tx, &caller.actor()).await?;
        }
        let approval = approvals::get(&mut tx, id).await?.approval;
        if approval.state != state {
            return Err(Code::ApprovalEnded.because(match approval.state {
                ApprovalState::Pending | ApprovalState::Expired => {
                    "that request has expired".into()
                }
                ApprovalState::Cancelled => "that request no longer waits".into(),
                decided => format!("that request has been {} already", word(&decided)),
            }));
        }

        if decision == ApprovalDecision::Always && is_first {
            let row = sandboxes::get(&mut tx, sandbox).await?;
            let policy = policy::check(row.record.network.clone())?.approving(&approval.held);
            let policy = policy.map_err(|why| {
                Code::InvalidRequest.because(format!("it can be approved only once, since {why}"))
            })?;
            Self::store_policy(&mut tx, caller, &row, &policy::check(policy)?).await?;
            // The new policy releases it, with all else that it allows.
            self.commit_and_refresh(tx, sandbox).await?;
        } else {
            tx.commit().await.sql()?;
        }
        let tell =
            |api: Arc<dyn NodeApi>| async move { api.decide_approval(id, is_approved).await };
        match self.fleet.call_node(sandbox, Intent::Look, tell).await {
            Err(error) if error.code != Code::SandboxPaused => Err(error),
            _ => Ok(approval),
        }
    }
}
