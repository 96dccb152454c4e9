//! Where Debian's packages for the guest come from.

use anyhow::{Result, ensure};
use reqwest::Url;

/// A Debian mirror. The default leaves the choice to mmdebstrap.
#[derive(Clone, Debug, Default)]
pub struct Mirror {
    pub main: Option<String>,
    /// Unless it is given, this is `main` with `-security` added, as on most mirrors.
    pub security: Option<String>,
}

impl Mirror {
    /// The Debian release of the guest's kernel and of the base disk.
    pub(crate) const SUITE: &str = "bookworm";
    pub(crate) const ADVICE: &str = "this host must reach Debian's archive: directly, through \
                                     http_proxy, or at a mirror named with --debian-mirror";

    /// Checks a URL as a user gave it.
    pub fn parse_url(text: &str) -> Result<String> {
        let url = Url::parse(text)?;
        ensure!(matches!(url.scheme(), "http" | "https"), "give an http or https URL");
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "sandboxes can read this URL, so it must hold no login"
        );
        ensure!(url.query().is_none() && url.fragment().is_none(), "leave out `?` and `#`");
        Ok(url.as_str().trim_end_matches('/').to_owned())
    }

    /// The lines of a `sources.list`, or none for the default.
    pub(crate) fn sources(&self) -> Vec<String> {
        let (Some(main), suite) = (&self.main, Self::SUITE) else { return Vec::new() };
        let security = self.security.clone().unwrap_or_else(|| format!("{main}-security"));
        vec![
            format!("deb {main} {suite} main"),
            format!("deb {main} {suite}-updates main"),
            format!("deb {security} {suite}-security main"),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_mirror_also_gives_the_security_updates() {
        let main = Mirror::parse_url(" http://example.com/my debian/\n").ok();
        let sources = Mirror { main, security: None }.sources();
        assert_eq!(sources[0], "deb http://example.com/my%20debian bookworm main");
        assert_eq!(
            sources[2],
            "deb http://example.com/my%20debian-security bookworm-security main"
        );
    }

    #[test]
    fn a_url_that_would_leak_or_mislead_apt_is_refused() {
        for url in ["http://me:secret@example.com", "file:///srv", "http://example.com#a", "debian"]
        {
            assert!(Mirror::parse_url(url).is_err(), "{url}");
        }
    }
}
