//! Which versions of Firecracker may run, and how.

use semver::Version;

/// Older releases lack security fixes, and 1.14.0 and 1.14.1 write corrupt diff snapshots.
pub(super) const OLDEST: Version = Version::new(1, 16, 1);

pub(super) fn is_too_old(version: &str) -> bool {
    !Version::parse(version).is_ok_and(|version| version >= OLDEST)
}

/// Whether this version has CVE-2026-122192: a guest with a balloon and file-backed memory can
/// reach the VMM's own memory. The fix is in 1.16.2 and 1.17.0, and in no build between the two.
pub fn has_balloon_flaw(version: &str) -> bool {
    !Version::parse(version).is_ok_and(|version| {
        version >= if version.minor == 16 { Version::new(1, 16, 2) } else { Version::new(1, 17, 0) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_version_that_is_known_to_be_fixed_may_have_a_balloon() {
        for flawed in ["1.15.9", "1.16.1", "1.16.2-dev", "1.17.0-dev", "custom"] {
            assert!(has_balloon_flaw(flawed), "{flawed}");
        }
        for fixed in ["1.16.2", "1.17.0", "1.18.0-dev", "1.100.0", "2.0.0"] {
            assert!(!has_balloon_flaw(fixed), "{fixed}");
        }
    }

    #[test]
    fn versions_are_compared_as_numbers() {
        assert!(["1.9.0", "1.14.1", "1.16.0", "custom"].into_iter().all(is_too_old));
        assert!(!["1.16.1", "1.17.0-dev", "1.100.0"].into_iter().any(is_too_old));
    }
}
