//! The secrets of one request: those to inject into it, and those to scrub from its response.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::request::Parts;
use http::{HeaderName, HeaderValue};

use crate::name::Target;
use crate::policy::{Basic, Credential, Injection};
use crate::scrub::Needles;
use crate::secret::{self, Secret, Secrets};
use crate::verdict::{Reason, Verdict};

/// Frameworks let these replace the method, path or host that a rule was matched against.
const OVERRIDES: [&str; 7] = [
    "forwarded",
    "x-forwarded-host",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

pub(super) struct Credentials<'a> {
    rules: &'a [Arc<Injection>],
    secrets: HashMap<&'a str, Secret>,
}

impl<'a> Credentials<'a> {
    /// Fetches the secrets of all the host's header rules, whether or not they match this
    /// request: any response may repeat what an earlier request carried.
    pub(super) async fn fetch(
        store: &dyn Secrets,
        rules: &'a [Arc<Injection>],
    ) -> Result<Self, Verdict> {
        let mut secrets = HashMap::new();
        for rule in rules {
            for name in rule.header().map_or_else(Vec::new, |_| rule.secrets()) {
                if !secrets.contains_key(name) {
                    let secret =
                        secret::fetch(store, name).await.map_err(|it| it.by(&rule.host))?;
                    secrets.insert(name, secret);
                }
            }
        }
        Ok(Self { rules, secrets })
    }

    pub(super) fn needles(&self) -> Option<Arc<Needles>> {
        let encode = |rule: &Arc<Injection>| match &rule.header()?.credential {
            Credential::Basic(basic) => Some(self.basic_token(basic)),
            Credential::Template(..) => None,
        };
        let tokens: Vec<_> = self.rules.iter().filter_map(encode).collect();
        let plain = self.secrets.values().map(|secret| secret.value.expose());
        Needles::new(plain.chain(tokens.iter().map(|token| token.trim_end_matches('='))))
    }

    /// Sets each header from the first rule that matches, and returns the verdicts to log. Call it
    /// only for a request that goes over verified TLS.
    pub(super) fn inject(
        &self,
        head: &mut Parts,
        target: &Target,
    ) -> Result<Vec<Verdict>, Verdict> {
        let mut chosen = HashMap::<&HeaderName, HeaderValue>::new();
        let mut verdicts = Vec::new();
        for rule in self.rules.iter().filter(|rule| rule.is_for(target)) {
            let Some(header) = rule.header() else { continue };
            if chosen.contains_key(&header.name) || !header.matches(&head.method, head.uri.path()) {
                continue;
            }
            for name in rule.secrets() {
                self.secrets[name].check_target(name, target).map_err(|it| it.by(&rule.host))?;
            }
            let mut value = HeaderValue::try_from(self.render(&header.credential))
                .map_err(|error| Verdict::new(Reason::SecretUnavailable, error))?;
            // Keeps the secret out of the HPACK table, which the guest's headers share.
            value.set_sensitive(true);
            chosen.insert(&header.name, value);
            let detail = format!("set {} on {} {}", header.name, head.method, head.uri.path());
            verdicts.push(Verdict::new(Reason::Injected, detail).by(&rule.host));
        }
        if !chosen.is_empty() {
            OVERRIDES.into_iter().for_each(|name| drop(head.headers.remove(name)));
        }
        for (name, value) in chosen {
            head.headers.insert(name, value);
        }
        Ok(verdicts)
    }

    fn render(&self, credential: &Credential) -> String {
        match credential {
            Credential::Basic(basic) => format!("Basic {}", self.basic_token(basic)),
            Credential::Template(parts, end) => {
                let parts = parts.iter().flat_map(|(text, name)| [text.as_str(), self.value(name)]);
                parts.chain([end.as_str()]).collect()
            }
        }
    }

    fn basic_token(&self, basic: &Basic) -> String {
        BASE64_STANDARD.encode(format!("{}:{}", basic.user, self.value(&basic.secret)))
    }

    /// Cannot panic: `fetch` loaded every secret that a header rule uses.
    fn value(&self, name: &str) -> &str {
        self.secrets[name].value.expose()
    }
}
