//! Projects, and what they have used. An admin sees them all; any other key sees its own.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use sqlx::{query, query_scalar};
use warren_model::{
    Code, CreateProject, IdKind, Page, Paging, Project, ProjectId, Quotas, Result, UpdateProject,
    Usage, limits,
};

use super::Access;
use crate::Caller;
use crate::db::{Columns, Connection, Cursor, Lock, Row, Sql, json, now};
use crate::tables::{build_steps, pruning, usage};

const DEFAULT: &str = "default";
const DEFAULT_USAGE_PERIOD: SignedDuration = SignedDuration::from_hours(30 * 24);

fn parse(row: &Row) -> Result<Project> {
    Ok(Project {
        id: row.id("id")?,
        name: row.text("name")?,
        quotas: row.json("quotas")?,
        created_at: row.time("created_at")?,
    })
}

/// By id or name.
pub(crate) async fn find(db: &mut Connection, caller: &Caller, reference: &str) -> Result<Project> {
    let sql = "SELECT * FROM projects WHERE (id = $1 OR name = $1) AND ($2 = 1 OR id = $3)";
    let finding =
        query(sql).bind(reference).bind(i64::from(caller.key.admin)).bind(&caller.key.project_id);
    parse(
        &finding
            .fetch_optional(db)
            .await
            .sql()?
            .ok_or_else(|| Code::NotFound.because(format!("there is no project {reference:?}")))?,
    )
}

async fn insert(db: &mut Connection, name: &str, quotas: Quotas) -> Result<Project> {
    let sql =
        "INSERT INTO projects (id, name, quotas, created_at) VALUES ($1, $2, $3, $4) RETURNING *";
    let inserting =
        query(sql).bind(ProjectId::generate()).bind(name).bind(json(&quotas)?).bind(now());
    parse(&inserting.fetch_one(db).await.sql_named("project", Some(name))?)
}

pub(crate) async fn ensure_default(db: &mut Connection) -> Result<ProjectId> {
    match query_scalar("SELECT id FROM projects WHERE name = $1")
        .bind(DEFAULT)
        .fetch_optional(&mut *db)
        .await
        .sql()?
    {
        Some(id) => Ok(id),
        None => Ok(insert(db, DEFAULT, Quotas::default()).await?.id),
    }
}

impl Access {
    pub async fn create_project(&self, caller: &Caller, create: CreateProject) -> Result<Project> {
        caller.require_admin()?;
        limits::check_name(Some(&create.name), IdKind::Project)?;
        let mut tx = self.db.write().await?;
        let project = insert(&mut tx, &create.name, create.quotas.unwrap_or_default()).await?;
        tx.commit().await.sql()?;
        Ok(project)
    }

    pub async fn project(&self, caller: &Caller, reference: &str) -> Result<Project> {
        find(&mut *self.db.read().await?, caller, reference).await
    }

    /// Newest first.
    pub async fn projects(&self, caller: &Caller, paging: &Paging) -> Result<Page<Project>> {
        let cursor = Cursor::parse(paging)?;
        let sql = "SELECT * FROM projects WHERE ($1 = 1 OR id = $2) AND (created_at, id) < ($3, $4)
            ORDER BY created_at DESC, id DESC LIMIT $5";
        let listing = query(sql).bind(i64::from(caller.key.admin)).bind(&caller.key.project_id);
        let listing = listing.bind(cursor.created_at).bind(&cursor.id).bind(cursor.rows());
        let rows = listing.fetch_all(&mut *self.db.read().await?).await.sql()?;
        let projects = rows.iter().map(parse).collect::<Result<_>>()?;
        Ok(Page::cut(projects, cursor.limit, |project| {
            Cursor::after(project.created_at, &project.id)
        }))
    }

    /// Lowering a quota does not stop or delete anything that exists.
    pub async fn update_project(
        &self,
        caller: &Caller,
        reference: &str,
        update: UpdateProject,
    ) -> Result<Project> {
        let mut tx = self.db.write().await?;
        let project = find(&mut tx, caller, reference).await?;
        caller.require_admin()?;
        let sql = "UPDATE projects SET quotas = $2 WHERE id = $1";
        query(sql).bind(&project.id).bind(json(&update.quotas)?).execute(&mut *tx).await.sql()?;
        tx.commit().await.sql()?;
        Ok(Project { quotas: update.quotas, ..project })
    }

    /// Also deletes the project's keys, usage and build cache. Fails while it has a sandbox, a
    /// checkpoint or a template.
    pub async fn delete_project(&self, caller: &Caller, reference: &str) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        let project = find(&mut tx, caller, reference).await?;
        caller.require_admin()?;
        if project.name == DEFAULT {
            return Err(Code::InUse
                .because("the default project holds the admin key, and cannot be deleted"));
        }
        build_steps::clear(&mut tx, &project.id).await?;
        pruning::prune(&mut tx, Some(&project.id)).await?;
        let sql = "SELECT (SELECT COUNT(*) FROM sandboxes WHERE project_id = $1)
            + (SELECT COUNT(*) FROM template_versions WHERE project_id = $1)
            + (SELECT COUNT(*) FROM checkpoints WHERE project_id = $1)
            + (SELECT COUNT(*) FROM operations WHERE project_id = $1 AND state IN ('pending', 'running'))";
        let held: i64 = query_scalar(sql).bind(&project.id).fetch_one(&mut *tx).await.sql()?;
        if held > 0 {
            return Err(Code::InUse.because(
                "the project has sandboxes, checkpoints or templates; delete them first",
            ));
        }
        query("DELETE FROM projects WHERE id = $1")
            .bind(&project.id)
            .execute(&mut *tx)
            .await
            .sql()?;
        tx.commit().await.sql()
    }

    /// The last 30 days by default. A running sandbox's figures are up to a minute behind.
    pub async fn usage(
        &self,
        caller: &Caller,
        from: Option<Timestamp>,
        to: Option<Timestamp>,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Usage> {
        caller.require_whole_project("read usage")?;
        let to = to.unwrap_or_else(Timestamp::now).max(Timestamp::UNIX_EPOCH);
        let from = from
            .or(to.checked_sub(DEFAULT_USAGE_PERIOD).ok())
            .unwrap_or(to)
            .max(Timestamp::UNIX_EPOCH);
        if from > to {
            return Err(Code::InvalidRequest.because("`from` is later than `to`; swap them"));
        }
        usage::total(&mut *self.db.read().await?, &caller.key.project_id, from, to, metadata).await
    }
}
