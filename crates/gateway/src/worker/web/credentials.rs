//! The secrets of one request: those to inject into it, and those to scrub from its response.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::request::Parts;
use http::{HeaderName, HeaderValue};

use super::request::remove_overrides;
use crate::name::Target;
use crate::policy::{Basic, Credential, Injection, Request};
use crate::secret::Secret;
use crate::verdict::{Reason, Verdict};
use crate::worker::sandbox::Sandbox;

pub(super) struct Credentials<'a> {
    rules: Vec<&'a Injection>,
    secrets: HashMap<&'a str, Secret>,
}

impl<'a> Credentials<'a> {
    pub(super) async fn fetch(
        sandbox: &Sandbox,
        rules: Vec<&'a Injection>,
    ) -> Result<Self, Verdict> {
        let mut secrets = HashMap::new();
        for rule in &rules {
            for name in rule.secrets() {
                if !secrets.contains_key(name) {
                    let secret = sandbox.secret(name).await.and_then(|it| it.single_line(name));
                    secrets.insert(name, secret.map_err(|it| it.by(&rule.host))?);
                }
            }
        }
        Ok(Self { rules, secrets })
    }

    /// Each secret, in each form in which it is sent.
    pub(super) fn texts(&self) -> Vec<String> {
        let encode = |rule: &&Injection| match &rule.header()?.credential {
            Credential::Basic(basic) => Some(self.basic_token(basic).trim_end_matches('=').into()),
            Credential::Template(..) => None,
        };
        let plain = self.secrets.values().map(|secret| secret.value.expose().into());
        plain.chain(self.rules.iter().filter_map(encode)).collect()
    }

    pub(super) fn check_target(&self, rule: &Injection, target: &Target) -> Result<(), Verdict> {
        let check = |name| self.secrets[name].check_target(name, target);
        rule.secrets().into_iter().try_for_each(check).map_err(|it| it.by(&rule.host))
    }

    /// Sets each header from the first rule that matches, and returns the verdicts to log. Call it
    /// only for a request that goes over verified TLS.
    pub(super) fn inject(
        &self,
        request: &Request,
        head: &mut Parts,
        target: &Target,
    ) -> Result<Vec<Verdict>, Verdict> {
        let mut chosen = HashMap::<&HeaderName, HeaderValue>::new();
        let (mut verdicts, mut near_miss) = (Vec::new(), None);
        let what = || format!("{} {}", request.method, request.path.as_str());
        for rule in self.rules.iter().filter(|rule| rule.is_for(target)) {
            let Some(header) = rule.header().filter(|it| !chosen.contains_key(&it.name)) else {
                continue;
            };
            if !header.filter.surely_matches(request) {
                let why = header.filter.near_miss(request);
                let detail =
                    why.map(|why| format!("{why}, so {} is not set on {}", header.name, what()));
                near_miss = near_miss.or(detail.map(|detail| (&header.name, &rule.host, detail)));
                continue;
            }
            self.check_target(rule, target)?;
            let mut value = HeaderValue::try_from(self.render(&header.credential))
                .map_err(|error| Verdict::new(Reason::SecretUnavailable, error))?;
            // Keeps the secret out of the HPACK table, which the guest's headers share.
            value.set_sensitive(true);
            chosen.insert(&header.name, value);
            let detail = format!("set {} on {}", header.name, what());
            verdicts.push(Verdict::new(Reason::Injected, detail).by(&rule.host));
        }
        if let Some((_, host, detail)) = near_miss.filter(|(name, ..)| !chosen.contains_key(name)) {
            verdicts.push(Verdict::new(Reason::NotInjected, detail).by(host));
        }
        if !chosen.is_empty() {
            remove_overrides(head);
        }
        for (name, value) in chosen {
            head.headers.insert(name, value);
        }
        Ok(verdicts)
    }

    pub(super) fn render(&self, credential: &Credential) -> String {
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

    /// Cannot panic: `fetch` loaded every secret that its rules use.
    pub(super) fn value(&self, name: &str) -> &str {
        self.secrets[name].value.expose()
    }
}
