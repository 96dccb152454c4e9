//! Makes the guest's programs trust the gateway's certificate authority.
//!
//! It only writes files, and runs nothing from the disk, so it works in any image and for programs
//! that are installed later. Doing it again changes nothing.

use std::fs;
use std::path::Path;

use rustix::fs::Mode;
use warren_files::failure::{Context, Result};

use crate::identity::{make_parent, update, write};
use crate::tolerate;

/// Where Debian's and Alpine's `update-ca-certificates` look when they rebuild the bundle.
const ANCHOR: &str = "/usr/local/share/ca-certificates/warren.crt";
/// The anchor directories of Fedora and SUSE.
const OTHER_ANCHOR_FOLDERS: [&str; 2] =
    ["/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors"];
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const OTHER_BUNDLES: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
const BROWSERS: [&str; 3] = ["/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing"];

/// Every command gets these variables, for programs that ship their own root certificates.
pub(crate) const VARIABLES: [(&str, &str); 4] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", ANCHOR),
];
/// These point package managers at the mirror that a policy allows, so sudo must keep them too.
const MIRROR_VARIABLES: &str = "PIP_INDEX_URL PIP_EXTRA_INDEX_URL NPM_CONFIG_REGISTRY";

pub(crate) fn install(certificate: &str) {
    tolerate(write(ANCHOR, certificate));
    for folder in OTHER_ANCHOR_FOLDERS.into_iter().filter(|folder| Path::new(folder).is_dir()) {
        tolerate(write(&format!("{folder}/warren.crt"), certificate));
    }
    let others = OTHER_BUNDLES.into_iter().filter(|bundle| Path::new(bundle).is_file());
    tolerate(provide_bundle(others.clone().next()));
    for bundle in others.chain([BUNDLE]) {
        tolerate(extend_bundle(bundle, certificate));
    }
    for browser in BROWSERS {
        let path = format!("{browser}/policies/managed/warren.json");
        tolerate(write(&path, &browser_policy(certificate)));
    }
    tolerate(keep_variables());
}

pub(crate) fn add_known_host(line: &str) -> Result<()> {
    const KNOWN_HOSTS: &str = "/etc/ssh/ssh_known_hosts";
    make_parent(KNOWN_HOSTS)?;
    update(KNOWN_HOSTS, |old| including(old, &format!("{line}\n")))
}

/// Ensures that [`BUNDLE`] exists, as a symlink to the image's own bundle or as an empty file.
fn provide_bundle(other: Option<&str>) -> Result<()> {
    match other {
        _ if Path::new(BUNDLE).exists() => Ok(()),
        Some(other) => {
            make_parent(BUNDLE)?;
            std::os::unix::fs::symlink(other, BUNDLE).context(BUNDLE)
        }
        None => write(BUNDLE, ""),
    }
}

fn extend_bundle(bundle: &str, certificate: &str) -> Result<()> {
    let target = fs::canonicalize(bundle).context(bundle)?;
    update(&target.to_string_lossy(), |old| including(old, certificate))
}

fn including(file: &[u8], entry: &str) -> Vec<u8> {
    if String::from_utf8_lossy(file).contains(entry.trim()) {
        return file.to_vec();
    }
    [file, b"\n", entry.as_bytes()].concat()
}

fn browser_policy(certificate: &str) -> String {
    let base64: String = certificate.lines().filter(|line| !line.starts_with("-----")).collect();
    format!("{}\n", serde_json::json!({"CACertificates": [base64]}))
}

/// Both sudo and a login start from an empty environment.
fn keep_variables() -> Result<()> {
    const SUDOERS: &str = "/etc/sudoers.d/warren";
    let exports = VARIABLES.map(|(name, path)| format!("export {name}=\"${{{name}:-{path}}}\"\n"));
    write("/etc/profile.d/warren-trust.sh", &exports.concat())?;
    let names = VARIABLES.map(|(name, _)| name).join(" ");
    write(SUDOERS, &format!("Defaults env_keep += \"{names} {MIRROR_VARIABLES}\"\n"))?;
    rustix::fs::chmod(SUDOERS, Mode::from_raw_mode(0o440)).context(SUDOERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEM: &str = "-----BEGIN CERTIFICATE-----\nQUJD\nREVG\n-----END CERTIFICATE-----\n";

    #[test]
    fn a_bundle_keeps_its_roots_and_gains_ours_once() {
        let bundle = including(b"others", PEM);
        assert_eq!(bundle, format!("others\n{PEM}").as_bytes());
        assert_eq!(including(&bundle, PEM), bundle);
    }

    #[test]
    fn a_browser_gets_the_certificate_without_its_armour() {
        assert_eq!(browser_policy(PEM), "{\"CACertificates\":[\"QUJDREVG\"]}\n");
    }
}
