//! Starts, finds and lists commands.

mod command;
mod confinement;
mod feeding;
mod input;
mod leftovers;
mod output;
mod program;
mod streams;
mod supervisor;
mod table;

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use warren_files::connection::Connection;
use warren_files::failure::{Context, Result, failure};
use warren_files::users::User;
use warren_protocol::{
    Activity, CommandInfo, CommandSpec, FailureKind, MAX_RUNNING_COMMANDS, Outcome, Reply,
};

use self::command::Command;
use self::output::Output;
use self::streams::Streams;
use self::supervisor::{Step, Supervisor};
pub(crate) use self::table::Commands;
use crate::cgroup::Cgroup;
use crate::machine::Machine;
use crate::process::{self, ExecStatusPipe, Program};
use crate::spawn_thread;
use crate::workload::Workload;

impl Commands {
    pub(crate) fn new(workload: Arc<Workload>, machine: Arc<Machine>) -> Arc<Self> {
        let (table, output_bytes, running, busy) = Default::default();
        Arc::new(Self { workload, machine, table, output_bytes, running, busy })
    }

    pub(crate) fn start(
        self: &Arc<Self>,
        host: &Connection,
        spec: CommandSpec,
        follow: bool,
    ) -> Result<()> {
        self.run(host, spec, follow, |_| {})
    }

    fn run(
        self: &Arc<Self>,
        host: &Connection,
        spec: CommandSpec,
        follow: bool,
        adjust: impl FnOnce(&mut Program),
    ) -> Result<()> {
        let user = User::find(&spec.user)?;
        let mut program = program::prepare(&spec, &user)?;
        adjust(&mut program);
        let cgroup = self.workload.admit(host)?;
        let (command, launch) = self.launch(&spec, &user, &program, cgroup, follow)?;
        let follower = follow.then(|| command.reader(true));
        drop(program);
        if let Err(failure) = command.supply(spec.stdin.unwrap_or_default(), !spec.open_stdin) {
            // The command must not keep running with only part of its input.
            let _ = command.signal(libc::SIGKILL);
            return Err(failure);
        }
        if launch.failed() {
            command.state.lock().pid = None;
        }
        match follower {
            Some(follower) => {
                follower.send(host, 0, || Some(self.with_activity(command.outcome()?)))
            }
            None => host.reply(&Reply::Command(command.info())),
        }
    }

    /// Runs a warm-up command, and kills any processes that it left behind.
    pub(crate) fn rehearse(
        self: &Arc<Self>,
        host: &Connection,
        spec: CommandSpec,
        is_confined: bool,
    ) -> Result<()> {
        let id = spec.id.clone();
        let filter = is_confined.then(confinement::filter).transpose();
        let filter = filter.map_err(|error| failure(FailureKind::Other, error))?;
        let outcome = self.run(host, spec, true, |program| {
            (program.is_rehearsal, program.filter) = (true, filter)
        });
        // `find` fails for a command that never started, so the start's error takes precedence.
        outcome.and(self.find(&id).and_then(|command| command.signal(libc::SIGKILL)))
    }

    fn launch(
        self: &Arc<Self>,
        spec: &CommandSpec,
        user: &User,
        program: &Program,
        cgroup: Arc<Cgroup>,
        follow: bool,
    ) -> Result<(Arc<Command>, ExecStatusPipe)> {
        let Streams { child, input, outputs, terminal } =
            Streams::open(spec.terminal, user).context("the command's input and output")?;
        let input_inode = input.metadata().context("the command's input")?.ino();
        let output = Output::new(self.output_bytes.clone());
        let command = Command::new(spec, &cgroup, input, terminal, output, follow);

        let mut table = self.table.lock();
        if table.all.iter().any(|other| other.id() == spec.id) {
            let message = format!("there is already a command {}", spec.id);
            return Err(failure(FailureKind::CommandConflict, message));
        }
        if self.running() >= MAX_RUNNING_COMMANDS {
            let message = format!("{MAX_RUNNING_COMMANDS} commands are already running");
            return Err(failure(FailureKind::TooManyCommands, message));
        }
        let step = spec
            .step
            .then(|| Step { env: spec.env.clone(), file_changes: self.machine.changes.count() });
        let reaped = command.clone();
        let child = match process::spawn(program, child, &cgroup, move |end| reaped.reaped(end)) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                let message = "the sandbox has reached its limit of processes";
                return Err(failure(FailureKind::TooManyCommands, message));
            }
            other => other.context("a new process")?,
        };
        command.state.lock().pid = Some(child.pid);

        let timeout = spec.timeout_ms.map(Duration::from_millis);
        let supervisor = Supervisor {
            commands: self.clone(),
            command: command.clone(),
            cgroup: cgroup.clone(),
            pidfd: child.pidfd,
            input_inode,
            outputs,
            deadline: timeout.map(|timeout| self.workload.clock() + timeout),
            timed_out: false,
            is_rehearsal: program.is_rehearsal,
            step,
        };
        spawn_thread(move || supervisor.run()).inspect_err(|_| drop(cgroup.kill()))?;
        table.all.push(command.clone());
        self.running.fetch_add(1, Relaxed);
        self.busy.fetch_add((!command.is_service).into(), Relaxed);
        Ok((command, child.launch))
    }

    pub(crate) fn find(&self, id: &str) -> Result<Arc<Command>> {
        let found = self.table.lock().all.iter().find(|command| command.id() == id).cloned();
        found.ok_or_else(|| {
            failure(FailureKind::CommandNotFound, format!("there is no command {id}"))
        })
    }

    pub(crate) fn find_running(&self, pid: u32) -> Result<CommandInfo> {
        let all = self.table.lock().all.clone();
        let mut newest_first = all.iter().rev().map(|command| command.info());
        newest_first.find(|info| info.pid == pid && info.exit.is_none()).ok_or_else(|| {
            failure(FailureKind::CommandNotFound, format!("no command runs as process {pid}"))
        })
    }

    pub(crate) fn list(&self, host: &Connection) -> Result<()> {
        let all = self.table.lock().all.clone();
        let mut batch = host.batch();
        for command in all {
            batch.push(&Reply::Command(command.info()))?;
        }
        batch.finish(&Reply::Done)
    }

    pub(crate) fn outcome(&self, host: &Connection, id: &str) -> Result<Reply> {
        Ok(self.with_activity(self.find(id)?.wait_for_outcome(host)?))
    }

    fn with_activity(&self, outcome: Outcome) -> Reply {
        Reply::Outcome(Box::new(Outcome { activity: self.activity(false), ..outcome }))
    }

    pub(crate) fn activity(&self, may_flush: bool) -> Activity {
        // In this order, so that no write comes after both the count and the last process.
        let has_processes = self.workload.has_processes();
        let running = self.running_commands().iter().map(|command| command.id().into()).collect();
        let file_changes = self.machine.file_changes(may_flush && has_processes);
        Activity {
            file_changes,
            unsaved: self.machine.changes.are_unsaved(),
            has_processes,
            running,
        }
    }

    pub(crate) fn unattended_terminals(&self) -> usize {
        self.running_commands().iter().filter(|command| command.is_unattended_terminal()).count()
    }

    fn running_commands(&self) -> Vec<Arc<Command>> {
        if self.running() == 0 {
            return Vec::new();
        }
        let table = self.table.lock();
        table.all.iter().filter(|command| command.state.lock().exit.is_none()).cloned().collect()
    }

    pub(crate) fn busy(&self) -> usize {
        self.busy.load(Relaxed)
    }
}
