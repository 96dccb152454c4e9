//! QEMU's `microvm` machine under emulation, for hosts without KVM.
//!
//! QEMU does not treat its emulator as a security boundary, so it is jailed as tightly as
//! Firecracker. It can open nothing but its own program and the descriptors that it is given.

mod control;
mod filter;
mod memory;
mod root;

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use warren_store::{Image, Store};

pub(crate) use self::control::Control;
use self::control::{DEVICE_STATE, DEVICE_STATE_PATH, SOCKET};
use self::root::Root;
use crate::error::{Result, Step, blocking};
use crate::jail::{KERNEL_ARGUMENTS, Memory, Plan, Start, Vmm};
use crate::monitor::{MAX_DEVICE_STATE_BYTES, Monitor};
use crate::spawn::{Confinement, spawn, spawn_bare};
use crate::{Jail, Process};

/// An emulated CPU does not speculate, so there is nothing to mitigate. With random addresses, the
/// emulator would translate the C library afresh for each process, which quadruples its start.
/// Clearing each new page hardens the guest only against its own programs, and is slow there too.
const EMULATION_ARGUMENTS: &str = "reboot=t mitigations=off norandmaps init_on_alloc=0";

const FIXED_ARGUMENTS: &[[&str; 2]] = &[
    ["-machine", "microvm,acpi=on,rtc=on,memory-backend=memory"],
    // With a thread for each CPU, a guest's kernel panics when it patches itself.
    ["-accel", "tcg,thread=single,tb-size=128"],
    // x86-64-v2, which many wheels need. Wider vectors are slower under emulation. Without `arat`
    // an idle guest's clock goes on ticking.
    ["-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+pclmulqdq,+rdrand,+arat"],
    ["-display", "none"],
    ["-chardev", "stdio,id=console,signal=off"],
    ["-serial", "chardev:console"],
    // What `xen-save-devices-state` writes lacks the section that a migration starts with.
    ["-global", "migration.send-configuration=off"],
    // There is no switch to announce a migration to, and the guest would wake five times to do it.
    ["-global", "migration.announce-rounds=0"],
];
const SECCOMP: [&str; 2] =
    ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"];

pub struct Qemu {
    root: Arc<Root>,
    version: String,
}

impl Qemu {
    /// Keeps a copy of QEMU and its libraries in `directory`.
    pub fn new(binary: &Path, directory: &Path) -> Result<Self> {
        Ok(Self {
            version: crate::process::version_of(binary, "--version")?,
            root: Arc::new(Root::prepare(binary, directory)?),
        })
    }
}

#[async_trait]
impl Vmm for Qemu {
    fn kind(&self) -> warren_model::Vmm {
        warren_model::Vmm::Qemu
    }

    fn version(&self) -> &str {
        &self.version
    }

    async fn start(&self, jail: &mut Jail, plan: Plan) -> Result<(Process, Box<dyn Monitor>)> {
        let (root, jail) = (self.root.clone(), jail.clone());
        let loads = matches!(plan.start, Start::Load { .. });
        let (process, control) = blocking(move || {
            let memory = match &plan.start {
                Start::Boot { .. } => {
                    Arc::new(Store::sealed_blank(u64::from(plan.size.memory_mib) << 20)?)
                }
                Start::Load { memory: Memory::Whole(whole), .. } => whole.sealed_memory()?,
                Start::Load { memory: Memory::Paged(paged), .. } => paged.file.clone(),
            };
            let command = if jail.is_bare() { root.bare_command() } else { root.command() };
            let mut invocation = Invocation { command, inherit: Vec::new() };
            invocation.describe_machine(&jail, &plan, &memory)?;
            invocation.describe_start(&plan.start)?;
            let Invocation { mut command, inherit } = invocation;
            let process = if jail.is_bare() {
                spawn_bare(&jail, command, inherit, || Ok(()))?
            } else {
                command.args(SECCOMP);
                let arrange = || root.enter().and_then(|()| filter::install(plan.size));
                spawn(&jail, command, Confinement::ByUs { inherit }, arrange)?
            };
            Ok((process.clone(), Control::new(&jail.directory, process, plan.size, memory)))
        })
        .await?;
        if loads {
            control.wait_until_loaded().await?;
        }
        Ok((process, Box::new(control)))
    }
}

struct Invocation {
    command: Command,
    inherit: Vec<OwnedFd>,
}

impl Invocation {
    fn option(&mut self, name: &str, value: String) {
        self.command.arg(name).arg(value);
    }

