//! Starts and reaps processes.
//!
//! As process 1 the agent must wait for any child, so `std::process`, which waits for its own, is
//! not used. A process is cloned directly into its cgroup, since migrating it takes many
//! milliseconds.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::{mem, ptr};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Uid, WaitOptions, WaitStatus};
use rustix::{stdio, thread};

use crate::cgroup::Cgroup;
use crate::kernel::{Priority, set_priority};

type OnExit = Box<dyn FnOnce(WaitStatus) + Send>;

static CHILDREN: Mutex<BTreeMap<i32, OnExit>> = Mutex::new(BTreeMap::new());

/// The stack for the few calls that a child makes before `execve`.
const STACK_BYTES: usize = 64 << 10;

pub(crate) struct Program {
    /// Tried in order, as a shell tries the directories of `PATH`.
    pub paths: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub cwd: CString,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// A warm-up command keeps the agent's priority, so it runs while the workload is held.
    pub is_rehearsal: bool,
    pub filter: Option<seccompiler::BpfProgram>,
}

/// What a process gets as its descriptors 0, 1 and 2.
pub(crate) enum Stdio {
    Plain([OwnedFd; 3]),
    Terminal(OwnedFd),
}

pub(crate) struct Child {
    pub pid: Pid,
    /// Readable once the process has exited.
    pub pidfd: OwnedFd,
    pub launch: ExecStatusPipe,
}

/// A close-on-exec pipe. The child writes to it only if it cannot run the program.
pub(crate) struct ExecStatusPipe(PipeReader);

impl ExecStatusPipe {
    pub(crate) fn failed(mut self) -> bool {
        self.0.read_exact(&mut [0]).is_ok()
    }
}

/// Reaps every child that has exited, including orphans.
pub(crate) fn reap() {
    while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
        let on_exit = CHILDREN.lock().remove(&pid.as_raw_pid());
        if let Some(on_exit) = on_exit {
            on_exit(status);
        }
    }
}

