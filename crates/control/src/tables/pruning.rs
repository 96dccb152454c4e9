//! Removing the rows of checkpoints that nothing needs, which frees their files for the collector.

use sqlx::query;
use warren_model::{CheckpointId, ProjectId, Result};

use super::checkpoints::{announce_deletion, hand_on_children};
use super::objects;
use crate::db::{Connection, Lock, Sql, lock};

/// The expendable checkpoints that nothing refers to, with their projects (empty for built-ins). A
/// deleted sandbox's checkpoints stay while a live sandbox can be rolled back to them, or can undo
/// a recent step to them.
pub(crate) async fn unneeded(db: &mut Connection) -> Result<Vec<(ProjectId, CheckpointId)>> {
    let sql = "WITH RECURSIVE unused AS (SELECT id, project_id, sandbox_id, hidden FROM checkpoints c WHERE expendable = 1
            AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE checkpoint_id = c.id)
            AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE origin_id = c.id)
            AND NOT EXISTS (SELECT 1 FROM template_versions WHERE checkpoint_id = c.id)
            AND NOT EXISTS (SELECT 1 FROM build_steps WHERE checkpoint_id = c.id)
            AND (hidden = 1 OR NOT EXISTS (SELECT 1 FROM history WHERE kept = 1 AND step_id IN (
                SELECT id FROM steps WHERE before_id = c.id AND is_change = 1
                UNION ALL SELECT id FROM steps WHERE after_id = c.id AND is_change = 1)))),
        orphans AS (SELECT id FROM unused u WHERE hidden = 0
            AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = u.sandbox_id)),
        descendants (id) AS (SELECT id FROM orphans
            UNION SELECT c.id FROM checkpoints c JOIN descendants d ON c.parent_id = d.id),
        inherited (id) AS (SELECT id FROM descendants d WHERE EXISTS (SELECT 1 FROM sandboxes WHERE origin_id = d.id)
            UNION SELECT c.parent_id FROM checkpoints c JOIN inherited i ON c.id = i.id WHERE c.parent_id IS NOT NULL)
        SELECT COALESCE(project_id, ''), id FROM unused
        WHERE id NOT IN (SELECT id FROM inherited WHERE id IN (SELECT id FROM orphans))";
    sqlx::query_as(sql).fetch_all(db).await.sql()
}

/// Deletes the [`unneeded`] rows of one project or, on SQLite only, of all (`None`). True if there
/// are now files to collect.
pub(crate) async fn prune(db: &mut Connection, project: Option<&ProjectId>) -> Result<bool> {
    if let Some(project) = project {
        lock(db, Lock::CheckpointsExclusive(project)).await?;
    }
    let mut unneeded = unneeded(db).await?;
    unneeded.retain(|(owner, _)| project.is_none_or(|project| project == owner));
    for (_, id) in &unneeded {
        announce_deletion(db, id, None).await?;
        objects::release(db, id).await?;
        hand_on_children(db, id).await?;
        query("DELETE FROM checkpoints WHERE id = $1").bind(id).execute(&mut *db).await.sql()?;
    }
    Ok(!unneeded.is_empty())
}