    /// Lets QEMU inherit the file, and returns the descriptor's number.
    fn pass(&mut self, file: std::io::Result<impl Into<OwnedFd>>) -> Result<i32> {
        let file = file.step("open a file for QEMU")?.into();
        let number = file.as_raw_fd();
        self.inherit.push(file);
        Ok(number)
    }

    /// Returns a path by which QEMU can open the file, if its uid may.
    fn pass_path(&mut self, file: std::io::Result<File>) -> Result<String> {
        Ok(format!("/proc/self/fd/{}", self.pass(file)?))
    }

    fn describe_machine(&mut self, jail: &Jail, plan: &Plan, memory: &File) -> Result<()> {
        self.command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(FIXED_ARGUMENTS.as_flattened());
        let mib = plan.size.memory_mib;
        self.option("-smp", plan.size.vcpus.to_string());
        self.option("-m", format!("{mib}M"));
        // Mapped privately, so VMs share the image until they write.
        let memory = self.pass_path(memory.try_clone())?;
        self.option(
            "-object",
            format!("memory-backend-file,id=memory,size={mib}M,share=off,mem-path={memory}"),
        );

        let disk = self.pass_path(File::open(&plan.disk))?;
        let modules = self.pass_path(Ok(plan.modules.flat(Image::Disk)?.0))?;
        for (id, path, access) in
            [("disk", disk, "werror=report"), ("modules", modules, "readonly=on")]
        {
            self.option(
                "-drive",
                format!("id={id},if=none,format=raw,file={path},file.locking=off,{access}"),
            );
            self.option("-device", format!("virtio-blk-device,drive={id}"));
        }
        let tap = self.pass(
            jail.tap.as_deref().map_or(Err(std::io::ErrorKind::NotFound.into()), File::try_clone),
        )?;
        self.option("-netdev", format!("tap,id=tap,fd={tap}"));
        self.option(
            "-device",
            format!(
                "virtio-net-device,netdev=tap,mac={}",
                crate::network::mac_text(warren_protocol::GUEST_MAC)
            ),
        );

        let directory = File::open(&jail.directory).step("open the VM's directory")?;
        let socket =
            self.pass(UnixListener::bind(crate::process::path_of(&directory).join(SOCKET)))?;
        self.option("-chardev", format!("socket,id=qmp,fd={socket},server=on,wait=off"));
        self.option("-mon", "chardev=qmp,mode=control".into());

        let state = File::create(jail.directory.join(DEVICE_STATE))
            .step("create a file for the device state")?;
        std::os::unix::fs::fchown(&state, Some(jail.uid), Some(jail.uid))
            .step("hand a file to QEMU")?;
        let state = self.pass_path(Ok(state))?;
        std::fs::write(jail.directory.join(DEVICE_STATE_PATH), state)
            .step("note the device state's path")
    }

    fn describe_start(&mut self, start: &Start) -> Result<()> {
        match start {
            Start::Boot { kernel, initramfs } => {
                for (option, file) in [("-kernel", kernel), ("-initrd", initramfs)] {
                    let path = self.pass_path(File::open(file))?;
                    self.option(option, path);
                }
                // Left to calibrate its clock on a busy host, the kernel may hang.
                let clock =
                    format!("tsc_early_khz={} tsc=reliable no_timer_check", time_stamp_khz());
                self.option("-append", format!("{KERNEL_ARGUMENTS} {EMULATION_ARGUMENTS} {clock}"));
            }
            Start::Load { device_state, .. } => {
                // A pipe, since newer versions of QEMU deprecate a plain file here.
                let (reader, mut writer) =
                    std::io::pipe().step("create a pipe for the device state")?;
                let room = device_state.len().min(MAX_DEVICE_STATE_BYTES as usize);
                rustix::pipe::fcntl_setpipe_size(&writer, room)
                    .step("size a pipe for the device state")?;
                writer.write_all(&device_state[..room]).step("write the device state")?;
                let reader = self.pass(Ok(reader))?;
                self.option("-incoming", format!("fd:{reader}"));
            }
        }
        Ok(())
    }
}

/// The rate of the host's time stamp counter, which an emulated guest reads as its own.
#[allow(unsafe_code)]
fn time_stamp_khz() -> u64 {
    // Of several readings, the one that no other thread interrupted.
    let reading = || {
        let attempts = (0..8).map(|_| {
            let before = Instant::now();
            // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
            let ticks = unsafe { std::arch::x86_64::_rdtsc() };
            (before.elapsed(), before, ticks)
        });
        attempts.min().map_or((Instant::now(), 0), |(_, time, ticks)| (time, ticks))
    };
    let (start, first) = reading();
    std::thread::sleep(Duration::from_millis(50));
    let (end, last) = reading();
    (u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos().max(1)) as u64
}
