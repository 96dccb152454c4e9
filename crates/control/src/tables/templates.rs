//! The `template_versions` and `template_names` tables.

use sqlx::{query, query_scalar};
use warren_model::{Code, Page, Paging, ProjectId, Result, Template};

use super::template_version::{BASE, Version};
use super::{boots, checkpoints};
use crate::db::{Connection, Sql, json};

const NAMES_PER_PROJECT: i64 = 1000;

/// Selects among the templates of the project `$1`, the shared ones and the built-in ones. Of those
/// with one name, only the first in that order is seen.
macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT n.name, n.shared, n.created_by, v.*, c.has_memory, c.size FROM template_names n
             JOIN template_versions v ON v.id = n.version_id JOIN checkpoints c ON c.id = v.checkpoint_id
             WHERE (n.project_id = $1 OR ((n.project_id IS NULL OR (n.shared = 1 AND $1 IS NOT NULL))
                 AND NOT EXISTS (SELECT 1 FROM template_names o WHERE o.name = n.name AND (o.project_id = $1
                     OR (o.shared = 1 AND n.project_id IS NULL AND $1 IS NOT NULL))))) AND ",
            $rest
        )
    };
}

/// By name or id.
pub(crate) async fn lookup(
    db: &mut Connection,
    project: Option<&ProjectId>,
    reference: &str,
) -> Result<Option<Version>> {
    let name = warren_model::template_name(reference).unwrap_or(reference);
    let sql = select!("(n.name = $2 OR v.id = $2) ORDER BY n.name LIMIT 1");
    let row = query(sql).bind(project).bind(name).fetch_optional(db).await.sql()?;
    let found = row.as_ref().map(Version::parse).transpose()?;
    Ok(found.filter(|it| {
        it.project.is_some() || it.id == reference || it.name == built_in_name(reference)
    }))
}

/// The name of the built-in template that `reference` may mean.
pub(crate) fn built_in_name(reference: &str) -> &str {
    match reference {
        // Docker's own image, from which Dockerfiles copy its client.
        "docker:latest" => reference,
        _ => warren_model::template_name(reference).unwrap_or(reference),
    }
}

pub(crate) async fn find(
    db: &mut Connection,
    project: Option<&ProjectId>,
    reference: &str,
) -> Result<Version> {
    lookup(db, project, reference).await?.ok_or_else(|| match reference {
        BASE => Code::NoCapacity.because(
            "`base` is built once a node has joined, which takes a minute or two; try again",
        ),
        _ => Code::TemplateNotFound
            .because(format!("there is no template {reference:?}; build it, or use `base`")),
    })
}

/// An existing version with the same checkpoint and spec as `new`.
pub(crate) async fn twin(db: &mut Connection, new: &Version) -> Result<Option<Version>> {
    let sql = select!(
        "v.project_id = $1 AND v.checkpoint_id = $2 AND v.spec = $3 ORDER BY v.created_at DESC LIMIT 1"
    );
    let finding = query(sql).bind(&new.project).bind(&new.checkpoint).bind(json(&new.spec)?);
    finding.fetch_optional(db).await.sql()?.as_ref().map(Version::parse).transpose()
}

pub(crate) async fn list(
    db: &mut Connection,
    project: Option<&ProjectId>,
    paging: &Paging,
) -> Result<Page<Template>> {
    let limit = paging.checked_limit()?;
    let rows = query(select!("n.name > $2 ORDER BY n.name LIMIT $3"))
        .bind(project)
        .bind(paging.cursor.as_deref().unwrap_or_default())
        .bind(i64::from(limit) + 1)
        .fetch_all(db)
        .await
        .sql()?;
    let templates = rows.iter().map(|row| Version::parse(row).map(Template::from));
    Ok(Page::cut(templates.collect::<Result<_>>()?, limit, |template| template.name.clone()))
}

/// Stores the version if it is new, and points its name at it.
pub(crate) async fn put(db: &mut Connection, version: &Version) -> Result<()> {
    query(
        "INSERT INTO template_versions (id, project_id, checkpoint_id, spec, total_bytes, created_at)
         VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (id) DO NOTHING",
    )
    .bind(&version.id)
    .bind(&version.project)
    .bind(&version.checkpoint)
    .bind(json(&version.spec)?)
    .bind(version.total_bytes.cast_signed())
    .bind(version.created_at.as_millisecond())
    .execute(&mut *db)
    .await
    .sql()?;
    let sql = "INSERT INTO template_names (project_id, name, version_id, created_by) VALUES ($1, $2, $3, $4)
               ON CONFLICT (project_id, name) DO UPDATE SET version_id = excluded.version_id";
    query(sql)
        .bind(&version.project)
        .bind(&version.name)
        .bind(&version.id)
        .bind(&version.created_by)
        .execute(&mut *db)
        .await
        .sql()?;

    let counting = query_scalar("SELECT COUNT(*) FROM template_names WHERE project_id = $1");
    let names: i64 = counting.bind(&version.project).fetch_one(&mut *db).await.sql()?;
    if names > NAMES_PER_PROJECT {
        return Err(Code::QuotaExceeded.because(format!(
            "the project has {NAMES_PER_PROJECT} templates, which is the limit; delete some"
        )));
    }
    remove_nameless(db).await
}

/// The project's own name, or all its names of the version with that id.
pub(crate) async fn own_names(
    db: &mut Connection,
    project: &ProjectId,
    reference: &str,
) -> Result<Vec<Version>> {
    let name = warren_model::template_name(reference).unwrap_or(reference);
    let listing = query(select!("n.project_id = $1 AND (n.name = $2 OR v.id = $2)")).bind(project);
    listing.bind(name).fetch_all(db).await.sql()?.iter().map(Version::parse).collect()
}

pub(crate) async fn set_shared(db: &mut Connection, version: &Version) -> Result<()> {
    let sql = "UPDATE template_names SET shared = $3 WHERE project_id = $1 AND name = $2";
    let setting =
        query(sql).bind(&version.project).bind(&version.name).bind(i64::from(version.shared));
    setting.execute(db).await.sql_named("shared template", Some(&version.name)).map(drop)
}

/// Removes one name or, given an id, all that point to that version.
pub(crate) async fn remove(
    db: &mut Connection,
    project: &ProjectId,
    reference: &str,
) -> Result<()> {
    let name = warren_model::template_name(reference).unwrap_or(reference);
    let sql = "DELETE FROM template_names WHERE project_id = $1 AND (name = $2 OR version_id = $2)";
    query(sql).bind(project).bind(name).execute(&mut *db).await.sql()?;
    remove_nameless(db).await
}

pub(super) async fn remove_nameless(db: &mut Connection) -> Result<()> {
    let sql =
        "DELETE FROM template_versions WHERE id NOT IN (SELECT version_id FROM template_names)
               RETURNING checkpoint_id";
    let unneeded = query_scalar(sql).fetch_all(&mut *db).await.sql()?;
    checkpoints::release_all(db, unneeded).await?;
    boots::remove_orphans(db).await
}

pub(crate) async fn remove_built_in(db: &mut Connection, name: &str) -> Result<()> {
    let sql = "DELETE FROM template_names WHERE project_id IS NULL AND name = $1";
    query(sql).bind(name).execute(&mut *db).await.sql()?;
    remove_nameless(db).await
}
