//! What to build, whichever front end it came from.
//!
//! A *word* has a Dockerfile's quotes, backslashes and `$VARIABLES`. The builder expands it, since
//! only it knows the base image's variables. [`literal`](crate::literal) makes any text a word.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Command;
use crate::{Healthcheck, Scope};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recipe {
    /// The last stage is the result. The others are built only if it needs them.
    pub stages: Vec<Stage>,
    /// The upload that holds the build context.
    pub context: Option<String>,
    pub start: Option<Start>,
    pub scope: Scope,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = BuildStage)]
pub struct Stage {
    /// In the Dockerfile, for messages.
    pub line: Option<u32>,
    pub from: Base,
    /// Such as `linux/arm64`; the host's by default. A stage for another can only be copied from.
    pub platform: Option<String>,
    #[serde(default)]
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
#[schema(as = BuildBase)]
pub enum Base {
    Scratch,
    /// An earlier stage, counted from zero.
    Stage(usize),
    /// A template if one has this name, and else an image.
    Name(String),
    Template(String),
    Image(String),
    /// An upload that holds an OCI layout or the output of `docker save`.
    Archive(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = BuildStep)]
pub struct Step {
    /// In the Dockerfile, for messages.
    pub line: Option<u32>,
    pub action: Action,
    /// Ignores the cache from here to the end of the stage.
    #[serde(default)]
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
#[schema(as = BuildAction)]
pub enum Action {
    Run {
        command: Command,
        /// In place of the current user.
        user: Option<String>,
        #[serde(default)]
        mounts: Vec<Mount>,
        /// The gateway refuses it everything.
        #[serde(default)]
        offline: bool,
    },
    Copy(CopyFiles),
    /// Names and words. All are expanded before any is set.
    Env(BTreeMap<String, String>),
    /// A variable for the rest of the stage, which sandboxes do not get. The value is a word.
    Arg {
        name: String,
        value: String,
    },
    /// A word. The directory is made if it is missing.
    Workdir(String),
    /// A word.
    User(String),
    Shell(Vec<String>),
    Entrypoint(Command),
    Cmd(Command),
    /// Null removes the base's.
    Healthcheck(Option<Healthcheck>),
    /// Words. These directories are made at the end of the build, if they are missing.
    Volume(Vec<String>),
    /// An instruction, for Dockerfiles that start from this stage or template.
    Onbuild(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyFiles {
    pub sources: Vec<Source>,
    /// A word. With a final slash it is a directory.
    pub destination: String,
    /// Where paths are looked up, in place of the context.
    pub from: Option<Base>,
    /// A context for this step alone.
    pub context: Option<String>,
    /// A word: a user, with an optional `:group`. Files from a context are otherwise root's.
    pub owner: Option<String>,
    /// A word, in octal or in `chmod`'s letters.
    pub mode: Option<String>,
    /// As `ADD`: unpacks sources that are tar archives, and takes URLs.
    #[serde(default)]
    pub extract: bool,
    /// Whether archives are unpacked. By default, those from URLs are not.
    pub unpack: Option<bool>,
    /// A word: `sha256:HEX` for a URL, or the start of a Git commit's id.
    pub checksum: Option<String>,
    #[serde(default)]
    pub keep_git_dir: bool,
    /// Each source keeps the directories above it.
    #[serde(default)]
    pub parents: bool,
    /// Words: patterns, as in `.dockerignore`, of what is left out.
    #[serde(default)]
    pub exclude: Vec<String>,
}

/// As in `RUN --mount`. Every text is a word.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = BuildMount)]
pub struct Mount {
    pub kind: MountKind,
    pub target: Option<String>,
    /// Where `source` is looked up, in place of the context.
    pub from: Option<Base>,
    pub source: Option<String>,
    /// Of a cache or a secret.
    pub id: Option<String>,
    /// By default, a bind and a secret are.
    pub read_only: Option<bool>,
    /// Fails the step if the build does not have the secret.
    pub required: bool,
    /// A variable that gets the secret's placeholder.
    pub env: Option<String>,
    pub mode: Option<String>,
    pub uid: Option<String>,
    pub gid: Option<String>,
    /// Of a tmpfs, such as `64m`.
    pub size: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = BuildMountKind)]
pub enum MountKind {
    #[default]
    Bind,
    Cache,
    Tmpfs,
    Secret,
    Ssh,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
#[schema(as = CopySource)]
pub enum Source {
    /// A word, which may hold `*`, `?` and `[...]`. With `extract`, it may be a URL.
    Path(String),
    /// With `expand`, variables in the content are replaced.
    Text { name: String, content: String, expand: bool },
}

/// What is already running when a sandbox begins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = TemplateStart)]
pub struct Start {
    /// `ENTRYPOINT` and `CMD` if absent.
    pub command: Option<Command>,
    /// Repeated until it succeeds. `HEALTHCHECK` if absent.
    pub ready: Option<Command>,
    /// How long that may take; 120 by default.
    #[schema(minimum = 1, maximum = 3600)]
    pub ready_timeout_s: Option<u32>,
}

impl Recipe {
    /// Whether any step reads the build context. A base's `ONBUILD` instructions may do so too.
    pub fn needs_context(&self) -> bool {
        self.stages.iter().flat_map(|stage| &stage.steps).any(|step| step.action.needs_context())
    }
}

impl Stage {
    /// A stage with no steps.
    pub fn only(from: Base) -> Self {
        Self { line: None, from, platform: None, steps: Vec::new() }
    }

    /// Every base that the stage starts, copies or mounts from.
    pub fn bases(&self) -> impl Iterator<Item = &Base> {
        self.steps.iter().flat_map(|step| step.action.origins()).chain([&self.from])
    }
}

impl Action {
    /// A `RUN` with the build's network, and no mounts.
    pub fn run(command: Command, user: Option<String>) -> Self {
        Self::Run { command, user, mounts: Vec::new(), offline: false }
    }

    pub(crate) fn origins(&self) -> Vec<&Base> {
        match self {
            Self::Copy(copy) => copy.from.iter().collect(),
            Self::Run { mounts, .. } => mounts.iter().flat_map(|mount| &mount.from).collect(),
            _ => Vec::new(),
        }
    }

    pub(crate) fn needs_context(&self) -> bool {
        match self {
            Self::Copy(CopyFiles { sources, from: None, context: None, .. }) => {
                sources.iter().any(|source| matches!(source, Source::Path(path) if !is_url(path)))
            }
            Self::Run { mounts, .. } => {
                mounts.iter().any(|mount| mount.kind == MountKind::Bind && mount.from.is_none())
            }
            _ => false,
        }
    }
}

pub(crate) fn is_url(source: &str) -> bool {
    ["http://", "https://", "git://", "ssh://", "git@"].iter().any(|it| source.starts_with(it))
}
