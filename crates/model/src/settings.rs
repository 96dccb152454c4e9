//! What a user chooses for a sandbox: its size, and when it pauses and is saved.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::limits::{self, check_range, invalid};
use crate::{IdKind, Policy, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Size {
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl Default for Size {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Size {
    pub const DEFAULT: Self = Self { vcpus: 1, memory_mib: 1024, disk_mib: 8192 };

    /// This size with some parts replaced.
    pub fn with(
        self,
        vcpus: Option<u32>,
        memory_mib: Option<u32>,
        disk_mib: Option<u32>,
    ) -> Result<Self> {
        check_range("vcpus", vcpus, limits::VCPUS)?;
        check_range("memory_mib", memory_mib, limits::MEMORY_MIB)?;
        check_range("disk_mib", disk_mib, limits::DISK_MIB)?;
        Ok(Self {
            vcpus: vcpus.unwrap_or(self.vcpus),
            memory_mib: memory_mib.unwrap_or(self.memory_mib),
            disk_mib: disk_mib.unwrap_or(self.disk_mib),
        })
    }

    /// Whether a disk that was saved at the size `saved` fits in this one.
    pub fn check_holds(self, saved: Self) -> Result<()> {
        if self.disk_mib < saved.disk_mib {
            return invalid(format!(
                "a disk cannot shrink; give a `disk_mib` of {} or more",
                saved.disk_mib
            ));
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    Pause,
    /// The sandbox boots its disk when it resumes.
    PauseWithoutMemory,
    Delete,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnCrash {
    /// Boots the crashed disk, which keeps the files and loses the processes.
    #[default]
    Reboot,
    /// Launches the newest checkpoint, with its processes and its older files.
    Rewind,
}

/// When a sandbox pauses, wakes, is saved and is deleted, and how fast it may go. A time of 0 means
/// never, and a rate of 0 no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SandboxSettings {
    pub timeout_s: u32,
    pub on_timeout: OnTimeout,
    pub idle_timeout_s: u32,
    pub auto_resume: bool,
    pub paused_retention_s: u32,
    pub checkpoint_interval_s: u32,
    #[serde(default)]
    pub on_crash: OnCrash,
    #[serde(default)]
    pub disk_mib_per_s: u32,
    #[serde(default)]
    pub network_mib_per_s: u32,
    #[serde(default)]
    pub undo: bool,
}

impl Default for SandboxSettings {
    fn default() -> Self {
        Self {
            timeout_s: 0,
            on_timeout: OnTimeout::Pause,
            idle_timeout_s: 15 * 60,
            auto_resume: true,
            paused_retention_s: 0,
            checkpoint_interval_s: 60,
            on_crash: OnCrash::Reboot,
            disk_mib_per_s: 0,
            network_mib_per_s: 0,
            undo: true,
        }
    }
}

/// Declares a request that has a sandbox's options beside its own fields. Serde cannot both
/// flatten a struct and refuse unknown fields.
macro_rules! with_options {
    ($(#[$meta:meta])* pub struct $name:ident { $($own:tt)* }) => {
        with_options! { @declare $(#[$meta])* pub struct $name { $($own)* } }

        impl $name {
            pub fn options(&self) -> Options {
                Options {
                    name: self.name.clone(),
                    env: self.env.clone(),
                    metadata: self.metadata.clone(),
                    timeout_s: self.timeout_s,
                    on_timeout: self.on_timeout,
                    idle_timeout_s: self.idle_timeout_s,
                    auto_resume: self.auto_resume,
                    paused_retention_s: self.paused_retention_s,
                    checkpoint_interval_s: self.checkpoint_interval_s,
                    on_crash: self.on_crash,
                    disk_mib_per_s: self.disk_mib_per_s,
                    network_mib_per_s: self.network_mib_per_s,
                    undo: self.undo,
                }
            }
        }
    };
    (@declare $(#[$meta:meta])* pub struct $name:ident { $($own:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            /// Unique in the project, and works wherever the id does.
            #[schema(max_length = 63, pattern = "^[A-Za-z0-9][A-Za-z0-9._-]*$")]
            pub name: Option<String>,
            /// Variables for every command, laid over those that the sandbox has or inherits. Null
            /// removes one.
            pub env: Option<BTreeMap<String, Option<String>>>,
            /// Labels to filter by. They replace those that the sandbox has or inherits.
            pub metadata: Option<BTreeMap<String, String>>,
            /// Limits running time, counted from now and again from each resume. 0, the default,
            /// sets no limit.
            #[schema(maximum = 315360000)]
            pub timeout_s: Option<u32>,
            /// What `timeout_s` does; `pause` by default.
            pub on_timeout: Option<OnTimeout>,
            /// Pauses after this long with no request, no running command and no busy process. 900 by default; 0
            /// for never.
            #[schema(maximum = 315360000)]
            pub idle_timeout_s: Option<u32>,
            /// Whether a request wakes the paused sandbox; true by default.
            pub auto_resume: Option<bool>,
            /// Deletes the sandbox once it has been paused for this long. 0, the default, keeps it.
            #[schema(maximum = 315360000)]
            pub paused_retention_s: Option<u32>,
            /// Time between automatic checkpoints. 60 by default; 0 for none.
            #[schema(maximum = 315360000)]
            pub checkpoint_interval_s: Option<u32>,
            /// How the sandbox comes back after a crash; `reboot` by default.
            pub on_crash: Option<OnCrash>,
            /// Limits the disk's reads and writes together. 0, the default, sets no limit.
            #[schema(maximum = 1000000)]
            pub disk_mib_per_s: Option<u32>,
            /// Limits what goes through the gateway, both ways together. 0, the default, sets no limit.
            #[schema(maximum = 1000000)]
            pub network_mib_per_s: Option<u32>,
            /// Whether steps that change something get checkpoints, so that they can be undone. True
            /// by default.
            pub undo: Option<bool>,
        }
    };
}

with_options! {
    @declare
    /// Changes to a sandbox. What is absent stays as it is.
    pub struct Options {}
}

with_options! {
    pub struct CreateSandbox {
        /// `base` by default.
        pub template: Option<String>,
        /// In place of a template. A checkpoint with memory fixes the size.
        pub checkpoint: Option<String>,
        /// 1 by default.
        #[schema(minimum = 1, maximum = 32)]
        pub vcpus: Option<u32>,
        /// 1024 by default.
        #[schema(minimum = 256, maximum = 65536)]
        pub memory_mib: Option<u32>,
        /// 8192 by default. Only what is written takes room on the host.
        #[schema(minimum = 1024, maximum = 262144)]
        pub disk_mib: Option<u32>,
        /// What it may reach; nothing by default, also when it starts from a checkpoint.
        pub network: Option<Policy>,
        /// None by default, also when it starts from a checkpoint.
        #[schema(max_items = 16)]
        pub volumes: Option<Vec<crate::VolumeMount>>,
        /// Waits this long for the host to have room, in turn. 0, the default, fails at once.
        #[schema(maximum = 3600)]
        pub queue_s: Option<u32>,
    }
}

with_options! {
    /// The copies inherit the parent's options, but for its name. Several copies with a `name` are
    /// called `NAME-1`, `NAME-2` and so on.
    pub struct ForkSandbox {
        /// 1 by default.
        #[schema(minimum = 1, maximum = 100)]
        pub count: Option<u32>,
        /// One of the sandbox's checkpoints, in place of its present state.
        pub checkpoint: Option<String>,
        /// A step's `n`: copies the sandbox as it was before that step.
        #[schema(minimum = 1)]
        pub before: Option<u64>,
        /// In place of the parent's present policy.
        pub network: Option<Policy>,
        /// In place of the parent's, which the copies otherwise share.
        #[schema(max_items = 16)]
        pub volumes: Option<Vec<crate::VolumeMount>>,
        /// Waits this long for the host to have room, in turn. 0, the default, fails at once.
        #[schema(maximum = 3600)]
        pub queue_s: Option<u32>,
    }
}

/// Variables to set, as the options' `env` takes them.
pub fn setting(
    variables: impl IntoIterator<Item = (String, String)>,
) -> BTreeMap<String, Option<String>> {
    variables.into_iter().map(|(name, value)| (name, Some(value))).collect()
}

impl Options {
    pub fn check(&self) -> Result<()> {
        limits::check_name(self.name.as_deref(), IdKind::Sandbox)?;
        let env = self.env.iter().flatten();
        limits::check_env(&env.map(|(k, v)| (k.clone(), v.clone().unwrap_or_default())).collect())?;
        self.metadata.as_ref().map_or(Ok(()), limits::check_metadata)?;
        check_range("disk_mib_per_s", self.disk_mib_per_s, limits::MIB_PER_S)?;
        check_range("network_mib_per_s", self.network_mib_per_s, limits::MIB_PER_S)?;
        check_range("timeout_s", self.timeout_s, limits::SECONDS)?;
        check_range("idle_timeout_s", self.idle_timeout_s, limits::SECONDS)?;
        check_range("paused_retention_s", self.paused_retention_s, limits::SECONDS)?;
        check_range("checkpoint_interval_s", self.checkpoint_interval_s, limits::SECONDS)
    }

    pub fn settings_over(&self, old: SandboxSettings) -> SandboxSettings {
        SandboxSettings {
            timeout_s: self.timeout_s.unwrap_or(old.timeout_s),
            on_timeout: self.on_timeout.unwrap_or(old.on_timeout),
            idle_timeout_s: self.idle_timeout_s.unwrap_or(old.idle_timeout_s),
            auto_resume: self.auto_resume.unwrap_or(old.auto_resume),
            paused_retention_s: self.paused_retention_s.unwrap_or(old.paused_retention_s),
            checkpoint_interval_s: self.checkpoint_interval_s.unwrap_or(old.checkpoint_interval_s),
            on_crash: self.on_crash.unwrap_or(old.on_crash),
            disk_mib_per_s: self.disk_mib_per_s.unwrap_or(old.disk_mib_per_s),
            network_mib_per_s: self.network_mib_per_s.unwrap_or(old.network_mib_per_s),
            undo: self.undo.unwrap_or(old.undo),
        }
    }
}
