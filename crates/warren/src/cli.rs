//! The table of commands, with their help. Each one's arguments are beside its code.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use reqwest::header::HeaderValue;
use warren_control::DataDir;

use crate::commands::{
    Context, access, approvals, bisect, checkpoints, console, cp, diff, e2b, env, events, exec,
    export, history, jobs, mcp, network, nodes, options, port, run, sandboxes, secrets, ssh,
    storage, templates, usage, volumes,
};
use crate::host::{self, cluster, doctor, down, serve, setup, sudo};
use crate::local;
use crate::output::{self, Format};
use crate::status::{SUCCESS, Status};
use warren_model::ApprovalDecision;

/// Sandboxes for AI agents: microVMs that pause, fork and roll back.
#[derive(Parser)]
#[command(
    name = "warren",
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  warren run --in data.csv --out summary.json -- python3 -c '...'
  warren create --name box && warren shell box

WARREN_URL and WARREN_API_KEY choose a server. Without them, this machine's is used, and is set up \
and started if need be."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Where the local server keeps everything
    #[arg(long, global = true, env = "WARREN_DATA_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/warren", help_heading = "Global options")]
    data_dir: PathBuf,
    /// Print the API's own objects
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
    /// Act in this project; needs an admin key [default: your key's]
    #[arg(long = "project", global = true, env = "WARREN_PROJECT", value_name = "PROJECT")]
    #[arg(help_heading = "Global options")]
    in_project: Option<HeaderValue>,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a new sandbox, then delete the sandbox
    #[command(after_help = "\
Exits with the command's status, 124 if it timed out, or 125 if Warren failed. Ctrl-C goes to the \
command, and a second one kills it.

Examples:
  warren run -- uname -a
  warren run --in data.csv --in report.py --out summary.json -- python3 report.py data.csv
  warren run --in .:app -w app --timeout 600 -- python3 -m unittest
  warren run --allow @python -- pip install requests
  warren run --template python:3.12-slim -- python3 -V
  warren run -- gzip < big.log > big.log.gz")]
    Run(run::Run),
    /// Create a sandbox, and print its id
    #[command(after_help = "\
Examples:
  warren create --name box --memory-mib 2048 -e MODE=test --metadata team=data
  warren create --checkpoint loaded")]
    Create(sandboxes::Create),
    /// List sandboxes, newest first
    #[command(after_help = "Example:\n  warren ls --state paused --metadata team=data")]
    Ls(sandboxes::Ls),
    /// Show all about a sandbox
    Inspect(sandboxes::Inspect),
    /// Change a sandbox's name, variables, labels or other options
    #[command(
        after_help = "Example:\n  warren set box --name build -e MODE=test --unset-env DEBUG"
    )]
    Set(options::Set),
    /// Delete sandboxes
    #[command(after_help = "Example:\n  warren ls --quiet --state failed | xargs -r warren rm")]
    Rm(sandboxes::Rm),
    /// Run a command in a sandbox
    #[command(after_help = "\
Exits with the command's status, 124 if it timed out, or 125 if Warren failed. Ctrl-C goes to the \
command, and a second one kills it.

Examples:
  warren exec box -- ls -l
  warren exec box -u root -- sh -c 'dmesg | tail'
  warren exec box -t -- python3
  warren exec box --detach -- python3 -m http.server")]
    Exec(exec::Exec),
    /// List the commands that are running in a sandbox
    Ps(jobs::Ps),
    /// Print a command's output
    #[command(
        after_help = "Example:\n  warren logs box $(warren exec box --detach -- make) --follow"
    )]
    Logs(jobs::Logs),
    /// End a command, or send it a signal
    Kill(jobs::Kill),
    /// Open a login shell in a sandbox
    Shell(exec::Shell),
    /// Log in with SSH, or set up scp, rsync and editors; the sandbox needs no sshd
    #[command(after_help = "\
Examples:
  warren ssh root@box -- 'dmesg | tail'
  warren ssh --config >> ~/.ssh/config && rsync -a app box.warren:")]
    Ssh(ssh::Ssh),
    /// Copy a file or folder into or out of a sandbox
    #[command(after_help = "\
As with cp -r, a copy goes inside a destination that is a folder, and FOLDER/. means a folder's \
contents. Paths in a sandbox start at the template's WORKDIR, or else at the user's home.

Examples:
  warren cp data.csv box:
  warren cp box:/var/log .
  warren cp --checkpoint before box:notes.txt old-notes.txt")]
    Cp(cp::Cp),
    /// List a sandbox's steps: its commands, code and file writes
    History(history::History),
    /// Take back a sandbox's newest steps, with their files and memory
    #[command(after_help = "\
