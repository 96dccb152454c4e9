//! The `boots` table: a template's disk, booted at one size with one VMM, kernel and agent.

use std::collections::HashMap;

use sqlx::{query, query_scalar};
use warren_model::{CheckpointId, ProjectId, Result, Size};
use warren_node_api::NewCheckpoint;

use super::checkpoints;
use super::template_version::Version;
use crate::db::{Columns, Connection, Sql, Statement, json, now};

/// Beyond this many sizes of one version for one project, the one that was booted first is dropped.
const KEPT: i64 = 32;

/// The version's booted checkpoints of this size, by node fingerprint.
pub(crate) async fn find(
    db: &mut Connection,
    version: &Version,
    size: Size,
) -> Result<HashMap<String, CheckpointId>> {
    let sql = "SELECT fingerprint, checkpoint_id FROM boots WHERE version_id = $1 AND size = $2";
    let finding = sqlx::query_as(sql).bind(&version.id).bind(json(&size)?);
    Ok(finding.fetch_all(db).await.sql()?.into_iter().collect())
}

/// Also evicts the version's boots whose fingerprint no node has (`in_use`). If the version was
/// deleted meanwhile, the checkpoint is stored as expendable.
pub(crate) async fn insert(
    db: &mut Connection,
    version: &Version,
    checkpoint: &NewCheckpoint,
    fingerprint: &str,
    in_use: &[String],
    project: &ProjectId,
) -> Result<()> {
    checkpoints::insert_for_template(db, checkpoint, version.project.as_ref()).await?;
    query("INSERT INTO boots (checkpoint_id, version_id, size, fingerprint, created_at) VALUES ($1, $2, $3, $4, $5)")
        .bind(&checkpoint.id)
        .bind(&version.id)
        .bind(json(&checkpoint.size)?)
        .bind(fingerprint)
        .bind(now())
        .execute(&mut *db)
        .await
        .sql()?;
    let sql = "INSERT INTO boot_owners (checkpoint_id, project_id) SELECT $1, id FROM projects WHERE id = $2";
    query(sql).bind(&checkpoint.id).bind(project).execute(&mut *db).await.sql()?;
    let mut sql = Statement::new("DELETE FROM boots WHERE version_id = ");
    sql.push_bind(&version.id).push(
        " AND checkpoint_id NOT IN (SELECT checkpoint_id FROM (SELECT checkpoint_id,
            ROW_NUMBER() OVER (PARTITION BY project_id ORDER BY created_at DESC) AS age
            FROM boots LEFT JOIN boot_owners USING (checkpoint_id) WHERE version_id = $1 AND fingerprint IN ",
    );
    sql.push_list(in_use.iter().map(String::as_str).chain([fingerprint]));
    sql.push(") AS usable WHERE age <= ").push_bind(KEPT).push(") RETURNING checkpoint_id");
    let outdated = sql.build().fetch_all(&mut *db).await.sql()?;
    let outdated = outdated.iter().map(|row| row.id("checkpoint_id")).collect::<Result<_>>()?;
    checkpoints::release_all(db, outdated).await?;
    remove_orphans(db).await
}

pub(crate) async fn remove(db: &mut Connection, checkpoint: CheckpointId) -> Result<()> {
    let sql = "DELETE FROM boots WHERE checkpoint_id = $1";
    query(sql).bind(&checkpoint).execute(&mut *db).await.sql()?;
    checkpoints::release_all(db, vec![checkpoint]).await
}

pub(super) async fn remove_orphans(db: &mut Connection) -> Result<()> {
    let sql = "DELETE FROM boots WHERE version_id NOT IN (SELECT id FROM template_versions) RETURNING checkpoint_id";
    let orphans = query_scalar(sql).fetch_all(&mut *db).await.sql()?;
    checkpoints::release_all(db, orphans).await
}

#[cfg(test)]
mod tests {
    use warren_model::Cause;

    use super::*;
    use crate::db::Pools;
    use crate::tables::templates;

    fn booted(memory_mib: u32) -> NewCheckpoint {
        NewCheckpoint {
            id: format!("boot{memory_mib}").into(),
            name: None,
            note: None,
            next_step: None,
            cause: Cause::Template,
            size: Size { memory_mib, ..Size::default() },
            series: Some("series".into()),
            stored_bytes: 0,
            holder: None,
        }
    }

    #[tokio::test]
    async fn a_project_that_boots_many_sizes_pushes_out_only_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let db = Pools::open(&folder.path().join("db")).await.unwrap();
        let mut tx = db.write().await.unwrap();
        let projects = "INSERT INTO projects (id, name, quotas, created_at)
            VALUES ('quiet', 'quiet', '{}', 0), ('busy', 'busy', '{}', 0)";
        query(projects).execute(&mut *tx).await.unwrap();
        let base = Version::new("base", None, &booted(1), Default::default(), 0);
        checkpoints::insert_for_template(&mut tx, &booted(1), None).await.unwrap();
        templates::put(&mut tx, &base).await.unwrap();

        insert(&mut tx, &base, &booted(128), "host", &[], &"quiet".into()).await.unwrap();
        query("UPDATE boots SET created_at = 0").execute(&mut *tx).await.unwrap();
        for memory_mib in 200..250 {
            insert(&mut tx, &base, &booted(memory_mib), "host", &[], &"busy".into()).await.unwrap();
        }

        assert_eq!(find(&mut tx, &base, booted(128).size).await.unwrap().len(), 1);
        let kept: i64 =
            query_scalar("SELECT COUNT(*) FROM boots").fetch_one(&mut *tx).await.unwrap();
        assert_eq!(kept, KEPT + 1);
    }
}
