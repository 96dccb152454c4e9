//! Who is asking, and what their key allows.

use serde::{Deserialize, Serialize};
use warren_model::{Actor, Code, Key, KeyRole, ProjectId, Result, Sandbox, SandboxId, word};

use crate::tables::checkpoints::Among;
use crate::tables::made_by_another;

/// What a route needs of a key.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Permission {
    See,
    Review,
    SignIn,
    Use,
    Create,
    Manage,
    Admin,
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    No,
    /// Only for what the key made.
    Own,
    All,
}

impl Permission {
    /// Who has the permission, besides admins, and what it allows.
    #[rustfmt::skip]
    fn row(self) -> ([Reach; 4], &'static str) {
        use Reach::{All, No, Own};
        match self {
            //               owner, member, viewer, a key for one sandbox
            Self::See    => ([All, All, All, All], "see sandboxes"),
            Self::Review => ([All, All, All, No ], "read the project's usage, storage, or lists of secrets and volumes"),
            Self::SignIn => ([All, Own, Own, No ], "create or delete keys"),
            Self::Use    => ([All, Own, No,  All], "enter or change a sandbox, or read its files or output"),
            Self::Create => ([All, Own, No,  No ], "create, fork, export, prune, approve or reconfigure anything, or use a volume"),
            Self::Manage => ([All, No,  No,  No ], "manage the project's keys, secrets, webhooks or build cache"),
            Self::Admin  => ([No,  No,  No,  No ], "do this; it needs an admin key"),
        }
    }
}

/// The holder of a valid key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    pub key: Key,
    /// The key's own, unless an admin has named another.
    pub project: ProjectId,
    pub(crate) has_named_project: bool,
    /// The key's id or, for a session, that of the key which signed in.
    pub(crate) identity: String,
    /// Whether this request may reach only what the key made.
    own_only: bool,
}

impl Caller {
    pub(crate) fn new(key: Key, origin: Option<String>) -> Self {
        let (project, identity) = (key.project_id.clone(), origin.unwrap_or(key.id.clone()));
        // The narrower choice, until the route's permission is known.
        let own_only = key.role != KeyRole::Owner;
        Self { key, project, has_named_project: false, identity, own_only }
    }

    /// The caller, for a request that needs `permission`.
    pub fn permitted(self, permission: Permission) -> Result<Self> {
        Ok(Self { own_only: self.reach(permission)? == Reach::Own, ..self })
    }

    /// For a request whose body asks for more than its route does.
    pub(crate) fn require(&self, permission: Permission) -> Result<()> {
        self.reach(permission).map(drop)
    }

    fn reach(&self, permission: Permission) -> Result<Reach> {
        let ([owner, member, viewer, one_sandbox], action) = permission.row();
        if self.key.admin {
            return Ok(Reach::All);
        } else if one_sandbox == Reach::No {
            self.require_whole_project(action)?;
        }
        let reach = match self.key.role {
            KeyRole::Owner => owner,
            KeyRole::Member => member,
            KeyRole::Viewer => viewer,
        };
        if reach == Reach::No {
            let role = word(&self.key.role);
            return Err(
                Code::Forbidden.because(format!("a key with the role `{role}` cannot {action}"))
            );
        }
        Ok(reach)
    }

    pub fn require_whole_project(&self, action: &str) -> Result<()> {
        match self.key.sandbox_id {
            Some(_) => Err(Code::Forbidden
                .because(format!("a key that is limited to one sandbox cannot {action}"))),
            None => Ok(()),
        }
    }

    /// The key that must have made whatever this request reaches, if any.
    pub(crate) fn required_creator(&self) -> Option<&str> {
        self.own_only.then_some(&self.identity)
    }

    /// What a key of the build cache, or an upload's id, is stored as. Each member has its own, since
    /// whoever can write one decides what goes into the templates that use it.
    pub(crate) fn private_name(&self, name: &str) -> String {
        self.required_creator().map_or(name.into(), |member| format!("{name} of {member}"))
    }

    pub(crate) fn check_made(&self, what: &str, created_by: Option<&str>) -> Result<()> {
        match self.required_creator() {
            Some(own) if Some(own) != created_by => Err(made_by_another(what, created_by)),
            _ => Ok(()),
        }
    }

    /// Whether the key may read the private parts of what `created_by` made.
    pub(crate) fn owns(&self, created_by: Option<&str>) -> bool {
        self.key.role == KeyRole::Owner || created_by == Some(&self.identity)
    }

    /// A header's value may be a credential, so it is hidden from those who cannot use the sandbox.
    pub(crate) fn view_of(&self, mut sandbox: Sandbox) -> Sandbox {
        if !self.owns(sandbox.created_by.as_deref()) || self.reach(Permission::Use).is_err() {
            let values = sandbox.network.inject.iter_mut().flat_map(|rule| &mut rule.value);
            values.for_each(|value| *value = "(hidden)".into());
        }
        sandbox
    }

    pub(crate) fn actor(&self) -> Actor {
        Actor::key(Some(&self.identity))
    }

    pub(crate) fn may_see(&self, project: &ProjectId, sandbox: &SandboxId) -> bool {
        self.project == *project && self.key.sandbox_id.as_ref().is_none_or(|only| only == sandbox)
    }

    pub(crate) fn checkpoints(&self) -> Among<'_> {
        let project = Among::Project { id: &self.project, creator: self.required_creator() };
        self.key.sandbox_id.as_ref().map_or(project, Among::Own)
    }

    /// A key that is limited to one sandbox sees only the built-in templates.
    pub(crate) fn templates(&self) -> Option<&ProjectId> {
        self.key.sandbox_id.is_none().then_some(&self.project)
    }
}