Examples:
  warren undo box
  warren undo box --before 12")]
    Undo(history::Undo),
    /// Find the step after which a command began to fail
    #[command(after_help = "\
It runs the command in throwaway forks that have no network, for up to 600 seconds each by default, and \
leaves the sandbox alone.

Example:
  warren bisect box -w app -- python3 -m unittest")]
    Bisect(bisect::Bisect),
    /// Give a sandbox the state of one of its forks
    #[command(after_help = "\
The sandbox keeps its id, name, policy, tokens and ports. The state that it leaves is kept as a checkpoint.

Example:
  warren promote box try-2 && warren rm try-1 try-2")]
    Promote(history::Promote),
    /// Save a sandbox and free its memory, until it is next used
    Pause(sandboxes::Pause),
    /// Wake a paused or failed sandbox
    #[command(after_help = "Example:\n  warren resume box --no-memory --memory-mib 4096")]
    Resume(sandboxes::Resume),
    /// Save a sandbox as it is now, and print the checkpoint's id
    #[command(after_help = "Example:\n  warren checkpoint box --name before")]
    Checkpoint(checkpoints::Save),
    /// List or delete checkpoints
    Checkpoints(checkpoints::List),
    /// Take a sandbox back to a checkpoint
    #[command(after_help = "\
The state that it leaves is kept as a checkpoint, so a rollback can be undone.

Example:
  warren rollback box before")]
    Rollback(checkpoints::Rollback),
    /// Make live copies of a sandbox, and print their ids
    #[command(after_help = "Example:\n  warren fork box --count 2 --name try    # try-1 and try-2")]
    Fork(sandboxes::Fork),
    /// List the files added (A), changed (M) and removed (D), or print them as a patch
    #[command(after_help = "\
Examples:
  warren diff box --step 12 --patch
  warren diff box before --path app --exclude .git
  warren diff box try-1 try-2 --path app --patch
  warren diff box --before 3 --path app --patch | git apply")]
    Diff(diff::Diff),
    /// Write a checkpoint to one file, which another installation can import
    #[command(after_help = "Example:\n  warren export before box.warren")]
    Export(export::Export),
    /// Add an exported checkpoint, and print its id; or bring this machine into a new cluster
    #[command(after_help = "\
Without a file, this machine, with all that it has, becomes the first node of a new cluster. Stop \
the server first. The database must be new, and no control replica may have started on it.

Examples:
  warren import box.warren --name moved && warren create --checkpoint moved
  warren import --database-url postgres://warren@db.example.com/warren")]
    Import {
        #[command(flatten)]
        checkpoint: export::ImportFile,
        #[command(flatten)]
        machine: cluster::JoinCluster,
    },
    /// Set what a sandbox may reach, and see what it tried
    #[command(subcommand)]
    Network(network::NetworkCommand),
    /// List the requests that wait for a person's decision
    #[command(after_help = "Example:\n  warren approvals --follow")]
    Approvals(approvals::Approvals),
    /// Let a waiting request through
    Approve(approvals::Approve),
    /// Refuse a waiting request
    Deny {
        /// As `warren approvals` shows it
        id: String,
    },
    /// Reach a server in a sandbox
    #[command(after_help = "\
Examples:
  warren port box 15432:5432      # plain TCP, on 127.0.0.1:15432
  warren port box 8000 --expose   # a URL, for HTTP and WebSockets")]
    Port(port::Port),
    /// Create, list and delete the folders that sandboxes share
    #[command(subcommand)]
    Volume(volumes::VolumeCommand),
    /// Store credentials that sandboxes can use but never see
    #[command(subcommand)]
    Secret(secrets::SecretCommand),
    /// Create, list and delete API keys
    #[command(subcommand)]
    Key(access::KeyCommand),
    /// Manage projects and their quotas
    #[command(subcommand)]
    Project(access::ProjectCommand),
    /// Show what the project has used
    #[command(after_help = "Example:\n  warren usage --from 2026-01-01 --metadata team=data")]
    Usage(usage::Usage),
    /// List what has happened, and who or what caused it
    #[command(after_help = "\
Examples:
  warren events --sandbox box
  warren events --type 'key.*' --follow")]
    Events(events::Events),
    /// Send events to a URL
    #[command(subcommand)]
    Webhook(events::WebhookCommand),
    /// Show what holds the project's space, and what deleting each thing would free
    Df,
    /// Delete the checkpoints that deleted sandboxes have left
    #[command(after_help = "\
