//! Projects, and what they have used. An admin sees them all; any other key sees its own.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use sqlx::{query, query_scalar};
use warren_model::{
    Actor, Code, CreateProject, EventType, IdKind, Page, Paging, Project, ProjectId, Quotas,
    Result, UpdateProject, Usage, limits,
};

use super::Access;
use crate::db::{Columns, Connection, Cursor, Lock, Row, Sql, json, now};
use crate::tables::events::NewEvent;
use crate::tables::{build_steps, pruning, quotas, usage};
use crate::{Caller, Permission, UsageStep};

const DEFAULT: &str = "default";
const DEFAULT_USAGE_PERIOD: SignedDuration = SignedDuration::from_hours(30 * 24);

fn parse(row: &Row) -> Result<Project> {
    Ok(Project {
        id: row.id("id")?,
        name: row.text("name")?,
        quotas: row.json("quotas")?,
        used: None,
        created_at: row.time("created_at")?,
    })
}

/// By id or name.
pub(crate) async fn find(db: &mut Connection, caller: &Caller, reference: &str) -> Result<Project> {
    let sql = "SELECT * FROM projects WHERE (id = $1 OR name = $1) AND ($2 = 1 OR id = $3)";
    let finding =
        query(sql).bind(reference).bind(i64::from(caller.key.admin)).bind(&caller.project);
    parse(
        &finding
            .fetch_optional(db)
            .await
            .sql()?
            .ok_or_else(|| Code::NotFound.because(format!("there is no project {reference:?}")))?,
    )
}

async fn insert(db: &mut Connection, name: &str, quotas: Quotas, actor: &Actor) -> Result<Project> {
    let sql =
        "INSERT INTO projects (id, name, quotas, created_at) VALUES ($1, $2, $3, $4) RETURNING *";
    let inserting =
        query(sql).bind(ProjectId::generate()).bind(name).bind(json(&quotas)?).bind(now());
    let project = parse(&inserting.fetch_one(&mut *db).await.sql_named("project", Some(name))?)?;
    event(EventType::ProjectCreated, &project).record(db, actor).await.map(|()| project)
}

fn event(kind: EventType, project: &Project) -> NewEvent<'_> {
    let event = NewEvent::new(kind, &project.id).with("name", &*project.name);
    event.with("quotas", serde_json::to_value(project.quotas).unwrap_or_default())
}

async fn add_use(db: &mut Connection, projects: &mut [Project]) -> Result<()> {
    for project in projects {
        project.used = Some(quotas::used_by(db, &project.id).await?);
    }
    Ok(())
}

pub(crate) async fn all_with_use(db: &mut Connection) -> Result<Vec<Project>> {
    let rows = query("SELECT * FROM projects").fetch_all(&mut *db).await.sql()?;
    let mut projects = rows.iter().map(parse).collect::<Result<Vec<_>>>()?;
    add_use(db, &mut projects).await.map(|()| projects)
}

pub(crate) async fn ensure_default(db: &mut Connection) -> Result<ProjectId> {
    match query_scalar("SELECT id FROM projects WHERE name = $1")
        .bind(DEFAULT)
        .fetch_optional(&mut *db)
        .await
        .sql()?
    {
        Some(id) => Ok(id),
        None => Ok(insert(db, DEFAULT, Quotas::default(), &Actor::default()).await?.id),
    }
}

impl Access {
    pub async fn create_project(&self, caller: &Caller, create: CreateProject) -> Result<Project> {
        limits::check_name(Some(&create.name), IdKind::Project)?;
        let mut tx = self.db.write().await?;
        let project =
            insert(&mut tx, &create.name, create.quotas.unwrap_or_default(), &caller.actor())
                .await?;
        tx.commit().await.sql()?;
        Ok(project)
    }

    pub async fn project(&self, caller: &Caller, reference: &str) -> Result<Project> {
        let mut db = self.db.read().await?;
        let mut project = find(&mut db, caller, reference).await?;
        if caller.require(Permission::Review).is_ok() {
            add_use(&mut db, std::slice::from_mut(&mut project)).await?;
        }
        Ok(project)
    }

