//! Decides whether a host can load a checkpoint's memory. Nodes and the scheduler both use this.

use std::collections::BTreeSet;
use std::fmt;

use warren_model::word;
use warren_store::SnapshotOrigin;

/// The VMM, CPU and kernel of a host, or of the host that saved a snapshot. Stored as text.
#[derive(Clone, Debug, PartialEq)]
pub struct Platform {
    /// The VMM and its snapshot version or, where that is unknown, its major and minor version.
    pub format: String,
    cpu: String,
    host_kernel: Option<(u32, u32)>,
    cpu_features: BTreeSet<String>,
}

impl Platform {
    pub fn of(machine: &SnapshotOrigin) -> Self {
        let series = || Vec::from_iter(machine.vmm_version.split('.').take(2)).join(".");
        let version = machine.snapshot_version.clone().unwrap_or_else(series);
        Self {
            format: format!("{} {version}", word(&machine.vmm)),
            cpu: machine.cpu.clone(),
            host_kernel: machine.host_kernel,
            cpu_features: machine.cpu_features.clone(),
        }
    }

    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Self {
        let (text, features) = text.split_once("; features ").unwrap_or((text, ""));
        let (text, kernel) = text.split_once("; Linux ").unwrap_or((text, ""));
        let (format, cpu) = text.split_once(" on ").unwrap_or((text, ""));
        Self {
            format: format.into(),
            cpu: cpu.into(),
            host_kernel: major_and_minor(kernel),
            cpu_features: features.split_whitespace().map(str::to_owned).collect(),
        }
    }

    /// Why `host` cannot load this memory even with a VMM that reads its format.
    pub fn obstacle_on(&self, host: &Self) -> Option<String> {
        if self.cpu != host.cpu {
            return Some(format!("was saved on {}, and this host has {}", self.cpu, host.cpu));
        }
        // KVM reads the state that an older kernel saved, but not the other way round.
        if let (Some(saved), Some(here)) = (self.host_kernel, host.host_kernel)
            && here < saved
        {
            return Some(format!(
                "was saved under Linux {}.{}, and this host has the older {}.{}",
                saved.0, saved.1, here.0, here.1
            ));
        }
        let lacking = self.cpu_features.difference(&host.cpu_features);
        let lacking = Vec::from_iter(lacking.map(String::as_str)).join(", ");
        (!lacking.is_empty())
            .then(|| format!("needs CPU features that this host lacks ({lacking})"))
    }
}

/// Parses a kernel release, such as `6.1.0-40-amd64`.
pub fn major_and_minor(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} on {}", self.format, self.cpu)?;
        if let Some((major, minor)) = self.host_kernel {
            write!(formatter, "; Linux {major}.{minor}")?;
        }
        if !self.cpu_features.is_empty() {
            let features = Vec::from_iter(self.cpu_features.iter().map(String::as_str));
            write!(formatter, "; features {}", features.join(" "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = "firecracker 12.0.0 on A (family 6, model 1); Linux 6.8; features aes rtm";

    fn obstacle(saved: &str, host: &str) -> Option<String> {
        Platform::parse(saved).obstacle_on(&Platform::parse(host))
    }

    #[test]
    fn memory_loads_on_a_newer_kernel_and_with_more_features() {
        assert_eq!(Platform::parse(SAVED).to_string(), SAVED);
        assert_eq!(obstacle(SAVED, SAVED), None);
        assert_eq!(obstacle(SAVED, &SAVED.replace("6.8", "6.12").replace("aes", "aes avx")), None);
    }

    #[test]
    fn another_cpu_an_older_kernel_and_a_lost_feature_are_each_named() {
        for (from, to, named) in [
            ("model 1", "model 2", "model 2"),
            ("6.8", "5.10", "older 5.10"),
            (" rtm", "", "(rtm)"),
        ] {
            assert!(obstacle(SAVED, &SAVED.replace(from, to)).unwrap().contains(named));
        }
    }

    #[test]
    fn what_warren_0_1_recorded_is_judged_by_its_cpu_alone() {
        let manifest = r#"{"vmm": "firecracker", "vmm_version": "1.16.1",
                           "cpu": "A (family 6, model 1)", "modules": "m"}"#;
        let machine: SnapshotOrigin = serde_json::from_str(manifest).unwrap();
        let row = "firecracker 1.16 on A (family 6, model 1)";
        assert!(machine.balloon);
        assert_eq!(Platform::of(&machine), Platform::parse(row));
        assert_eq!(obstacle(row, SAVED), None);
    }
}
