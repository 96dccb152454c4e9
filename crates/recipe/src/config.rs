//! What an image or a template holds besides files.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warren_model::limits::READY_SECONDS;

/// Template versions are compared by this JSON, so a new field must be omitted when it is unset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub workdir: Option<String>,
    pub shell: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthcheck: Option<Healthcheck>,
    /// What followed each `ONBUILD`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub triggers: Vec<String>,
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
            healthcheck: None,
            triggers: Vec::new(),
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

/// A readiness check, for a start command that is given none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = BuildHealthcheck)]
pub struct Healthcheck {
    pub command: Command,
    /// How long one try may take.
    pub timeout_s: u32,
    /// How long it may take to succeed, if that is more than the usual 120.
    pub ready_timeout_s: u32,
}

/// The options of `HEALTHCHECK`. Zero stands for Docker's default.
pub(crate) struct HealthcheckOptions {
    pub interval: Duration,
    pub timeout: Duration,
    pub start_period: Duration,
    pub retries: u32,
}

impl Healthcheck {
    /// The readiness timeout is the time that Docker would take to call the container unhealthy.
    pub(crate) fn new(command: Command, schedule: HealthcheckOptions) -> Self {
        let seconds = |time: Duration, default: u32| match time.as_secs_f64().ceil() as u32 {
            0 => default,
            seconds => seconds.min(*READY_SECONDS.end()),
        };
        let (timeout_s, interval_s) =
            (seconds(schedule.timeout, 30), seconds(schedule.interval, 30));
        let retries = if schedule.retries == 0 { 3 } else { schedule.retries };
        let ready_timeout_s = retries
            .saturating_mul(interval_s + timeout_s)
            .saturating_add(seconds(schedule.start_period, 0));
        Self { command, timeout_s, ready_timeout_s }
    }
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
