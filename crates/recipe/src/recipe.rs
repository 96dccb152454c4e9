//! What to build, whichever front end it came from.
//!
//! A *word* has a Dockerfile's quotes, backslashes and `$VARIABLES`. The builder expands it, since
//! only it knows the base image's variables. [`literal`](crate::literal) makes any text a word.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recipe {
    /// The last is the result. Others are built only if it needs them.
    pub stages: Vec<Stage>,
    /// The upload that holds the build context.
    pub context: Option<String>,
    pub start: Option<Start>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = BuildStage)]
pub struct Stage {
    /// In the Dockerfile, for messages.
    pub line: Option<u32>,
    pub from: Base,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
#[schema(as = BuildCommand)]
pub enum Command {
    /// For the current shell.
    Shell(String),
    Exec(Vec<String>),
    /// A program that starts with `#!`.
    Script(String),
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
    /// A word, in octal.
    pub mode: Option<String>,
    /// Unpacks sources that are tar archives, as `ADD` does.
    #[serde(default)]
    pub extract: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
#[schema(as = CopySource)]
pub enum Source {
    /// A word, which may hold `*`, `?` and `[...]`.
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
    /// Repeated until it succeeds.
    pub ready: Option<Command>,
    /// How long that may take; 120 by default.
    #[schema(minimum = 1, maximum = 3600)]
    pub ready_timeout_s: Option<u32>,
}

/// What an image or template holds besides files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub workdir: Option<String>,
    pub shell: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            env: BTreeMap::new(),
            user: "root".into(),
            workdir: None,
            shell: vec!["/bin/sh".into(), "-c".into()],
            entrypoint: Vec::new(),
            cmd: Vec::new(),
        }
    }
}

impl Config {
    pub(crate) fn argv(&self, command: &Command) -> Vec<String> {
        const RUN_SCRIPT: &str = r#"f=/dev/shm/script.$$; printf %s "$0" >$f && chmod +x $f && $f; s=$?; rm -f $f; exit $s"#;
        match command {
            Command::Shell(text) => self.shell.iter().chain([text]).cloned().collect(),
            Command::Exec(argv) => argv.clone(),
            Command::Script(text) => ["/bin/sh", "-c", RUN_SCRIPT, text].map(String::from).into(),
        }
    }
}

impl Recipe {
    /// Whether any step copies from the build context.
    pub fn needs_context(&self) -> bool {
        self.stages.iter().flat_map(|stage| &stage.steps).any(|step| match &step.action {
            Action::Copy(CopyFiles { sources, from: None, context: None, .. }) => {
                sources.iter().any(|source| matches!(source, Source::Path(_)))
            }
            _ => false,
        })
    }
}

impl Stage {
    /// With no steps.
    pub fn only(from: Base) -> Self {
        Self { line: None, from, steps: Vec::new() }
    }

    /// All that it starts or copies from.
    pub fn bases(&self) -> impl Iterator<Item = &Base> {
        let copied = self.steps.iter().filter_map(|step| match &step.action {
            Action::Copy(copy) => copy.from.as_ref(),
            _ => None,
        });
        copied.chain([&self.from])
    }
}