It leaves named ones, imports, E2B's snapshots and those in a live sandbox's tree.

Example:
  warren prune --older-than 7d --yes")]
    Prune(storage::Prune),
    /// Build, list and delete the templates that sandboxes start from
    #[command(subcommand)]
    Template(templates::TemplateCommand),
    /// Print WARREN_URL and WARREN_API_KEY for the server that other commands use
    #[command(after_help = "Example:\n  eval \"$(warren env)\"")]
    Env,
    /// Use this server from E2B's SDKs
    #[command(subcommand)]
    E2b(e2b::E2bCommand),
    /// Open the web console in a browser, signed in
    Console(console::Console),
    /// Give an agent sandboxes, as an MCP server on standard input and output
    #[command(after_help = "\
The flags hold for every sandbox, and no tool can change them.

Example:
  warren mcp --allow @python --secret example@api.example.com")]
    Mcp(mcp::Mcp),
    /// List and drain the machines that sandboxes run on
    #[command(subcommand)]
    Node(nodes::NodeCommand),
    /// Get the kernel, the VMM and the base template; safe to repeat or interrupt
    Setup(host::Options),
    /// Say what this host can do, and how to mend what it cannot
    Doctor(host::Options),
    /// Run the server in the foreground, as root
    #[command(after_help = "\
SIGTERM and SIGINT pause every sandbox, then exit. SIGQUIT exits at once and leaves sandboxes \
running, for the next server to take over. The first start writes an admin key to admin.key in the \
data directory. In a cluster, SIGTERM drains a node.

Examples:
  warren serve --listen 0.0.0.0:7420 --tls-cert cert.pem --tls-key key.pem
  warren serve --role control --database-url postgres://db.example.com/warren --object-store s3://warren
  warren serve --role node --join control.example.com:7421")]
    Serve(Box<serve::Serve>),
    /// Pause every sandbox, stop the local server, and unmount its store
    Down(host::Options),
    /// Copy the database, keys, checkpoints and volumes to a new folder
    #[command(after_help = "\
The server may be running. A running sandbox is saved as of its newest checkpoint.

Example:
  warren backup /mnt/backups/monday")]
    Backup {
        /// A new or empty folder
        destination: PathBuf,
    },
    /// Fill a new data directory from a backup
    #[command(after_help = "Example:\n  warren restore /mnt/backups/monday --data-dir /srv/warren")]
    Restore {
        /// A folder that `warren backup` made
        backup: PathBuf,
    },
    /// Time this host against runc, gVisor and the bare VMM, on a server of its own
    Bench(warren_bench::Bench),
    /// Print a script that completes commands in your shell
    #[command(after_help = "Example:\n  source <(warren completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Makes the folder that a release carries beside the program, for `scripts/release`.
    #[command(hide = true)]
    Bundle {
        folder: PathBuf,
        #[command(flatten)]
        mirror: host::MirrorOptions,
    },
    /// What the server runs to serve guests' memory, in its store, with FUSE on standard input.
    #[command(hide = true)]
    Pager,
    /// What the server runs to serve guests' traffic, with a socket on standard input.
    #[command(hide = true)]
    Gateway,
    /// What the server runs to reach into a volume.
    #[command(hide = true)]
    VolumeWorker { job: String },
    /// What sudo runs: see [`sudo`].
    #[command(hide = true)]
    Elevated {
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Run through sudo, for an ordinary user: see [`local`].
    #[command(hide = true)]
    LocalGrant { if_absent: local::IfAbsent },
}

impl Cli {
    /// Runs before any other thread starts. It may re-execute the program through sudo.
    pub(crate) fn prepare_process(&self) -> Result<()> {
        use Command::*;
        match &self.command {
            Setup(_)
            | Down(_)
            | Import { checkpoint: export::ImportFile { file: None, .. }, .. }
            | Bench(_)
            | Backup { .. }
            | Restore { .. }
            | Bundle { .. } => sudo::become_root()?,
            Doctor(_) if !sudo::is_root() && sudo::needs_no_password() => sudo::become_root()?,
            Serve(serve) => return serve.prepare_process(),
            Pager => match host::run_pager()? {},
            Gateway => match host::run_gateway()? {},
            VolumeWorker { job } => match host::run_volume_worker(job)? {},
            _ => {}
        }
        host::log::warnings_to_stderr();
        Ok(())
    }