/// Starts `program` in a new session. If it cannot be run, the process says why on its stderr
/// and exits with 126 or 127. `on_exit` runs on the reaper's thread, and must not block.
pub(crate) fn spawn(
    program: &Program,
    stdio: Stdio,
    cgroup: &Cgroup,
    on_exit: impl FnOnce(WaitStatus) + Send + 'static,
) -> io::Result<Child> {
    let (argv, env) = (pointers(&program.argv), pointers(&program.env));
    let (launch, report) = io::pipe()?;
    let run = || {
        let Err(error) = enter(program, &stdio).and_then(|()| execute(program, &argv, &env));
        let _ = rustix::io::write(&report, &[1]);
        give_up(program, error)
    };
    let mut birth = CloneContext { cgroup, run: &run, outcome: Err(Errno::CHILD) };
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;

    // Held until the child is listed, so that the reaper cannot take it for an orphan.
    let mut children = CHILDREN.lock();
    // SAFETY: this thread waits until `lead_session` has ended, so `birth` and `stack` outlive it.
    if unsafe { libc::clone(lead_session, top.cast(), flags, (&raw mut birth).cast()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let (pid, pidfd) = birth.outcome?;
    children.insert(pid.as_raw_pid(), Box::new(on_exit));
    Ok(Child { pid, pidfd, launch: ExecStatusPipe(launch) })
}

struct CloneContext<'a> {
    cgroup: &'a Cgroup,
    run: &'a dyn Fn() -> Infallible,
    outcome: Result<(Pid, OwnedFd), Errno>,
}

/// Creates the command's session and process group, clones the command as its own sibling, and
/// exits.
///
/// If the command were the leader, `setsid PROGRAM` would fork, and exit with 0 at once. This
/// helper shares the agent's memory and descriptors, so it costs far less than a fork.
extern "C" fn lead_session(birth: *mut c_void) -> c_int {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: `spawn` passes a `CloneContext`, and does not run until this has ended.
    let birth = unsafe { &mut *birth.cast::<CloneContext<'_>>() };
    let mut pidfd: c_int = -1;
    // SAFETY: the structure holds only integers, for which zero means "not used".
    let mut arguments: libc::clone_args = unsafe { mem::zeroed() };
    arguments.flags = CLONE_INTO_CGROUP | (libc::CLONE_PIDFD | libc::CLONE_PARENT) as u64;
    arguments.pidfd = &raw mut pidfd as u64;
    arguments.cgroup = birth.cgroup.as_fd().as_raw_fd() as u64;

    birth.outcome = rustix::process::setsid().and_then(|_| {
        // SAFETY: without CLONE_VM this is a fork. Other threads' locks stay locked in the child, so
        // it makes only system calls, allocates nothing, and never returns from this function.
        let result =
            unsafe { libc::syscall(libc::SYS_clone3, &raw mut arguments, size_of_val(&arguments)) };
        if result < 0 {
            return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
        }
        let Some(pid) = Pid::from_raw(result as i32) else { match (birth.run)() {} };
        // SAFETY: the kernel has just stored a new descriptor there, which nothing else owns.
        Ok((pid, unsafe { OwnedFd::from_raw_fd(pidfd) }))
    });
    0
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

/// In the child: sets the command's priority, stdio, directory, credentials, signals and filter. The
/// agent's other descriptors all close on `execve`.
fn enter(program: &Program, streams: &Stdio) -> Result<(), Errno> {
    if !program.is_rehearsal {
        set_priority(0, Priority::Ordinary).map_err(|_| Errno::PERM)?;
    }
    let [input, output, errors] = match streams {
        Stdio::Plain(streams) => streams.each_ref(),
        Stdio::Terminal(terminal) => {
            // Only the leader of a session can take a terminal.
            rustix::process::setsid()?;
            rustix::process::ioctl_tiocsctty(terminal)?;
            [terminal; 3]
        }
    };
    stdio::dup2_stdin(input)?;
    stdio::dup2_stdout(output)?;
    stdio::dup2_stderr(errors)?;
    rustix::process::chdir(program.cwd.as_c_str())?;
    thread::set_thread_groups(&program.groups)?;
    thread::set_thread_res_gid(program.gid, program.gid, program.gid)?;
    thread::set_thread_res_uid(program.uid, program.uid, program.uid)?;
    // SAFETY: both calls are allowed after a fork, and all zeroes is the empty set of signals.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
    }
    program.filter.iter().try_for_each(|it| seccompiler::apply_filter(it)).map_err(|_| Errno::PERM)
}

fn execute(
    program: &Program,
    argv: &[*const c_char],
    env: &[*const c_char],
) -> Result<Infallible, Errno> {
    let mut cause = Errno::NOENT;
    for path in &program.paths {
        // SAFETY: both arrays end in a null pointer, and point to the strings of `program`.
        unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
        match Errno::from_io_error(&io::Error::last_os_error()) {
            Some(Errno::NOENT | Errno::NOTDIR) | None => {}
            Some(Errno::ACCESS) => cause = Errno::ACCESS,
            Some(other) => return Err(other),
        }
    }
    Err(cause)
}

fn give_up(program: &Program, error: Errno) -> ! {
    let (code, reason) = match error {
        Errno::NOENT => (127, ": command not found\n"),
        Errno::ACCESS | Errno::PERM => (126, ": permission denied\n"),
        Errno::NOEXEC => (126, ": neither a program for this machine nor a script with #!\n"),
        Errno::TOOBIG => (126, ": the arguments or the environment are too long\n"),
        Errno::NOMEM => (126, ": out of memory\n"),
        _ => (126, ": cannot be run\n"),
    };
    let name = program.argv.first().map_or(&[][..], |name| name.as_bytes());
    let message = [&name[..name.len().min(1024)], reason.as_bytes()].map(io::IoSlice::new);
    let _ = rustix::io::writev(stdio::stderr(), &message);
    // SAFETY: ends the process at once, running none of the agent's destructors.
    unsafe { libc::_exit(code) }
}
