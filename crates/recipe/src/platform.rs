//! Platforms, written as `linux/amd64` or `linux/arm/v7`.

pub(crate) const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
pub(crate) const HOST: &str =
    if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };

/// The spelling that images use for `text`, or `None` if that is the host's platform.
pub(crate) fn foreign(text: &str) -> Option<String> {
    let text = text.to_ascii_lowercase();
    let mut parts = Vec::from_iter(text.splitn(3, '/'));
    match parts[..] {
        ["" | "linux"] => return None,
        [_] => parts.insert(0, "linux"),
        _ => {}
    }
    parts[1] = match parts[1] {
        "x86_64" | "x86-64" => "amd64",
        "aarch64" => "arm64",
        "i386" => "386",
        other => other,
    };
    (parts[..2] != ["linux", ARCHITECTURE]).then(|| parts.join("/"))
}