    pub(crate) async fn run(self) -> Result<Status> {
        let data_dir = DataDir::new(&self.data_dir)?;
        let format = if self.json { Format::Json } else { Format::Text };
        let project = self.in_project.filter(|project| !project.is_empty());
        let context = &Context { data_dir: data_dir.clone(), format, project };
        match self.command {
            Command::Run(run) => return run.run(context).await,
            Command::Exec(exec) => return exec.run(context).await,
            Command::Shell(shell) => return shell.run(context).await,
            Command::Cp(cp) => return cp.run(context).await,
            Command::Rm(rm) => return rm.run(context).await,
            Command::Doctor(options) => {
                return doctor::run(options.config(data_dir)?, format).await;
            }
            Command::Create(create) => create.run(context).await?,
            Command::Ls(ls) => ls.run(context).await?,
            Command::Inspect(inspect) => inspect.run(context).await?,
            Command::Set(set) => set.run(context).await?,
            Command::Env => env::run(context).await?,
            Command::Ps(ps) => ps.run(context).await?,
            Command::Logs(logs) => logs.run(context).await?,
            Command::Kill(kill) => kill.run(context).await?,
            Command::History(history) => history.run(context).await?,
            Command::Undo(undo) => undo.run(context).await?,
            Command::Bisect(bisect) => bisect.run(context).await?,
            Command::Promote(promote) => promote.run(context).await?,
            Command::Ssh(ssh) => ssh.run(context).await?,
            Command::Pause(pause) => pause.run(context).await?,
            Command::Resume(resume) => resume.run(context).await?,
            Command::Checkpoint(save) => save.run(context).await?,
            Command::Checkpoints(list) => list.run(context).await?,
            Command::Rollback(rollback) => rollback.run(context).await?,
            Command::Fork(fork) => fork.run(context).await?,
            Command::Diff(diff) => diff.run(context).await?,
            Command::Network(network) => network.run(context).await?,
            Command::Approvals(approvals) => approvals.run(context).await?,
            Command::Approve(approve) => approve.run(context).await?,
            Command::Deny { id } => approvals::decide(context, &id, ApprovalDecision::Deny).await?,
            Command::Port(port) => port.run(context).await?,
            Command::Volume(volume) => volume.run(context).await?,
            Command::Secret(secret) => secret.run(context).await?,
            Command::Key(key) => key.run(context).await?,
            Command::Project(project) => project.run(context).await?,
            Command::Usage(usage) => usage.run(context).await?,
            Command::Events(events) => events.run(context).await?,
            Command::Webhook(webhook) => webhook.run(context).await?,
            Command::Df => storage::df(context).await?,
            Command::Prune(prune) => prune.run(context).await?,
            Command::Template(template) => template.run(context).await?,
            Command::E2b(e2b) => e2b.run(context).await?,
            Command::Console(console) => console.run(context).await?,
            Command::Mcp(mcp) => mcp.run(context).await?,
            Command::Node(node) => node.run(context).await?,
            Command::Setup(options) => setup::run(options.config(data_dir)?).await?,
            Command::Serve(serve) => serve.run(data_dir).await?,
            Command::Down(options) => down::run(options.config(data_dir)?).await?,
            Command::Backup { destination } => host::backup(&data_dir, &destination).await?,
            Command::Restore { backup } => host::restore(&backup, &data_dir).await?,
            Command::Bundle { folder, mirror } => host::bundle(&folder, &mirror)?,
            Command::Export(export) => export.run(context).await?,
            Command::Import { checkpoint, machine } => match &checkpoint.file {
                Some(file) => checkpoint.run(context, file).await?,
                None => machine.run(&data_dir).await?,
            },
            Command::Pager | Command::Gateway | Command::VolumeWorker { .. } => {}
            Command::Bench(bench) => bench.run(data_dir, self.json).await?,
            Command::Completions { shell } => completions(shell)?,
            Command::LocalGrant { if_absent } => local::print_grant(&data_dir, if_absent).await?,
            Command::Elevated { arguments } => match sudo::continue_elevated(&arguments)? {},
        }
        Ok(SUCCESS)
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator would offer hidden commands too.
    let all = Cli::command();
    let mut shown = clap::Command::new("warren")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments().cloned())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, "warren", &mut script);
    output::print(String::from_utf8_lossy(&script).trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_do_not_contradict_each_other() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_flag_of_serve_is_also_a_variable() {
        let cli = Cli::command();
        let flags = cli.find_subcommand("serve").unwrap().get_arguments();
        for flag in flags.filter(|flag| !flag.is_hide_set()) {
            let name = flag.get_long().unwrap().to_uppercase().replace('-', "_");
            assert_eq!(flag.get_env().unwrap(), format!("WARREN_{name}").as_str());
        }
    }
}
