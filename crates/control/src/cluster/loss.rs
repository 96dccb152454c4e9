//! What a sandbox goes back to when its node is lost.

use jiff::Timestamp;
use warren_model::{Code, Result, State};
use warren_node::{Request, Standing};

use super::Intent;
use crate::db::Connection;
use crate::tables::replication::{self, Whereabouts};
use crate::tables::sandboxes::SandboxRow;

/// `was_known` is false for a node that has never joined.
pub(super) async fn after_loss(
    db: &mut Connection,
    sandbox: &SandboxRow,
    was_known: bool,
    intent: Intent<'_>,
) -> Result<Standing> {
    let (before, node) = (sandbox.record.standing.clone(), &sandbox.node);
    let is_whole = replication::holder(db, &before.checkpoint).await?.is_none();
    if is_whole && before.vm.is_none() {
        let was_starting = before.state == State::Starting
            && !matches!(intent, Intent::Submission(Request::Start));
        return Ok(if was_starting { Standing { state: State::Paused, ..before } } else { before });
    }
    if !is_whole && !was_known {
        return Err(Code::NodeUnavailable
            .because(format!("node {node} has the sandbox, and has not joined yet")));
    }
    let safest = replication::safest(db, &sandbox.id).await?.ok_or_else(|| {
        Code::StorageUnavailable.because(format!(
            "node {node} is lost, and nothing of the sandbox or its template was replicated; bring it back, or delete the sandbox"
        ))
    })?;
    Ok(rewound(before, safest, node))
}

fn rewound(before: Standing, safest: Whereabouts, node: &str) -> Standing {
    let reason = match safest {
        Whereabouts { is_template: true, .. } => {
            format!(
                "started again from its template, since node {node} was lost and none of its checkpoints was replicated"
            )
        }
        Whereabouts { ref id, created_at, .. } => {
            format!(
                "recovered from checkpoint {id}, taken at {created_at:.0}, since node {node} was lost"
            )
        }
    };
    Standing {
        displaced: before.displaced
            || matches!(before.state, State::Running | State::Pausing | State::Starting),
        preempted: before.preempted,
        state: State::Paused,
        reason: Some(reason),
        rewound: true,
        since: if before.state == State::Paused { before.since } else { Timestamp::now() },
        // A rollback that was under way has shown its next generation already.
        generation: before.generation + 1 + u32::from(before.switching),
        // It can be rolled back to, if the node returns.
        kept_checkpoint: Some(before.checkpoint).filter(|newest| *newest != safest.id),
        checkpoint: safest.id,
        vm: None,
        switching: false,
        size: before.size,
    }
}
