//! The `volumes` and `volume_mounts` tables.

use sqlx::{query, query_scalar};
use warren_model::{Code, Error, Page, Paging, ProjectId, Result, SandboxId, Volume, limits};
use warren_node_api::MountedVolume;

use crate::db::{Columns, Connection, Lock, Row, Sql, lock};

const USERS_NAMED: i64 = 3;

pub(crate) struct VolumeRow {
    pub volume: Volume,
    is_being_deleted: bool,
}

impl VolumeRow {
    pub(crate) fn usable(self) -> Result<Volume> {
        if self.is_being_deleted {
            return Err(Code::NotFound.because(format!(
                "volume {:?} is being deleted; if that broke off, delete it again",
                self.volume.name
            )));
        }
        Ok(self.volume)
    }
}

fn parse(row: &Row) -> Result<Volume> {
    Ok(Volume {
        id: row.text("id")?,
        name: row.text("name")?,
        size_mib: row.number("size_mib")?,
        created_by: row.text("created_by")?,
        created_at: row.time("created_at")?,
    })
}

fn missing(reference: &str) -> Error {
    Code::NotFound.because(format!("there is no volume {reference:?}"))
}

/// By id or name.
pub(crate) async fn find(
    db: &mut Connection,
    project: &ProjectId,
    reference: &str,
) -> Result<VolumeRow> {
    let sql = "SELECT * FROM volumes WHERE project_id = $1 AND (id = $2 OR name = $2)";
    let row = query(sql).bind(project).bind(reference).fetch_optional(db).await.sql()?;
    let row = row.ok_or_else(|| missing(reference))?;
    Ok(VolumeRow { volume: parse(&row)?, is_being_deleted: row.flag("deleting")? })
}

pub(crate) async fn project_of(db: &mut Connection, id: &str) -> Result<ProjectId> {
    let finding = query_scalar("SELECT project_id FROM volumes WHERE id = $1").bind(id);
    finding.fetch_optional(db).await.sql()?.ok_or_else(|| missing(id))
}

/// In order of name.
pub(crate) async fn all(db: &mut Connection, project: &ProjectId) -> Result<Vec<Volume>> {
    let sql = "SELECT * FROM volumes WHERE project_id = $1 ORDER BY name";
    query(sql).bind(project).fetch_all(db).await.sql()?.iter().map(parse).collect()
}

pub(crate) async fn list(
    db: &mut Connection,
    project: &ProjectId,
    paging: &Paging,
) -> Result<Page<Volume>> {
    let (limit, after) = (paging.checked_limit()?, paging.cursor.as_deref().unwrap_or_default());
    let sql = "SELECT * FROM volumes WHERE project_id = $1 AND name > $2 ORDER BY name LIMIT $3";
    let rows = query(sql)
        .bind(project)
        .bind(after)
        .bind(i64::from(limit) + 1)
        .fetch_all(db)
        .await
        .sql()?;
    Ok(Page::cut(rows.iter().map(parse).collect::<Result<_>>()?, limit, |it| it.name.clone()))
}

pub(crate) async fn insert(
    db: &mut Connection,
    project: &ProjectId,
    volume: &Volume,
) -> Result<()> {
    lock(db, Lock::Project(project)).await?;
    if all(db, project).await?.len() >= limits::VOLUMES_PER_PROJECT {
        return Err(Code::QuotaExceeded.because(format!(
            "the project has {} volumes, which is the limit; delete some",
            limits::VOLUMES_PER_PROJECT
        )));
    }
    let sql = "INSERT INTO volumes (id, project_id, name, size_mib, created_by, created_at)
        VALUES ($1, $2, $3, $4, $5, $6)";
    let adding = query(sql)
        .bind(&volume.id)
        .bind(project)
        .bind(&volume.name)
        .bind(i64::from(volume.size_mib));
    let adding = adding.bind(&volume.created_by).bind(volume.created_at.as_millisecond());
    adding.execute(db).await.sql_named("volume", Some(&volume.name)).map(drop)
}

pub(crate) async fn mount(
    db: &mut Connection,
    project: &ProjectId,
    sandbox: &SandboxId,
    volumes: &[MountedVolume],
) -> Result<()> {
    for MountedVolume { id, .. } in volumes {
        lock(db, Lock::Project(project)).await?;
        find(db, project, id).await?.usable()?;
        let sql = "INSERT INTO volume_mounts (volume_id, sandbox_id) VALUES ($1, $2)";
        query(sql).bind(id).bind(sandbox).execute(&mut *db).await.sql()?;
    }
    Ok(())
}

pub(crate) async fn begin_deleting(
    db: &mut Connection,
    project: &ProjectId,
    id: &str,
) -> Result<()> {
    lock(db, Lock::Project(project)).await?;
    let sql =
        "SELECT sandbox_id FROM volume_mounts WHERE volume_id = $1 ORDER BY sandbox_id LIMIT $2";
    let users: Vec<String> =
        query_scalar(sql).bind(id).bind(USERS_NAMED).fetch_all(&mut *db).await.sql()?;
    if !users.is_empty() {
        return Err(Code::InUse.because(format!(
            "sandboxes have the volume mounted, such as {}; delete them first",
            users.join(", ")
        )));
    }
    query("UPDATE volumes SET deleting = 1 WHERE id = $1")
        .bind(id)
        .execute(db)
        .await
        .sql()
        .map(drop)
}

/// False if another request has removed it.
pub(crate) async fn remove(db: &mut Connection, id: &str) -> Result<bool> {
    let removed = query("DELETE FROM volumes WHERE id = $1").bind(id).execute(db).await.sql()?;
    Ok(removed.rows_affected() > 0)
}
