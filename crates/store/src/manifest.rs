//! The manifest file: what a checkpoint is, and the VMM's device state.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};
use warren_model::Size;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Result, Step, damaged};

const MAGIC: &[u8; 8] = b"WRNCKPT1";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub created_unix_ms: i64,
    pub size: Size,
    /// Present if the checkpoint has memory.
    pub machine: Option<SnapshotOrigin>,
    /// Whether this is a template's booted checkpoint, whose programs may be run to warm it.
    #[serde(default)]
    pub template: bool,
    /// The addresses that the gateway's DNS gave the guest, which it may have cached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names: Option<serde_json::Value>,
    /// The pages of memory to read ahead at a launch: ascending, each run as its start and its end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub working_set: Vec<(u32, u32)>,
    /// Whether the memory is another installation's, so that its guest trusts another gateway.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub imported: bool,
    /// Whether the memory may hold files that are open on a volume, which would wait for a server.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub had_volumes: bool,
}

/// The VMM and host that saved the memory. They decide where it can be loaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotOrigin {
    pub vmm: warren_model::Vmm,
    pub vmm_version: String,
    /// What Firecracker's `--snapshot-version` printed. Warren 0.1 did not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot_version: Option<String>,
    /// Whether Firecracker gave the guest a balloon device, as Warren 0.1 always did.
    #[serde(default = "always")]
    pub balloon: bool,
    pub cpu: String,
    /// The instruction sets that the guest may be using. Empty under emulation.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub cpu_features: BTreeSet<String>,
    /// The major and minor version of the host's kernel, whose KVM saved the CPU's state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_kernel: Option<(u32, u32)>,
    /// The checkpoint whose disk holds the running kernel's modules.
    pub modules: String,
}

fn always() -> bool {
    true
}

fn checksum(id: &str, body: &[u8]) -> [u8; 8] {
    xxh3_64_with_seed(body, xxh3_64(id.as_bytes())).to_le_bytes()
}

/// The body is the manifest as one line of JSON, then the device state.
pub(crate) fn encode(id: &str, manifest: &Manifest, device_state: &[u8]) -> Result<Vec<u8>> {
    let line = serde_json::to_vec(manifest).step("encode a manifest")?;
    let body = [&line, b"\n".as_slice(), device_state].concat();
    Ok([MAGIC, &checksum(id, &body), body.as_slice()].concat())
}

pub(crate) fn read(directory: &Path, id: &str) -> Result<(Manifest, Vec<u8>)> {
    let path = directory.join(id);
    let bytes = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(damaged(&path, "it is missing"));
        }
        read => read.step("read a manifest")?,
    };
    decode(directory, id, &bytes)
}

pub(crate) fn decode(directory: &Path, id: &str, bytes: &[u8]) -> Result<(Manifest, Vec<u8>)> {
    let decode = || {
        let (sum, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (line, rest) = body.split_at(body.iter().position(|byte| *byte == b'\n')?);
        (*sum == checksum(id, body))
            .then_some((serde_json::from_slice(line).ok()?, rest[1..].to_vec()))
    };
    decode().ok_or_else(|| damaged(&directory.join(id), "it fails its checksum"))
}
