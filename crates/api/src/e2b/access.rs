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
use tokio::task::spawn_blocking;
use warren_control::{Caller, Grant, Principal, Selected};
use warren_model::{Code, SandboxId};
use warren_node_api::{Guest, Target, Waking};

use super::state::{E2b, Shared};
use crate::base::domain::Addressed;
use crate::base::extract::{Path, header};
use crate::base::permissions;
use crate::base::problem::{Refusal, Result, invalid};
use crate::base::request_guard::RequestGuard;
use crate::base::tokens::ACCESS_TOKEN_PREFIX;
use crate::serving::Peer;

pub(super) const ACCESS_TOKEN_HEADER: &str = "X-Access-Token";

pub(super) async fn authenticate(e2b: Shared, request: Request, next: Next) -> Result<Response> {
    let missing = || Code::Unauthenticated.because("send an API key, as `X-API-Key`");
    let key = header(request.headers(), "X-API-Key")?.ok_or_else(missing)?;
    let caller = e2b.control.access.authenticate(key).await?;
    // A key that is limited to one sandbox is refused: it would be given a token that outlasts it.
    caller.require_whole_project("use E2B's API")?;
    Ok(permissions::serve_for(&e2b.control, caller, request, next).await)
}

/// The sandbox that a control route's path names, and who asks.
pub(super) struct Subject(pub Selected, pub Caller);

impl FromRequestParts<Arc<E2b>> for Subject {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        let Path::<String>(id) = Path::from_request_parts(parts, e2b).await?;
        let caller = parts.extensions.get::<Caller>().cloned();
        let caller = caller.ok_or_else(|| Code::Internal.because("a route lacks its layers"))?;
        Ok(Self(e2b.control.sandboxes.select(&caller, &id, None).await?, caller))
    }
}

pub(super) fn addressed(parts: &Parts) -> Result<Option<SandboxId>> {
    match parts.extensions.get::<Addressed>() {
        Some(Addressed(sandbox)) => Ok(Some(sandbox.clone())),
        None => Ok(header(&parts.headers, "E2b-Sandbox-Id")?.map(SandboxId::from)),
    }
}

/// The guest of the sandbox whose token the request holds, and the user that the request names.
pub(super) struct AuthorizedGuest {
    pub guest: Guest,
    pub sandbox: SandboxId,
    pub user: Option<String>,
}

impl AuthorizedGuest {
    /// The caller must have authenticated the request.
    pub(super) async fn of(
        e2b: &E2b,
        parts: &Parts,
        sandbox: &SandboxId,
        principal: &Principal,
        user: Option<String>,
    ) -> Result<Self> {
        RequestGuard::of(&parts.extensions).bind_to(&e2b.control, principal)?;
        let guest =
            e2b.control.sandboxes.guest_by_id(sandbox, Waking::Allowed, principal.key_id()).await?;
        Ok(Self { guest, sandbox: sandbox.clone(), user: user.filter(|user| !user.is_empty()) })
    }

    /// The variables that E2B gives every process, overridden by `own`.
    pub(super) fn env(&self, own: BTreeMap<String, String>) -> BTreeMap<String, String> {
        let given = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", self.sandbox.as_str())];
        given.into_iter().map(|(name, value)| (name.into(), value.into())).chain(own).collect()
    }

    /// An empty path means the template's working directory.
    pub(super) fn target(&self, path: String) -> Target {
        let path = if path.is_empty() { ".".into() } else { from_home(path) };
        Target { path, user: self.user.clone() }
    }
}

/// At E2B a relative path starts at the user's home, whatever the working directory.
pub(super) fn from_home(path: String) -> String {
    if path.is_empty() || path.starts_with(['/', '~']) { path } else { format!("~/{path}") }
}

impl FromRequestParts<Arc<E2b>> for AuthorizedGuest {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        let token = header(&parts.headers, ACCESS_TOKEN_HEADER)?.unwrap_or_default();
        let refused = || {
            Code::Unauthenticated.because(
                "send the sandbox's id as `E2b-Sandbox-Id`, and as `X-Access-Token` a token whose key still exists",
            )
        };
        let sandbox = &addressed(parts)?
            .filter(|_| token.starts_with(ACCESS_TOKEN_PREFIX))
            .ok_or_else(refused)?;
        let grants = e2b.control.access.grants(sandbox).await?;
        let Some(grant) = grants.iter().find(|grant| e2b.tokens.came_from(token, grant)) else {
            // The SDKs must be able to tell that their sandbox has ended.
            e2b.control.access.require_sandbox(sandbox).await?;
            return Err(refused().into());
        };
        let user = |encoded| {
            let login = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
            Some(login.split_once(':')?.0.to_owned())
        };
        let basic =
            header(&parts.headers, "Authorization")?.and_then(|it| it.strip_prefix("Basic "));
        let unreadable = || invalid("the Authorization header names no user");
        let user = basic.map(|it| user(it).ok_or_else(unreadable)).transpose()?;
        Self::of(e2b, parts, sandbox, &grant.principal, user).await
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
    /// The grant whose token made the signature. A signed URL may name no sandbox, in which case
    /// every grant is tried.
    pub(super) async fn signer(&self, parts: &Parts, signed: Signed<'_>) -> Result<Grant> {
        let not_valid = || {
            Code::Unauthenticated
                .because("the signature is not valid, or its sandbox or key is gone")
        };
        let Signed { path, operation, user, expiry, signature } = signed;
        let given = signature.strip_prefix("v1_").unwrap_or_default().replace(' ', "+");
        let given = BASE64_STANDARD_NO_PAD.decode(given).ok();
        let given =
            given.filter(|bytes| bytes.len() == SHA256.output_len()).ok_or_else(not_valid)?;
        let mut start = digest::Context::new(&SHA256);
        start.update(format!("{path}:{operation}:{user}:").as_bytes());
        let end = expiry.map(|expiry| format!(":{expiry}")).unwrap_or_default();
        // Hashed again, so that the comparison's timing leaks nothing.
        let hashed = |bytes: &[u8]| digest::digest(&SHA256, bytes);
        let (given, tokens) = (hashed(&given), self.tokens.clone());
        let made_it = move |grant: &Grant| {
            let mut claim = start.clone();
            claim.update(format!("{}{end}", tokens.of(grant)).as_bytes());
            hashed(claim.finish().as_ref()).as_ref() == given.as_ref()
        };
        let found = match addressed(parts)? {
            Some(sandbox) => self.control.access.grants(&sandbox).await?.into_iter().find(made_it),
            None => {
                let client = parts.extensions.get().map(|Peer(address)| address.ip().to_string());
                let permit =
                    self.control.admission.searches.take(&client.unwrap_or_default()).await;
                let grants = self.control.access.grants_with_every_port().await?;
                let searching =
                    spawn_blocking(move || (grants.into_iter().find(made_it), permit).0);
                searching.await.map_err(|error| Code::Internal.because(error))?
            }
        };
        let grant = found.ok_or_else(not_valid)?;
        if expiry.is_some_and(|it| it < Timestamp::now().as_second()) {
            // The SDKs' tests expect these words.
            return Err(Code::Unauthenticated.because("signature is already expired").into());
        }
        Ok(grant)
    }
}
