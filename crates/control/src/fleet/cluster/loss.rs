//! Which checkpoint and state a sandbox recovers to when its node is lost.

use warren_model::{Code, Result};
use warren_node_api::lifecycle::Input;
use warren_node_api::{Request, SandboxState};

use crate::db::Connection;
use crate::fleet::intent::Intent;
use crate::tables::replication;
use crate::tables::sandbox_row::SandboxRow;

/// `was_known` is false for a node that has never joined.
pub(super) async fn after_loss(
    db: &mut Connection,
    sandbox: &SandboxRow,
    was_known: bool,
    intent: Intent<'_>,
) -> Result<SandboxState> {
    let (record, node) = (&sandbox.record, &sandbox.node);
    let is_whole = replication::holder(db, &record.state.checkpoint).await?.is_none();
    if is_whole && record.state.phase.vm().is_none() {
        // A create simply goes on at another node.
        if matches!(intent, Intent::Submission(Request::Start)) {
            return Ok(record.state.clone());
        }
        return Ok(record.next(Input::Request(Request::Reconcile))?.0);
    }
    if !is_whole && !was_known {
        return Err(Code::NodeUnavailable
            .because(format!("node {node} has the sandbox, and has not joined yet")));
    }
    let safest = replication::recovery_point(db, &sandbox.id).await?.ok_or_else(|| {
        Code::StorageUnavailable.because(format!(
            "node {node} is lost, and nothing of the sandbox or its template was replicated; bring it back, or delete the sandbox"
        ))
    })?;
    let taken_at = Some(safest.created_at).filter(|_| !safest.is_template);
    Ok(record.next(Input::NodeLost { node: node.clone(), checkpoint: safest.id, taken_at })?.0)
}
