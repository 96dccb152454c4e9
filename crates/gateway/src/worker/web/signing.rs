//! Signs a request for AWS, if the guest signed it with the placeholder.

use std::sync::Arc;
use std::time::SystemTime;

use http::request::Parts;

use super::body::Outgoing;
use super::credentials::Credentials;
use super::request::Scheme;
use crate::aws::{self, Scope};
use crate::limits;
use crate::name::Host;
use crate::policy::{AwsRule, Injection, Request};
use crate::verdict::{Kind, Reason, Verdict};
use crate::worker::admitted::Connection;

pub(super) struct Signer<'a> {
    pub connection: &'a Connection,
    pub scheme: Scheme,
    pub rules: &'a [Arc<Injection>],
    pub scope: &'a Scope,
}

impl Signer<'_> {
    /// Returns the forms of the session token that the response may echo. The secret key itself is
    /// never sent.
    pub(super) async fn sign(
        &self,
        request: &Request,
        head: &mut Parts,
        body: &mut Outgoing,
    ) -> Result<Vec<String>, Verdict> {
        let (Connection { sandbox, target, .. }, scope) = (self.connection, self.scope);
        let (injection, rule) = self.rule_for(request)?;
        let is_read = aws::must_read_body(head, scope.is_s3());
        if is_read {
            body.read_until(sandbox, limits::BUFFERED_BYTES, |_| Ok(false)).await?;
        }
        aws::check_call(head, body.read(), &scope.service, scope.is_s3()).map_err(aws::refused)?;

        let secrets = Credentials::fetch(sandbox, vec![injection]).await?;
        secrets.check_target(injection, target)?;
        let token = rule.settings.session_token.as_ref().map(|name| secrets.value(name).trim());
        let credentials = aws_credential_types::Credentials::new(
            secrets.render(&rule.access_key_id).trim(),
            secrets.value(&rule.settings.secret).trim(),
            token.map(Into::into),
            None,
            "warren",
        );
        scope.sign(head, is_read.then(|| body.read()), credentials, SystemTime::now())?;
        let detail = format!("signed {} {} for {}", head.method, head.uri.path(), scope.service);
        self.connection
            .record(Kind::Request, &Verdict::new(Reason::Injected, detail).by(&injection.host));

        // S3 explains a bad signature by quoting the request, also as spaced hexadecimal bytes.
        let spaced =
            |token: &str| Vec::from_iter(token.bytes().map(|it| hex::encode([it]))).join(" ");
        Ok(token.into_iter().flat_map(|token| [token.to_owned(), spaced(token)]).collect())
    }

    fn rule_for(&self, request: &Request) -> Result<(&Injection, &AwsRule), Verdict> {
        let (target, service) = (&self.connection.target, &self.scope.service);
        let mut why = format!("the policy does not sign for {service}");
        for injection in self.rules.iter().filter(|rule| rule.is_for(target)) {
            let (Some(rule), Host::Name(host)) = (injection.aws(), &target.host) else { continue };
            if !rule.settings.services.contains(service) {
                continue;
            }
            why = if self.scheme != Scheme::Https {
                "only HTTPS is signed".into()
            } else if !aws::is_host_of(service, host, injection.host.exact_name().is_some()) {
                format!("this is not a host of {service} itself")
            } else if !rule.filter.surely_matches(request) {
                format!("the policy does not sign {} {}", request.method, request.path.as_str())
            } else {
                return Ok((injection, rule));
            };
        }
        Err(aws::refused(why))
    }
}
