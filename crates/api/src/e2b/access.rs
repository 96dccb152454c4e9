//! Who may call: an API key on the control routes, and a token or a signature in a sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use jiff::Timestamp;
use ring::digest::{self, SHA256};
use ring::hmac::{self, HMAC_SHA256, Key};
use warren_control::{Caller, Guest, Selected, Target, Waking};
use warren_model::Code;

use super::{E2b, Shared};
use crate::native::extract::{Path, header};
use crate::native::problem::{Refusal, Result, invalid};
use crate::telemetry::KeyId;

/// Lets a token be recognised, and kept from a guest.
pub(crate) const ACCESS_TOKEN_PREFIX: &str = "warrenaccess_";
pub(super) const ACCESS_TOKEN_HEADER: &str = "X-Access-Token";

pub(super) async fn authenticate(
    e2b: Shared,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let missing = || Code::Unauthenticated.because("send an API key, as `X-API-Key`");
    let key = header(request.headers(), "X-API-Key")?.ok_or_else(missing)?;
    let caller = e2b.control.authenticate(key).await?;
    // It would be handed a token that outlasts it.
    caller.require_whole_project("use E2B's API")?;
    let key = KeyId(caller.key.id.clone());
    request.extensions_mut().insert(caller);
    let mut response = next.run(request).await;
    response.extensions_mut().insert(key);
    Ok(response)
}

/// The sandbox that a control route's path names, and who asks.
pub(super) struct Subject(pub Selected, pub Caller);

impl FromRequestParts<Arc<E2b>> for Subject {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        let Path::<String>(id) = Path::from_request_parts(parts, e2b).await?;
        let caller = parts.extensions.get::<Caller>().cloned();
        let caller = caller.ok_or_else(|| Code::Internal.because("a route lacks its layers"))?;
        Ok(Self(e2b.control.select(&caller, &id, None).await?, caller))
    }
}

/// A sandbox's token is derived from its id, so it is stored nowhere and lasts as long as that does.
pub(super) struct Tokens(Key);

impl Tokens {
    pub(super) fn new(key: &[u8]) -> Self {
        Self(Key::new(HMAC_SHA256, key))
    }

    pub(super) fn of(&self, sandbox: &str) -> String {
        format!("{ACCESS_TOKEN_PREFIX}{}", hex::encode(hmac::sign(&self.0, sandbox.as_bytes())))
    }

    fn opens(&self, token: &str, sandbox: &str) -> bool {
        let tag = token.strip_prefix(ACCESS_TOKEN_PREFIX).and_then(|tag| hex::decode(tag).ok());
        tag.is_some_and(|tag| hmac::verify(&self.0, sandbox.as_bytes(), &tag).is_ok())
    }
}

/// In a request's extensions, the sandbox that its host name gave.
#[derive(Clone)]
pub(crate) struct Addressed(pub String);

pub(super) fn addressed(parts: &Parts) -> Result<Option<&str>> {
    match parts.extensions.get::<Addressed>() {
        Some(Addressed(sandbox)) => Ok(Some(sandbox)),
        None => header(&parts.headers, "E2b-Sandbox-Id"),
    }
}

/// A way into the sandbox whose token the request holds, as the user whom it names.
pub(super) struct Inside {
    pub guest: Guest,
    pub sandbox: String,
    pub user: Option<String>,
}

impl Inside {
    /// For a request that has been let in.
    pub(super) async fn of(e2b: &E2b, sandbox: &str, user: Option<String>) -> Result<Self> {
        let guest = e2b.control.guest_by_id(sandbox, Waking::Allowed).await?;
        Ok(Self { guest, sandbox: sandbox.into(), user: user.filter(|user| !user.is_empty()) })
    }

    /// `own`, over the variables that E2B gives every process.
    pub(super) fn env(&self, own: BTreeMap<String, String>) -> BTreeMap<String, String> {
        let given = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &self.sandbox)];
        given.into_iter().map(|(name, value)| (name.into(), value.into())).chain(own).collect()
    }

    /// No path is the user's home.
    pub(super) fn target(&self, path: String) -> Target {
        Target { path: if path.is_empty() { "~".into() } else { path }, user: self.user.clone() }
    }
}

impl FromRequestParts<Arc<E2b>> for Inside {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        let token = header(&parts.headers, ACCESS_TOKEN_HEADER)?.unwrap_or_default();
        let sandbox = addressed(parts)?.filter(|sandbox| e2b.tokens.opens(token, sandbox));
        let sandbox = sandbox.ok_or_else(|| {
            Code::Unauthenticated.because(
                "send the sandbox's id as `E2b-Sandbox-Id`, and its token as `X-Access-Token`",
            )
        })?;
        let user = |encoded| {
            let login = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
            Some(login.split_once(':')?.0.to_owned())
        };
        let basic =
            header(&parts.headers, "Authorization")?.and_then(|it| it.strip_prefix("Basic "));
        let unreadable = || invalid("the Authorization header names no user");
        Self::of(e2b, sandbox, basic.map(|it| user(it).ok_or_else(unreadable)).transpose()?).await
    }
}

/// What a signed URL claims.
pub(super) struct Signed<'a> {
    pub path: &'a str,
    /// `read` or `write`.
    pub operation: &'a str,
    pub user: &'a str,
    pub expiry: Option<i64>,
    pub signature: &'a str,
}

impl E2b {
    /// The sandbox whose token made the signature. Unless its host does, such a URL names none.
    pub(super) async fn signer(&self, named: Option<&str>, signed: Signed<'_>) -> Result<String> {
        let Signed { path, operation, user, expiry, signature } = signed;
        let mut start = digest::Context::new(&SHA256);
        start.update(format!("{path}:{operation}:{user}:").as_bytes());
        let end = expiry.map(|expiry| format!(":{expiry}")).unwrap_or_default();
        // Hashed again, so that the time that comparing takes says nothing.
        let hashed = |bytes: &[u8]| digest::digest(&SHA256, bytes);
        let given = signature.strip_prefix("v1_").unwrap_or_default().replace(' ', "+");
        let given = hashed(&BASE64_STANDARD_NO_PAD.decode(given).unwrap_or_default());
        let made_it = |sandbox: &String| {
            let mut claim = start.clone();
            claim.update(format!("{}{end}", self.tokens.of(sandbox)).as_bytes());
            hashed(claim.finish().as_ref()).as_ref() == given.as_ref()
        };
        let candidates = match named {
            Some(sandbox) => vec![sandbox.to_owned()],
            None => self.control.sandboxes_with_every_port().await?,
        };
        let refusal = match candidates.into_iter().find(made_it) {
            None => "the signature is not valid, or its sandbox is gone",
            // The SDKs' tests expect these words.
            Some(_) if expiry.is_some_and(|it| it < Timestamp::now().as_second()) => {
                "signature is already expired"
            }
            Some(sandbox) => return Ok(sandbox),
        };
        Err(Code::Unauthenticated.because(refusal).into())
    }
}
