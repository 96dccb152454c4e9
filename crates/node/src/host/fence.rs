//! Freezing every VM at once, for a node that cannot be sure that they are still its own.

use warren_vmm::Vm;

use super::Host;

impl Host {
    /// Also holds back new launches. Call it again to catch those that were under way.
    pub fn freeze(&self) {
        self.frozen.send_replace(true);
        // By their descriptors, which cannot fail, even on a host that has run out of those.
        self.shares.all().iter().for_each(|share| share.controls.freeze());
        // These also have the VMs that are half launched, or that have yet to be adopted.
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
