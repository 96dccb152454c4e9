//! Letting a child process outlive the server.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::Process;
use crate::cgroup::Cgroup;
use crate::error::{Result, Step};

/// Spawns a process of our own that is to outlive the server, as root.
pub(crate) fn spawn_helper(mut command: Command, cgroup: &Cgroup) -> Result<Process> {
    let cgroups = cgroup.entrances()?;
    // It has the server's name, so it may get signals that are meant for the server.
    let signals = [libc::SIGTERM, libc::SIGQUIT, libc::SIGINT, libc::SIGHUP];
    // SAFETY: the closure only makes system calls. It allocates nothing and takes no lock.
    unsafe { command.pre_exec(move || leave_server(&cgroups, &signals)) };
    Process::of_child(command.spawn().step("start the pager")?.id().cast_signed())
}

/// A host that shuts down sends SIGTERM to everything at once. A VM must last until the server has
/// paused it. The signals are blocked, since QEMU installs a handler of its own.
pub(crate) fn leave_server(cgroups: &[File], ignored: &[libc::c_int]) -> io::Result<()> {
    cgroups.iter().try_for_each(|mut membership| membership.write_all(b"0"))?;
    rustix::process::setsid()?;
    let mut set = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises `set` before the other calls read it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in ignored {
            libc::sigaddset(set.as_mut_ptr(), *signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
    }
    Ok(())
}
