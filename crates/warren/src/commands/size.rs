//! The flags that choose a VM's size.

#[derive(clap::Args)]
pub(super) struct Size {
    /// Processors [default for a new sandbox: 1]
    #[arg(long, value_name = "N")]
    pub vcpus: Option<u32>,
    /// Memory [default for a new sandbox: 1024]
    #[arg(long, value_name = "MIB")]
    pub memory_mib: Option<u32>,
    /// Disk; only what is written takes room [default for a new sandbox: 8192]
    #[arg(long, value_name = "MIB")]
    pub disk_mib: Option<u32>,
}
