//! The flags that choose a VM's size.

#[derive(clap::Args)]
pub(super) struct Size {
    /// Processors [default for a new sandbox: the template's; 1 for base]
    #[arg(long, value_name = "N")]
    pub vcpus: Option<u32>,
    /// Memory [default for a new sandbox: the template's; 1024 for base]
    #[arg(long, value_name = "MIB")]
    pub memory_mib: Option<u32>,
    /// Disk; only what is written takes room [default for a new sandbox: the template's; 8192 for base]
    #[arg(long, value_name = "MIB")]
    pub disk_mib: Option<u32>,
}
