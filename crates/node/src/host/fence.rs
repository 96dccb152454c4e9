//! Freezing every VM at once, for a node that cannot be sure that they are still its own.

use std::path::Path;

use warren_vmm::{Cgroups, Vm};

use super::Host;

impl Host {
    /// Also holds back new launches. Call it again to catch those that were under way.
    pub fn freeze(&self) {
        self.frozen.send_replace(true);
        self.with_each_vm(Vm::freeze);
    }

    pub fn thaw(&self) {
        self.with_each_vm(Vm::thaw);
        self.frozen.send_replace(false);
    }

    fn with_each_vm(&self, act: fn(Cgroups, &Path) -> warren_vmm::Result<()>) {
        for vm in self.vm_ids() {
            if let Err(error) = act(self.cgroups, &self.vms.join(&vm)) {
                tracing::error!(vm, %error, "a VM cannot be frozen or thawed");
            }
        }
    }
}
