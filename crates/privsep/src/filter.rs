//! The system calls that a worker may make. None can connect, fork or execute.

use std::collections::BTreeMap;
use std::io;

use libc::{c_int, c_long};
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

const ALLOWED: &[c_long] = &[
    // Descriptors that it was given.
    libc::SYS_accept4,
    libc::SYS_close,
    libc::SYS_getpeername,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_shutdown,
    libc::SYS_write,
    libc::SYS_writev,
    // The async runtime.
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_wait,
    libc::SYS_eventfd2,
    // Memory, threads and time.
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
    libc::SYS_tgkill,
];

/// For a worker that has folders.
pub(crate) const FILES: &[c_long] = &[
    libc::SYS_chmod,
    libc::SYS_copy_file_range,
    libc::SYS_fchmod,
    libc::SYS_fchown,
    libc::SYS_fdatasync,
    libc::SYS_flock,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_fsync,
    libc::SYS_ftruncate,
    libc::SYS_getdents64,
    libc::SYS_geteuid,
    libc::SYS_link,
    libc::SYS_linkat,
    libc::SYS_lseek,
    libc::SYS_lstat,
    libc::SYS_mkdir,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_name_to_handle_at,
    libc::SYS_newfstatat,
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_openat2,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_readlink,
    libc::SYS_readlinkat,
    libc::SYS_rename,
    libc::SYS_renameat,
    libc::SYS_rmdir,
    libc::SYS_stat,
    libc::SYS_statx,
    libc::SYS_symlink,
    libc::SYS_symlinkat,
    libc::SYS_syncfs,
    libc::SYS_unlink,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
];

pub(crate) fn install(more: &[c_long]) -> io::Result<()> {
    seccompiler::apply_filter(&program(more).map_err(io::Error::other)?).map_err(io::Error::other)
}

fn program(more: &[c_long]) -> Result<BpfProgram, BackendError> {
    let when = |argument, test, value: c_int| {
        SeccompRule::new(vec![SeccompCondition::new(argument, Dword, test, value as u64)?])
    };
    let without = |argument, flag: c_int| when(argument, MaskedEq(flag as u64), 0);
    let fcntl = [libc::F_GETFD, libc::F_SETFD, libc::F_GETFL, libc::F_SETFL, libc::F_DUPFD_CLOEXEC];
    let options = [libc::SOL_SOCKET, libc::SOL_TCP];
    let limited = [
        (libc::SYS_clone, vec![when(0, MaskedEq(libc::CLONE_THREAD as u64), libc::CLONE_THREAD)]),
        (libc::SYS_fcntl, fcntl.map(|command| when(1, Eq, command)).into()),
        (libc::SYS_ioctl, vec![when(1, Eq, libc::FIONBIO as c_int)]),
        (libc::SYS_mmap, vec![without(2, libc::PROT_EXEC)]),
        (libc::SYS_mprotect, vec![without(2, libc::PROT_EXEC)]),
        (libc::SYS_prctl, vec![when(0, Eq, libc::PR_SET_NAME)]),
        // With that flag, sending connects.
        (libc::SYS_sendmsg, vec![without(2, libc::MSG_FASTOPEN)]),
        (libc::SYS_sendto, vec![without(3, libc::MSG_FASTOPEN)]),
        (libc::SYS_setsockopt, options.map(|level| when(1, Eq, level)).into()),
        (libc::SYS_socketpair, vec![when(0, Eq, libc::AF_UNIX)]),
    ];
    let mut rules = BTreeMap::from_iter(ALLOWED.iter().chain(more).map(|&call| (call, Vec::new())));
    for (call, alternatives) in limited {
        rules.insert(call, alternatives.into_iter().collect::<Result<_, _>>()?);
    }
    // The C library then falls back from `clone3`, whose flags a filter cannot see, to `clone`.
    let refusal = SeccompAction::Errno(libc::ENOSYS as u32);
    SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}