    /// The caller, acting in that project. Only an admin may name one that is not its own.
    pub async fn in_project(&self, mut caller: Caller, reference: &str) -> Result<Caller> {
        caller.project = match find(&mut *self.db.read().await?, &caller, reference).await {
            Err(error) if error.code == Code::NotFound && !caller.key.admin => {
                return Err(Code::Forbidden.because("only an admin key can act in another project"));
            }
            found => found?.id,
        };
        caller.has_named_project = true;
        Ok(caller)
    }

    /// Newest first.
    pub async fn projects(&self, caller: &Caller, paging: &Paging) -> Result<Page<Project>> {
        let cursor = Cursor::parse(paging)?;
        let sql = "SELECT * FROM projects WHERE ($1 = 1 OR id = $2) AND (created_at, id) < ($3, $4)
            ORDER BY created_at DESC, id DESC LIMIT $5";
        let listing = query(sql).bind(i64::from(caller.key.admin)).bind(&caller.project);
        let listing = listing.bind(cursor.created_at).bind(&cursor.id).bind(cursor.rows());
        let mut db = self.db.read().await?;
        let rows = listing.fetch_all(&mut *db).await.sql()?;
        let mut projects = rows.iter().map(parse).collect::<Result<Vec<_>>>()?;
        if caller.require(Permission::Review).is_ok() {
            add_use(&mut db, &mut projects).await?;
        }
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
        let sql = "UPDATE projects SET quotas = $2 WHERE id = $1";
        query(sql).bind(&project.id).bind(json(&update.quotas)?).execute(&mut *tx).await.sql()?;
        let project = Project { quotas: update.quotas, ..project };
        event(EventType::ProjectUpdated, &project).record(&mut tx, &caller.actor()).await?;
        tx.commit().await.sql().map(|()| project)
    }

    /// Also deletes the project's keys, webhooks, usage and build cache. Fails while it has a sandbox, a
    /// checkpoint or a template.
    pub async fn delete_project(&self, caller: &Caller, reference: &str) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        let project = find(&mut tx, caller, reference).await?;
        if project.name == DEFAULT {
            return Err(Code::InUse
                .because("the default project holds the admin key, and cannot be deleted"));
        }
        build_steps::clear(&mut tx, &project.id).await?;
        pruning::prune(&mut tx, Some(&project.id)).await?;
        let sql = "SELECT (SELECT COUNT(*) FROM sandboxes WHERE project_id = $1)
            + (SELECT COUNT(*) FROM volumes WHERE project_id = $1)
            + (SELECT COUNT(*) FROM template_versions WHERE project_id = $1)
            + (SELECT COUNT(*) FROM checkpoints WHERE project_id = $1)
            + (SELECT COUNT(*) FROM operations WHERE project_id = $1 AND state IN ('pending', 'running'))";
        let held: i64 = query_scalar(sql).bind(&project.id).fetch_one(&mut *tx).await.sql()?;
        if held > 0 {
            return Err(Code::InUse.because(
                "the project has sandboxes, checkpoints, templates or volumes; delete them first",
            ));
        }
        let deleting = query("DELETE FROM projects WHERE id = $1").bind(&project.id);
        deleting.execute(&mut *tx).await.sql()?;
        event(EventType::ProjectDeleted, &project).record(&mut tx, &caller.actor()).await?;
        tx.commit().await.sql()
    }

    /// The last 30 days by default. A running sandbox's figures are up to a minute behind.
    pub async fn usage(
        &self,
        caller: &Caller,
        from: Option<Timestamp>,
        to: Option<Timestamp>,
        step: Option<UsageStep>,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Vec<Usage>> {
        let to = to.unwrap_or_else(Timestamp::now).max(Timestamp::UNIX_EPOCH);
        let from = from
            .or(to.checked_sub(DEFAULT_USAGE_PERIOD).ok())
            .unwrap_or(to)
            .max(Timestamp::UNIX_EPOCH);
        if from > to {
            return Err(Code::InvalidRequest.because("`from` is later than `to`; swap them"));
        }
        usage::totals(&mut *self.db.read().await?, &caller.project, (from, to), step, metadata)
            .await
    }
}
