//! The container baselines: `runc run`, and gVisor's `runsc run`, `checkpoint` and `restore`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use warren_model::IdKind;

use crate::api::TRUE;
use crate::floor::Floor;
use crate::host::{find_program, run};
use crate::report::{Row, Target, millis};
use crate::server::Server;

pub(crate) struct Runtime {
    name: &'static str,
    /// The runtime's binary, or the reason why this runtime is skipped.
    program: Result<PathBuf>,
    scratch: PathBuf,
    samples: Vec<f64>,
}

impl Runtime {
    /// Runs one container as a warm-up. A runtime that is absent, or that fails then, is skipped.
    pub(crate) async fn new(name: &'static str, server: &Server, scratch: &Path) -> Result<Self> {
        let (program, samples) = (find_program(name), Vec::new());
        let mut runtime = Self { name, program, scratch: scratch.into(), samples };
        if runtime.program.is_ok() && !scratch.join("rootfs").exists() {
            let floor = Floor::of(server, &server.template_boot().await?).await?;
            copy_root(&floor.disk()?, &scratch.join("rootfs"))?;
        }
        if let Err(error) = runtime.make_bundle().and_then(|()| runtime.sample()) {
            runtime.program = Err(error);
        }
        runtime.samples.clear();
        Ok(runtime)
    }

    fn bundle(&self) -> PathBuf {
        self.scratch.join(self.name)
    }

    /// Writes an OCI bundle with the runtime's defaults, except for the root and the command.
    fn make_bundle(&self) -> Result<()> {
        let (Ok(program), false) = (&self.program, self.bundle().exists()) else { return Ok(()) };
        fs::create_dir(self.bundle())?;
        run(Command::new(program).arg("spec").current_dir(self.bundle()))?;
        let file = self.bundle().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&file)?)?;
        config["root"]["path"] = serde_json::to_value(self.scratch.join("rootfs"))?;
        config["process"]["args"] = json!([TRUE]);
        config["process"]["terminal"] = false.into();
        Ok(fs::write(file, config.to_string())?)
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.bundle()).args(["--root"]).arg(self.bundle().join("state"));
        // Loopback only, like runc. Debian's runsc cannot tell namespaces apart on new kernels.
        command.args((self.name == "runsc").then_some("--network=none"));
        command
    }

    pub(crate) fn sample(&mut self) -> Result<()> {
        let Ok(program) = &self.program else { return Ok(()) };
        let mut command = self.command(program);
        command.args(["run", &container_name()]);
        let began = Instant::now();
        run(&mut command)?;
        self.samples.push(millis(began.elapsed()));
        Ok(())
    }

    pub(crate) fn compare(&self, row: Row, target: Target) -> Row {
        self.compare_as(self.name, &self.samples, row, target)
    }

    fn compare_as(&self, name: &str, samples: &[f64], row: Row, target: Target) -> Row {
        match &self.program {
            Ok(_) => row.against(name, samples, target),
            Err(why) => row.not_against(name, &format!("{why:#}"), target),
        }
    }
}

/// gVisor's checkpoint and restore, of a container that only sleeps.
pub(crate) struct Restores {
    runsc: Runtime,
    checkpoints: Vec<f64>,
    restores: Vec<f64>,
}

impl Restores {
    /// Skipped, like any runtime, if a warm-up fails.
    pub(crate) async fn new(server: &Server, scratch: &Path) -> Result<Self> {
        let runsc = Runtime::new("runsc", server, scratch).await?;
        let mut this = Self { runsc, checkpoints: Vec::new(), restores: Vec::new() };
        if let Err(error) = this.sample() {
            this.runsc.program = Err(error);
        }
        Ok(Self { checkpoints: Vec::new(), restores: Vec::new(), ..this })
    }

    pub(crate) fn sample(&mut self) -> Result<()> {
        let Ok(program) = &self.runsc.program else { return Ok(()) };
        let bundle = tempfile::tempdir_in(self.runsc.bundle())?;
        let mut config: Value =
            serde_json::from_slice(&fs::read(self.runsc.bundle().join("config.json"))?)?;
        config["process"]["args"] = json!(["/bin/sleep", "600"]);
        fs::write(bundle.path().join("config.json"), config.to_string())?;
        let timed = |arguments: &[&str], name: &str| {
            let mut command = self.runsc.command(program);
            command.current_dir(&bundle).args(arguments).arg(name);
            // A detached container would keep a pipe open.
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            let (began, status) = (Instant::now(), command.status()?);
            ensure!(status.success(), "runsc {} ended with {status}", arguments[0]);
            Ok(millis(began.elapsed()))
        };
        let delete = |name| _ = timed(&["delete", "--force"], name);
        let (first, second) = (container_name(), container_name());
        let checkpoint = timed(&["run", "--detach"], &first)
            .and_then(|_| timed(&["checkpoint", "--image-path", "image"], &first));
        delete(&first);
        self.checkpoints.push(checkpoint?);
        let restore = timed(&["restore", "--detach", "--image-path", "image"], &second);
        delete(&second);
        self.restores.push(restore?);
        Ok(())
    }

    pub(crate) fn compare_checkpoint(&self, row: Row, target: Target) -> Row {
        self.runsc.compare_as("runsc checkpoint", &self.checkpoints, row, target)
    }

    pub(crate) fn compare_restore(&self, row: Row, target: Target) -> Row {
        self.runsc.compare_as("runsc restore", &self.restores, row, target)
    }
}

fn container_name() -> String {
    format!("warren-bench-{}", IdKind::Vm.generate())
}

/// Extracts the disk's files with `debugfs`, since the host never mounts a guest's disk.
fn copy_root(disk: &Path, root: &Path) -> Result<()> {
    fs::create_dir(root)?;
    let debugfs = find_program("debugfs")?;
    run(Command::new(debugfs).args(["-R", "rdump / ."]).arg(disk).current_dir(root))?;
    // Sync now, so that writeback does not disturb a later sample.
    Ok(rustix::fs::syncfs(fs::File::open(root)?)?)
}
