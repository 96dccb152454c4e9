//! A VM from start to end, whichever VMM runs it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use warren_model::Size;

use crate::cgroup::Cgroup;
use crate::error::{Error, Result, Step, blocking};
use crate::jail::{Jail, Plan, Vmm, id_of, last_words};
use crate::monitor::Monitor;
use crate::{Cgroups, Network, Process, firecracker, qemu};

/// A cgroup stays busy for a moment after its last process has gone.
const REMOVAL_TRIES: u32 = 2000;
const REMOVAL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Vm {
    pub process: Process,
    pub network: Arc<Network>,
    pub monitor: Box<dyn Monitor>,
    pub uid: u32,
    cgroup: Cgroup,
    /// `None` for an adopted VM, whose console was lost with the server that started it.
    console: Option<Arc<File>>,
}

impl Vm {
    /// Does all that can be done before it is known what the VM will run. `directory` exists, and
    /// is named after the VM. After an error, here or in [`Vm::start`], call [`Vm::destroy`].
    pub async fn prepare(vmm: &dyn Vmm, cgroups: Cgroups, directory: &Path) -> Result<Jail> {
        let mut jail = Jail::new(directory, Some(cgroups.of_vm(&id_of(directory)))).await?;
        jail.prepare(vmm).await.map(|()| jail)
    }

    pub async fn start(vmm: &dyn Vmm, mut jail: Jail, plan: Plan) -> Result<Self> {
        let cgroup = jail.cgroup.clone().ok_or(io::ErrorKind::NotFound).step("find the cgroup")?;
        cgroup.limit(plan.size)?;
        std::os::unix::fs::chown(&plan.disk, Some(jail.uid), Some(jail.uid))
            .step("hand the disk to the VMM")?;
        let (process, monitor) = jail.start(vmm, plan).await?;
        Ok(Self {
            process,
            network: jail.network,
            monitor,
            uid: jail.uid,
            cgroup,
            console: Some(jail.console),
        })
    }

    /// Takes over a VM that an earlier server started. `None` if its VMM no longer runs.
    pub fn adopt(
        kind: warren_model::Vmm,
        cgroups: Cgroups,
        directory: &Path,
        size: Size,
        uid: u32,
    ) -> Result<Option<Self>> {
        let cgroup = cgroups.of_vm(&id_of(directory));
        let Some(process) = processes(&cgroup)?.pop() else { return Ok(None) };
        let network = match Network::of_process(process.pid()) {
            Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => {
                return Ok(None);
            }
            network => Arc::new(network?),
        };
        let monitor: Box<dyn Monitor> = match kind {
            warren_model::Vmm::Firecracker => {
                Box::new(firecracker::Api::new(process.clone(), size, uid))
            }
            warren_model::Vmm::Qemu => {
                Box::new(qemu::Control::adopt(directory, process.clone(), size))
            }
        };
        Ok(Some(Self { process, network, monitor, uid, cgroup, console: None }))
    }

    /// Ends whatever runs for the VM of `directory`, and removes its cgroup and the directory, in
    /// that order: while the directory exists, the next server knows to try again.
    pub async fn destroy(cgroups: Cgroups, directory: &Path) -> Result<()> {
        // Without the directory the VM is not ours, as in a backup restored beside its original.
        if !directory.try_exists().step("find the VM's directory")? {
            return Ok(());
        }
        let cgroup = cgroups.of_vm(&id_of(directory));
        for tries_left in (0..REMOVAL_TRIES).rev() {
            for process in processes(&cgroup)? {
                process.kill().await;
            }
            let cgroup = cgroup.clone();
            match blocking(move || cgroup.remove().step("remove the VM's cgroup")).await {
                Ok(()) => break,
                Err(_) if tries_left > 0 => tokio::time::sleep(REMOVAL_INTERVAL).await,
                Err(error) => return Err(error),
            }
        }
        tokio::fs::remove_dir_all(directory).await.step("remove the VM's directory")
    }

    /// Stops the VMM of `directory` with SIGSTOP, until [`Vm::thaw`].
    pub fn freeze(cgroups: Cgroups, directory: &Path) -> Result<()> {
        signal(cgroups, directory, Signal::STOP)
    }

    /// Keeps trying until the VMM of `directory` has been signalled. Its disk stays.
    pub async fn kill(cgroups: Cgroups, directory: &Path) {
        while signal(cgroups, directory, Signal::KILL).is_err() {
            tokio::time::sleep(REMOVAL_INTERVAL).await;
        }
    }

    pub fn thaw(cgroups: Cgroups, directory: &Path) -> Result<()> {
        signal(cgroups, directory, Signal::CONT)
    }

    pub fn controls(&self) -> Controls {
        Controls { cgroup: self.cgroup.clone(), process: self.process.clone() }
    }

    /// The tail of the console, formatted to be appended to an error. Empty if there is none.
    pub fn last_words(&self) -> String {
        self.console.as_deref().map(last_words).unwrap_or_default()
    }
}

/// Measures and controls a VMM through the host's kernel, without the VMM's cooperation.
#[derive(Clone)]
pub struct Controls {
    cgroup: Cgroup,
    process: Process,
}

impl Controls {
    pub fn cpu_time(&self) -> Option<Duration> {
        self.cgroup.cpu_time()
    }

    /// The VMM's anonymous memory, which no other VM shares and the kernel cannot reclaim.
    pub fn private_bytes(&self) -> Option<u64> {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.pid())).ok()?;
        let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
        Some(kib.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
    }

    /// The pages that the guest has touched since its launch, as runs with a start and an end.
    pub fn working_set(&self, image_bytes: u64) -> Vec<(u32, u32)> {
        crate::working_set::of(&self.process, image_bytes).unwrap_or_default()
    }

    /// Sets the VM's CPU and I/O weight to `1 / parts` of the full weight.
    pub fn divide_share(&self, parts: u32) {
        self.cgroup.divide_share(parts);
    }

    pub fn freeze(&self) {
        self.process.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.process.signal(Signal::CONT);
    }
}

fn signal(cgroups: Cgroups, directory: &Path, signal: Signal) -> Result<()> {
    let processes = processes(&cgroups.of_vm(&id_of(directory)))?;
    processes.iter().for_each(|process| process.signal(signal));
    Ok(())
}

fn processes(cgroup: &Cgroup) -> Result<Vec<Process>> {
    let mut processes = Vec::new();
    for pid in cgroup.pids()?.into_iter().filter(|pid| !is_kernel_thread(*pid)) {
        match Process::open(pid) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            opened => processes.push(opened.step("watch the VMM")?),
        }
    }
    // List again, since a pid could have been reused before it was opened.
    let still_there = cgroup.pids()?;
    processes.retain(|process| still_there.contains(&process.pid()));
    Ok(processes)
}

/// KVM puts a worker of its own in the VMM's cgroup. It cannot be killed, and ends with the VM.
fn is_kernel_thread(pid: i32) -> bool {
    const PF_KTHREAD: u64 = 0x0020_0000;
    crate::process::stat_field(pid, 9).is_ok_and(|flags| flags & PF_KTHREAD != 0)
}
