//! Counts a build's steps, and describes each for the log and for its errors.

use warren_model::{Error, Result};

use super::{Backend, Event};
use crate::streams::invalid;
use crate::{Action, Base, Command};

const MAX_STEPS: usize = 1000;
/// Bounds memory: each stage keeps its variables until the build ends.
const MAX_STAGES: usize = 50;
const SUMMARY_CHARACTERS: usize = 100;

/// The totals grow when a base turns out to have `ONBUILD` instructions.
#[derive(Default)]
pub(super) struct Progress {
    begun: usize,
    steps: usize,
    stages: usize,
}

impl Progress {
    pub(super) fn expect(&mut self, stages: usize, steps: usize) -> Result<()> {
        (self.stages, self.steps) = (self.stages + stages, self.steps + steps);
        if self.steps > MAX_STEPS || self.stages > MAX_STAGES {
            return Err(invalid(format!(
                "the build has more than {MAX_STEPS} steps or {MAX_STAGES} stages"
            )));
        }
        Ok(())
    }

    /// Reports a step, and returns a function that prefixes an error with its line and summary.
    pub(super) fn begin(
        &mut self,
        backend: &dyn Backend,
        line: Option<u32>,
        summary: &str,
    ) -> impl Fn(Error) -> Error + use<> {
        self.begun += 1;
        let (number, total) = (self.begun, self.steps);
        let summary =
            String::from_iter(summary.chars().take(SUMMARY_CHARACTERS)).replace('\n', " ");
        backend.report(Event::Step { number, total, summary: &summary });
        let place = line.map_or_else(|| format!("step {number}"), |line| format!("line {line}"));
        move |error: Error| error.code.because(format!("{place}: {summary}: {error}"))
    }
}

pub(super) fn name(base: &Base) -> String {
    match base {
        Base::Scratch => "scratch".into(),
        Base::Stage(index) => format!("stage {index}"),
        Base::Name(name) | Base::Template(name) | Base::Image(name) => name.clone(),
        Base::Archive(_) => "an archive".into(),
    }
}

/// Variables' values are left out, as they may be secret.
pub(super) fn summary(action: &Action) -> String {
    let text = |command: &Command| match command {
        Command::Shell(text) | Command::Script(text) => text.trim().to_owned(),
        Command::Exec(argv) => argv.join(" "),
    };
    match action {
        Action::Run { command, .. } => format!("RUN {}", text(command)),
        Action::Copy(copy) => {
            format!("{} to {}", if copy.extract { "ADD" } else { "COPY" }, copy.destination)
        }
        Action::Env(pairs) => format!("ENV {}", Vec::from_iter(pairs.keys().cloned()).join(" ")),
        Action::Arg { name, .. } => format!("ARG {name}"),
        Action::Workdir(path) => format!("WORKDIR {path}"),
        Action::User(user) => format!("USER {user}"),
        Action::Shell(shell) => format!("SHELL {}", shell.join(" ")),
        Action::Entrypoint(command) => format!("ENTRYPOINT {}", text(command)),
        Action::Cmd(command) => format!("CMD {}", text(command)),
        Action::Healthcheck(Some(check)) => format!("HEALTHCHECK {}", text(&check.command)),
        Action::Healthcheck(None) => "HEALTHCHECK NONE".into(),
        Action::Volume(paths) => format!("VOLUME {}", paths.join(" ")),
        Action::Onbuild(instruction) => {
            format!("ONBUILD {}", instruction.split_whitespace().next().unwrap_or_default())
        }
    }
}
