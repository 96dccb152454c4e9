//! Templates, and what their builds report.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::limits::{TEMPLATE_NAME_BYTES, check_total, invalid};
use crate::{IdKind, Result};

/// A name, and the version that it points to.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Template {
    /// With its tag, unless that is `latest`.
    pub name: String,
    /// The version, which never changes. It works in place of a name while any points to it.
    pub id: String,
    /// Whom commands run as by default.
    pub user: String,
    /// Where commands and relative paths start; the user's home if null.
    pub workdir: Option<String>,
    /// What is running when a sandbox begins.
    pub start_command: Option<Vec<String>>,
    /// The size of a sandbox that asks for none.
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// With all that it was built on, which other templates may share.
    pub stored_bytes: u64,
    /// Whether an admin has offered this name to every project.
    #[serde(default)]
    pub shared: bool,
    /// The id of the key that made this name.
    #[serde(default)]
    pub created_by: Option<String>,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateTemplate {
    pub shared: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TagTemplate {
    /// A name or id of the version to point to.
    pub template: String,
}

/// One spelling for each name: `app:latest` is `app`. Any image's name is a valid one.
pub fn template_name(name: &str) -> Result<&str> {
    check_total("name", name.len(), TEMPLATE_NAME_BYTES, "bytes")?;
    let plain = name.strip_suffix(":latest").unwrap_or(name);
    let is_letter = |c: char| c.is_ascii_alphanumeric() || "-_.:/@".contains(c);
    if !plain.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !plain.chars().all(is_letter)
        || plain.ends_with([':', '/', '@'])
        || plain.ends_with(":latest")
        || IdKind::Template.matches(plain)
    {
        return invalid(format!(
            "{name:?} cannot name a template; write NAME or NAME:TAG, in letters, digits and `-_./`"
        ));
    }
    Ok(plain)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum BuildEvent {
    /// A step begins. Each `FROM` counts as one, and the first is number 1.
    Step {
        number: usize,
        total: usize,
        summary: String,
    },
    /// The step's result was in the cache.
    Cached,
    /// How much of an image has arrived.
    Download {
        bytes: u64,
        total: u64,
    },
    /// From a command, on either stream.
    Output {
        line: String,
    },
    Note {
        message: String,
    },
}

/// A stretch of a build's events, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BuildLog {
    pub items: Vec<BuildEvent>,
    /// Pass it as `cursor` for what comes next. Null once the build is over and nothing is left.
    pub next_cursor: Option<String>,
    /// How many events after the given cursor had already been dropped.
    pub missed: u64,
}

/// An archive that builds can refer to by its id.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Upload {
    pub id: String,
    pub bytes: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_spelling_and_cannot_pass_for_a_version() {
        assert_eq!(template_name("app:latest"), Ok("app"));
        assert_eq!(template_name("example.com:5000/a/b:v1"), Ok("example.com:5000/a/b:v1"));
        for bad in
            ["", ":latest", "a:", "../a", "a b", "a:latest:latest", &IdKind::Template.generate()]
        {
            assert!(template_name(bad).is_err(), "{bad:?} passed");
        }
    }
}
