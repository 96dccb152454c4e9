//! The thread whose page fault caused a read.

use rustix::process::{Pid, Signal, kill_process};

/// Root is the server, which only reads ahead, or a worker of KVM's, whose VMM then asks again.
pub(crate) struct Requester {
    thread: u32,
    uid: u32,
}

impl Requester {
    pub(crate) fn of(request: &fuser::Request) -> Self {
        Self { thread: request.pid(), uid: request.uid().unwrap_or(0) }
    }

    /// Whether it belongs to a VMM that has not been killed. One that has cannot exit until its
    /// read is answered.
    pub(crate) fn is_living_vmm(&self) -> bool {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.thread));
        let status = status.unwrap_or_default();
        let field = |name: &str| {
            status.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()
        };
        let pending = field("SigPnd:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        self.uid != 0
            && field("Uid:").and_then(|uid| uid.parse().ok()) == Some(self.uid)
            && pending.is_some_and(|mask| mask & 1 << (Signal::KILL.as_raw() - 1) == 0)
    }

    /// Ends a VMM whose page cannot be had. An error alone might reach its guest as a failed disk
    /// read, and the guest would run on.
    pub(crate) fn stop(&self) {
        if let Some(thread) = Pid::from_raw(self.thread.cast_signed())
            && self.is_living_vmm()
        {
            let _ = kill_process(thread, Signal::KILL);
        }
    }
}
