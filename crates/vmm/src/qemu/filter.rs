//! A seccomp filter for how QEMU may map its guest's memory. QEMU's own filter is added on top.

use std::io;

use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};
use warren_model::Size;

use crate::error::{Result, Step};

/// Marks a system call of the x32 ABI, which a 64-bit process may make too.
const X32: libc::c_long = 0x4000_0000;

/// Applies to this thread, and to the processes that it starts.
pub(super) fn install(size: Size) -> Result<()> {
    let applied = program(size)
        .map_err(io::Error::other)
        .and_then(|program| seccompiler::apply_filter(&program).map_err(io::Error::other));
    applied.step("filter QEMU's system calls")
}

fn program(size: Size) -> std::result::Result<BpfProgram, seccompiler::BackendError> {
    // QEMU has the pager's file open for writing. Through a shared mapping, it could change the
    // pages that the checkpoint's other VMs read.
    let kind = MaskedEq((libc::MAP_SHARED | libc::MAP_ANONYMOUS) as u64);
    let shared_file =
        SeccompRule::new(vec![SeccompCondition::new(3, Dword, kind, libc::MAP_SHARED as u64)?])?;
    // That advice would make the kernel read 4 MiB at each fault.
    let huge_pages = SeccompRule::new(vec![
        SeccompCondition::new(1, Qword, Eq, u64::from(size.memory_mib) << 20)?,
        SeccompCondition::new(2, Dword, Eq, libc::MADV_HUGEPAGE as u64)?,
    ])?;
    let refused = [
        (libc::SYS_mmap, vec![shared_file]),
        (libc::SYS_mmap | X32, Vec::new()),
        (libc::SYS_madvise, vec![huge_pages]),
    ];
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(refused.into(), SeccompAction::Allow, refusal, TargetArch::x86_64)?
        .try_into()
}
