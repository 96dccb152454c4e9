//! Templates: names that point to versions. `builds` makes the versions, and `boots` readies them.

use warren_model::{Code, Page, Paging, Result, Template, template_name};

use super::Templates;
use crate::db::Lock;
use crate::tables::template_version::Version;
use crate::tables::{build_steps, templates};
use crate::{BASE, Caller, INTERPRETER};

/// A name that a project may point at a version of its own.
pub(crate) fn own_name(name: &str) -> Result<&str> {
    match template_name(name)? {
        name @ (BASE | INTERPRETER) => {
            Err(Code::NameTaken.because(format!("`{name}` is built in; choose another name")))
        }
        name => Ok(name),
    }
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
        caller.require_whole_project("tag templates")?;
        let name = own_name(name)?.to_owned();
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        let version =
            Version { name, ..templates::find(&mut tx, caller.templates(), reference).await? };
        if version.project.is_none() {
            return Err(Code::InvalidRequest
                .because("a built-in template has no other names; build a template from it"));
        }
        templates::put(&mut tx, &version).await?;
        self.db.prune_and_commit(tx).await?;
        Ok(version.into())
    }

    /// Harms no sandbox, checkpoint or template that came from it: what they need of it stays.
    pub async fn delete(&self, caller: &Caller, reference: &str) -> Result<()> {
        caller.require_whole_project("delete templates")?;
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        match templates::find(&mut tx, caller.templates(), reference).await? {
            Version { project: Some(project), .. } => {
                templates::remove(&mut tx, &project, reference).await?
            }
            // Its next use builds it again, with this release's interpreter server in it.
            Version { name, .. } if name == INTERPRETER && caller.key.admin => {
                templates::remove_built_in(&mut tx, &name).await?;
            }
            _ => return Err(Code::InUse.because("a built-in template cannot be deleted")),
        }
        self.db.prune_and_commit(tx).await
    }

    pub async fn clear_build_cache(&self, caller: &Caller) -> Result<()> {
        caller.require_whole_project("clear the build cache")?;
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        build_steps::clear(&mut tx, &caller.key.project_id).await?;
        self.db.prune_and_commit(tx).await
    }
}
