//! Safe wrappers for the system calls that `rustix` lacks, or makes awkward.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::{io, mem, ptr};

use rustix::process::Pid;
pub(crate) use warren_files::kernel::{create_files_as, poll};

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Whether `text` fits a shell pattern, with its `*`, `?` and `[...]`.
pub(crate) fn matches_pattern(pattern: &str, text: &str) -> bool {
    let (Ok(pattern), Ok(text)) = (CString::new(pattern), CString::new(text)) else { return false };
    // SAFETY: both pointers are to live strings that end in a NUL.
    unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), 0) == 0 }
}

/// Grows the mounted ext4 file system that holds `file`.
pub(crate) fn grow_ext4(file: &File, blocks: u64) -> io::Result<()> {
    const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;
    // SAFETY: this request reads one `u64` through the pointer.
    check(unsafe { libc::ioctl(file.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const blocks) })
}

/// A fanotify queue of the changes to the whole file system that holds `file`. Reads do not block.
pub(crate) fn watch_file_system(file: &File) -> io::Result<File> {
    use libc::{
        FAN_ATTRIB, FAN_CLOSE_WRITE, FAN_CREATE, FAN_DELETE, FAN_MODIFY, FAN_MOVE, FAN_ONDIR,
    };
    // SAFETY: the call takes plain numbers.
    let queue = unsafe {
        libc::fanotify_init(libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_REPORT_FID, 0)
    };
    check(queue)?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let queue = unsafe { File::from_raw_fd(queue) };
    let flags = libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM;
    let events =
        FAN_MODIFY | FAN_ATTRIB | FAN_CREATE | FAN_DELETE | FAN_MOVE | FAN_CLOSE_WRITE | FAN_ONDIR;
    // SAFETY: a null path means the file itself.
    check(unsafe {
        libc::fanotify_mark(queue.as_raw_fd(), flags, events, file.as_raw_fd(), ptr::null())
    })?;
    Ok(queue)
}

/// Mixes `entropy` into the kernel's pool, and has every later random byte depend on it.
pub(crate) fn reseed(random: &File, entropy: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }
    let info = PoolInfo { bits: 256, length: 32, bytes: entropy };
    // SAFETY: this request reads two integers and then `length` bytes, all of which `info` holds.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &raw const info) })?;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) })
}

/// Signals the process group that `member` is in.
pub(crate) fn signal_group(member: Pid, signal: i32) -> io::Result<()> {
    let group = rustix::process::getpgid(Some(member))?;
    // SAFETY: the call takes plain numbers.
    check(unsafe { libc::kill(-group.as_raw_pid(), signal) })
}

#[derive(Clone, Copy)]
pub(crate) enum Priority {
    Ordinary,
    Spinner,
    AboveSpinners,
}

/// Thread id 0 means the calling thread. Safe to call between fork and exec.
pub(crate) fn set_priority(thread: i32, priority: Priority) -> io::Result<()> {
    let (policy, level): (_, libc::c_int) = match priority {
        Priority::Ordinary => (libc::SCHED_OTHER, 0),
        Priority::Spinner => (libc::SCHED_FIFO, 98),
        Priority::AboveSpinners => (libc::SCHED_RR, 99),
    };
    // SAFETY: the kernel reads one integer through the pointer.
    check(unsafe { libc::syscall(libc::SYS_sched_setscheduler, thread, policy, &raw const level) }
        as _)
}

#[derive(PartialEq)]
pub(crate) enum Event {
    ChildEnded,
    Shutdown,
}

/// The signals that process 1 acts on. The kernel discards all others.
pub(crate) struct Signals(libc::sigset_t);

impl Signals {
    /// Must precede the first thread, so that all threads inherit the mask.
    pub(crate) fn block() -> Self {
        // SAFETY: all zeroes is the empty set, and the pointers are to a live local.
        unsafe {
            let mut set = mem::zeroed();
            // The last three are how BusyBox asks for a reboot, a halt and a power-off.
            for signal in [libc::SIGCHLD, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
                libc::sigaddset(&raw mut set, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, ptr::null_mut());
            Self(set)
        }
    }

    pub(crate) fn wait(&self) -> Event {
        let mut signal = libc::SIGCHLD;
        // SAFETY: the set is initialised, and `signal` is a live local.
        unsafe { libc::sigwait(&raw const self.0, &raw mut signal) };
        if signal == libc::SIGCHLD { Event::ChildEnded } else { Event::Shutdown }
    }
}
