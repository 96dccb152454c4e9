//! A seccomp filter under which a program can load itself and read files, and do nothing else.
//!
//! A standby warms the path of a command by running `true`. In a user's checkpoint that may be any
//! program, and the state that is to be restored must stay exactly as it is.

use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::MaskedEq;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

const HARMLESS: [libc::c_long; 19] = [
    libc::SYS_access,
    libc::SYS_arch_prctl,
    libc::SYS_brk,
    libc::SYS_close,
    libc::SYS_execve,
    libc::SYS_exit_group,
    libc::SYS_fstat,
    libc::SYS_getgid,
    libc::SYS_getrandom,
    libc::SYS_getuid,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_munmap,
    libc::SYS_newfstatat,
    libc::SYS_pread64,
    libc::SYS_read,
    libc::SYS_rseq,
    libc::SYS_set_robust_list,
    libc::SYS_set_tid_address,
];

pub(super) fn filter() -> Result<BpfProgram, BackendError> {
    let only_to_read = |flags_argument| {
        let writing = MaskedEq((libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) as u64);
        SeccompRule::new(vec![SeccompCondition::new(flags_argument, Dword, writing, 0)?])
    };
    let opening =
        [(libc::SYS_open, vec![only_to_read(1)?]), (libc::SYS_openat, vec![only_to_read(2)?])];
    let allowed = HARMLESS.map(|call| (call, Vec::new())).into_iter().chain(opening).collect();
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(allowed, refusal, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}
