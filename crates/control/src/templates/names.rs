//! Templates: names that point to versions. `builds` makes the versions, and `boots` readies them.

use warren_model::{Code, EventType, Page, Paging, Result, Template, template_name};

use super::Templates;
use crate::db::{Connection, Lock, Sql};
use crate::tables::events::NewEvent;
use crate::tables::template_version::Version;
use crate::tables::{build_steps, templates};
use crate::{BASE, Caller, INTERPRETER};

/// A name that a project may point at a version of its own. Its own `docker` or `desktop` hides the
/// built-in one.
pub(crate) fn own_name(name: &str) -> Result<&str> {
    match template_name(name)? {
        name @ (BASE | INTERPRETER) => {
            Err(Code::NameTaken.because(format!("`{name}` is built in; choose another name")))
        }
        name => Ok(name),
    }
}

/// The project's own names that `reference` means, if the caller may change them all.
pub(super) async fn changeable(
    db: &mut Connection,
    caller: &Caller,
    reference: &str,
) -> Result<Vec<Version>> {
    let names = templates::own_names(db, &caller.project, reference).await?;
    for Version { name, shared, created_by, .. } in &names {
        caller.check_made("template", created_by.as_deref())?;
        if *shared && !caller.key.admin {
            return Err(Code::Forbidden.because(format!(
                "every project uses `{name}`, so only an admin key can change it"
            )));
        }
    }
    Ok(names)
}

/// Points the version's name at it, for the caller.
pub(super) async fn point(
    db: &mut Connection,
    caller: &Caller,
    version: Version,
    kind: EventType,
) -> Result<Version> {
    let (shared, created_by) = match changeable(db, caller, &version.name).await?.pop() {
        Some(earlier) => (earlier.shared, earlier.created_by),
        None => (false, Some(caller.identity.clone())),
    };
    let version = Version { shared, created_by, ..version };
    templates::put(db, &version).await?;
    version.event(kind).record(db, &caller.actor()).await.map(|()| version)
}

impl Templates {
    /// In order of name.
    pub async fn list(&self, caller: &Caller, paging: &Paging) -> Result<Page<Template>> {
        templates::list(&mut *self.db.read().await?, caller.templates(), paging).await
    }

    pub async fn get(&self, caller: &Caller, reference: &str) -> Result<Template> {
        Ok(templates::find(&mut *self.db.read().await?, caller.templates(), reference)
            .await?
            .into())
    }

    /// Points `name` at the version that `reference` means now.
    pub async fn tag(&self, caller: &Caller, name: &str, reference: &str) -> Result<Template> {
        let name = own_name(name)?.to_owned();
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        let version =
            Version { name, ..templates::find(&mut tx, caller.templates(), reference).await? };
        if version.project.as_ref() != Some(&caller.project) {
            return Err(Code::InvalidRequest.because(
                "a built-in template, or another project's, has no other names; build a template from it",
            ));
        }
        let version = point(&mut tx, caller, version, EventType::TemplateTagged).await?;
        self.db.prune_and_commit(tx).await?;
        Ok(version.into())
    }

    /// Harms no sandbox, checkpoint or template that came from it: what they need of it stays.
    pub async fn delete(&self, caller: &Caller, reference: &str) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        let found = match templates::find(&mut tx, caller.templates(), reference).await {
            Err(_) if caller.key.admin && self.first_builds.cancel(reference) => return Ok(()),
            found => found?,
        };
        let mut names = changeable(&mut tx, caller, reference).await?;
        match &found.project {
            Some(project) if *project == caller.project => {
                templates::remove(&mut tx, project, reference).await?
            }
            Some(_) => {
                return Err(Code::Forbidden.because("another project has shared that template"));
            }
            // Its next use builds it again, from this release's Dockerfile and today's packages.
            None if found.name != BASE && caller.key.admin => {
                templates::remove_built_in(&mut tx, &found.name).await?;
                names.push(found);
            }
            None => return Err(Code::InUse.because("a built-in template cannot be deleted")),
        }
        for name in &names {
            name.event(EventType::TemplateDeleted).record(&mut tx, &caller.actor()).await?;
        }
        self.db.prune_and_commit(tx).await
    }

    /// Offers a name to every project, or takes it back. What came from it is not harmed.
    pub async fn set_shared(
        &self,
        caller: &Caller,
        reference: &str,
        shared: bool,
    ) -> Result<Template> {
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        let found = templates::find(&mut tx, caller.templates(), reference).await?;
        if found.project.is_none() {
            return Err(Code::InvalidRequest.because("every project has the built-in templates"));
        } else if found.shared == shared {
            return Ok(found.into());
        }
        let version = Version { shared, ..found };
        templates::set_shared(&mut tx, &version).await?;
        let kind = if shared { EventType::TemplateShared } else { EventType::TemplateUnshared };
        version.event(kind).record(&mut tx, &caller.actor()).await?;
        tx.commit().await.sql().map(|()| version.into())
    }

    pub async fn clear_build_cache(&self, caller: &Caller) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        build_steps::clear(&mut tx, &caller.project).await?;
        let event = NewEvent::new(EventType::TemplateCacheCleared, &caller.project);
        event.record(&mut tx, &caller.actor()).await?;
        self.db.prune_and_commit(tx).await
    }
}
