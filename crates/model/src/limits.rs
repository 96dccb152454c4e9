//! The bounds on what a request may hold, and the checks that apply them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::{Code, IdKind, Result};

pub const JSON_BODY_BYTES: usize = 8 << 20;
/// The limit on stdout, and on stderr, in the reply to an exec.
pub const EXEC_OUTPUT_BYTES: usize = 8 << 20;
/// Linux refuses a longer argument or variable.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// Arguments and variables each get under half of the 2 MiB that Linux allows for both.
pub const COMMAND_LINE_BYTES: usize = 768 << 10;
pub const ENV_BYTES: usize = 512 << 10;
pub const ENV_ENTRIES: usize = 4096;
pub const METADATA_BYTES: usize = 64 << 10;
pub const METADATA_ENTRIES: usize = 128;
pub const METADATA_KEY_BYTES: usize = 256;
/// The limit of a DNS label, since a name is also a host name.
pub const NAME_BYTES: usize = 63;
/// Room for an image's name and digest.
pub const TEMPLATE_NAME_BYTES: usize = 512;
pub const PATH_BYTES: usize = 4095;
pub const USER_BYTES: usize = 128;
pub const NOTE_BYTES: usize = 1 << 10;
pub const DIFF_ENTRIES: usize = 100_000;
pub const DIFF_EXCLUDES: usize = 100;
/// Of a file in a patch, and of the whole patch.
pub const PATCHED_FILE_BYTES: usize = 16 << 20;
pub const PATCH_BYTES: usize = 64 << 20;
/// The newest steps that a sandbox's history keeps.
pub const HISTORY_STEPS: u32 = 10_000;
pub const STEP_SUMMARY_BYTES: usize = 1 << 10;
pub const STEP_OUTSIDE_ENTRIES: usize = 100;
/// A policy's size as JSON. It is bounded because every request about its sandbox reads it.
pub const POLICY_BYTES: usize = 256 << 10;
pub const ASK_TIMEOUT_S: RangeInclusive<u32> = 1..=86_400;
pub const DEFAULT_ASK_TIMEOUT_S: u32 = 300;
pub const SECRETS_PER_PROJECT: usize = 1000;
pub const VOLUMES_PER_PROJECT: usize = 1000;
pub const VOLUMES_PER_SANDBOX: usize = 16;
pub const VOLUME_MIB: RangeInclusive<u32> = 1..=16 << 20;
pub const DEFAULT_VOLUME_MIB: u32 = 10 << 10;
pub const SECRET_HOSTS: usize = 64;
pub const PORTS_PER_SANDBOX: usize = 100;
pub const WEBHOOKS_PER_PROJECT: usize = 16;
pub const WEBHOOK_TYPES: usize = 100;
pub const WEBHOOK_URL_BYTES: usize = 2048;
pub const STORAGE_ITEMS: usize = 1000;
/// By default.
pub const EVENT_RETENTION_DAYS: u32 = 30;

pub const VCPUS: RangeInclusive<u32> = 1..=32;
pub const MEMORY_MIB: RangeInclusive<u32> = 256..=65_536;
pub const DISK_MIB: RangeInclusive<u32> = 1024..=262_144;
pub const FORK_COUNT: RangeInclusive<u32> = 1..=100;
pub const PAGE_ITEMS: RangeInclusive<u32> = 1..=1000;
pub const READY_SECONDS: RangeInclusive<u32> = 1..=3600;
pub const QUEUE_SECONDS: RangeInclusive<u32> = 0..=3600;
pub const MIB_PER_S: RangeInclusive<u32> = 0..=1_000_000;
/// Ten years.
pub const SECONDS: RangeInclusive<u32> = 0..=315_360_000;

pub(crate) fn invalid<T>(detail: impl Display) -> Result<T> {
    Err(Code::InvalidRequest.because(detail))
}

pub fn check_range(field: &str, value: Option<u32>, range: RangeInclusive<u32>) -> Result<()> {
    match value {
        Some(value) if !range.contains(&value) => invalid(format!(
            "`{field}` is {value}; it must be {} to {}",
            range.start(),
            range.end()
        )),
        _ => Ok(()),
    }
}

/// Text that goes to the guest's kernel or to a database, neither of which takes a NUL.
pub fn check_text(field: &str, text: &str, limit: usize) -> Result<()> {
    if text.contains('\0') {
        return invalid(format!("`{field}` holds a NUL character; remove it"));
    }
    check_total(field, text.len(), limit, "bytes")
}

pub fn check_path(field: &str, path: &str) -> Result<()> {
    if path.is_empty() {
        return invalid(format!("`{field}` is empty; give a path in the sandbox"));
    }
    check_text(field, path, PATH_BYTES)
}

pub fn check_total(field: &str, total: usize, limit: usize, unit: &str) -> Result<()> {
    if total > limit {
        return invalid(format!("`{field}` has {total} {unit}; the limit is {limit}"));
    }
    Ok(())
}

/// Names work wherever ids do, so none may look like an id of its `kind`.
pub fn check_name(name: Option<&str>, kind: IdKind) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    check_total("name", name.len(), NAME_BYTES, "bytes")?;
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if !starts_well || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        return invalid(format!(
            "`name` is {name:?}; use letters, digits, `-`, `_` and `.`, and start with a letter or digit"
        ));
    }
    if kind.matches(name) {
        return invalid(format!("`name` is {name:?}, which looks like an id; choose another"));
    }
    Ok(())
}

pub fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    check_map("env", env, ENV_ENTRIES, ENV_BYTES)?;
    for (name, value) in env {
        check_text("a name in env", name, 1024)?;
        if name.is_empty() || name.contains('=') {
            return invalid(format!("`env` has the name {name:?}, which is empty or holds `=`"));
        }
        check_text(&format!("env.{name}"), value, ARGUMENT_BYTES - name.len() - 1)?;
    }
    Ok(())
}

pub fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    check_map("metadata", metadata, METADATA_ENTRIES, METADATA_BYTES)?;
    for (key, value) in metadata {
        check_text("a key in metadata", key, METADATA_KEY_BYTES)?;
        check_text(&format!("metadata.{key}"), value, METADATA_BYTES)?;
    }
    Ok(())
}

fn check_map(
    field: &str,
    map: &BTreeMap<String, String>,
    entries: usize,
    bytes: usize,
) -> Result<()> {
    check_total(field, map.len(), entries, "entries")?;
    check_total(field, map.iter().map(|(key, value)| key.len() + value.len()).sum(), bytes, "bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_an_id_or_a_path() {
        let check = |name: &str| check_name(Some(name), IdKind::Sandbox);
        assert_eq!(check("Build_42.eu-west"), Ok(()));
        for bad in
            ["", "..", "a/b", "-rf", "a b", "é", &"a".repeat(64), &IdKind::Sandbox.generate()]
        {
            assert!(check(bad).is_err(), "{bad:?} passed");
        }
    }

    #[test]
    fn a_variable_that_linux_would_refuse_is_named() {
        let env = |bytes| BTreeMap::from([("BIG".to_owned(), "x".repeat(bytes))]);
        assert_eq!(check_env(&env(ARGUMENT_BYTES - 4)), Ok(()));
        assert!(check_env(&env(ARGUMENT_BYTES - 3)).unwrap_err().detail.contains("env.BIG"));
    }
}
