//! Fencing: freezes every VM when the node cannot be sure that it still holds its lease.

use warren_vmm::Vm;

use super::Host;

impl Host {
    /// Freezes every VM, and holds back new launches. Call it again to catch launches under way.
    pub fn freeze(&self) {
        self.frozen.send_replace(true);
        // Signals through open pidfds, which works even when the host is out of descriptors.
        self.shares.all().iter().for_each(|share| share.controls.freeze());
        // The directories also cover VMs that are half launched, or not yet adopted.
        for vm in self.vm_ids() {
            let directory = self.vms.join(vm.as_str());
            if let Err(error) = Vm::freeze(self.cgroups, &directory) {
                tracing::error!(%vm, %error, "a VM cannot be frozen, so it is ended");
                let cgroups = self.cgroups;
                self.until_closed(async move { Vm::kill(cgroups, &directory).await });
            }
        }
    }

    pub fn thaw(&self) {
        self.shares.all().iter().for_each(|share| share.controls.thaw());
        for vm in self.vm_ids() {
            if let Err(error) = Vm::thaw(self.cgroups, &self.vms.join(vm.as_str())) {
                tracing::error!(%vm, %error, "a VM cannot be thawed");
            }
        }
        self.frozen.send_replace(false);
    }
}
