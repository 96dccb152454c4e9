//! The pulling half of the OCI distribution protocol: logging in, retrying and resuming.
//!
//! The `oci-client` crate takes no resolver or redirect policy, so it could not keep a pull away
//! from internal addresses, as `http` does.
//! The caller checks the digests.

use std::path::Path;
use std::time::Duration;

use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue, RANGE, WWW_AUTHENTICATE};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use warren_model::{Code, Error, Result};

use super::credentials::TOKEN_USER;
use super::http::{Failure, small_body, successful};
use super::manifest::{Descriptor, MEDIA_TYPES, digits, parse};
use super::{Credentials, Reference};
use crate::streams::{Slice, about, invalid};
use crate::{AddressRule, Dialler};

const ATTEMPTS: u32 = 5;
/// Doubled after each attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A registry that asks for a longer wait fails the build at once.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Registry {
    http: Dialler,
    reference: Reference,
    credentials: Option<Credentials>,
    /// Known once the registry has answered.
    scheme: Option<&'static str>,
    login: Login,
}

enum Login {
    Anonymous,
    Basic,
    Bearer(String),
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry {
    pub(super) fn new(
        reference: Reference,
        credentials: Option<Credentials>,
        rule: AddressRule,
    ) -> Self {
        Self {
            http: Dialler::new(rule),
            reference,
            credentials,
            scheme: None,
            login: Login::Anonymous,
        }
    }

    pub(super) async fn document(&mut self, route: &str, version: &str) -> Result<Vec<u8>> {
        let (path, mut attempts) = (format!("{route}/{version}"), 0);
        loop {
            match async { small_body(self.get(&path, 0).await?).await }.await {
                Ok(document) => return Ok(document),
                Err(failure) => self.pause(failure, &mut attempts).await?,
            }
        }
    }

    pub(super) async fn download(
        &mut self,
        blob: &Descriptor,
        scratch: &Path,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Slice> {
        digits(&blob.digest)?;
        let mut file = File::from_std(tempfile::tempfile_in(scratch).map_err(about("a download"))?);
        let mut attempts = 0;
        while let Err(failure) = self.resume(blob, &mut file, progress).await {
            self.pause(failure, &mut attempts).await?;
        }
        Slice::whole(file.into_std().await).map_err(about("a download"))
    }

    /// Waits until the next attempt is due, or gives up.
    async fn pause(&self, failure: Failure, attempts: &mut u32) -> Result<()> {
        let backoff = FIRST_PAUSE * (1 << *attempts);
        *attempts += 1;
        let pause = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Transient(cause) if *attempts == ATTEMPTS => {
                return Err(invalid(format!("the pull failed {ATTEMPTS} times: {cause}")));
            }
            Failure::Transient(_) => backoff,
            Failure::RateLimited(wait) if *attempts == ATTEMPTS || wait > Some(LONGEST_PAUSE) => {
                return Err(self.rate_limited(wait));
            }
            Failure::RateLimited(wait) => backoff.max(wait.unwrap_or_default()),
        };
        tokio::time::sleep(pause).await;
        Ok(())
    }

    fn rate_limited(&self, wait: Option<Duration>) -> Error {
        let when = wait.map_or_else(
            || "later".into(),
            |wait| format!("in {} min", wait.as_secs().div_ceil(60).max(1)),
        );
        let remedy = match self.credentials {
            Some(_) => "log in to an account with a higher limit",
            None => "run `docker login`, since a login lifts the limit on anonymous pulls",
        };
        Code::TooManyRequests.because(format!(
            "{} limits the rate of pulls, and answered 429; try again {when}, or {remedy}",
            self.reference.registry
        ))
    }

    async fn resume(
        &mut self,
        blob: &Descriptor,
        file: &mut File,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Failure> {
        let on_disk = about("a download");
        file.flush().await.map_err(&on_disk)?;
        let mut length = file.stream_position().await.map_err(&on_disk)?;
        let mut response = self.get(&format!("blobs/{}", blob.digest), length).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            length = file.rewind().await.map_err(&on_disk)?;
        }
        let cut_off = || Failure::Transient(format!("the layer {} is cut off", blob.digest));
        while length < blob.size {
            let chunk = response.chunk().await.ok().flatten().ok_or_else(cut_off)?;
            length += chunk.len() as u64;
            file.write_all(&chunk).await.map_err(&on_disk)?;
            progress(length.min(blob.size));
        }
        Ok(file.flush().await.map_err(&on_disk)?)
    }

    async fn get(&mut self, path: &str, offset: u64) -> Result<Response, Failure> {
        let (mut response, url) = match self.scheme {
            Some(scheme) => self.send(scheme, path, offset).await?,
            None => match self.send("https", path, offset).await {
                // Fall back to plain HTTP, which the address rule refuses unless it permits it.
                Err(failure @ Failure::Transient(_)) => {
                    self.send("http", path, offset).await.map_err(|_| failure)?
                }
                answer => answer?,
            },
        };
        let scheme = *self.scheme.insert(if url.scheme() == "http" { "http" } else { "https" });
        // Tokens expire, so any request may be challenged. Ignore challenges from other origins.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin()
        {
            let challenge =
                response.headers().get(WWW_AUTHENTICATE).and_then(|it| it.to_str().ok());
            self.login = match challenge.and_then(|challenge| challenge.split_once(' ')) {
                Some((kind, rest)) if kind.eq_ignore_ascii_case("bearer") => {
                    Login::Bearer(self.token(rest).await?)
                }
                _ => Login::Basic,
            };
            (response, _) = self.send(scheme, path, offset).await?;
        }
        successful(response)
    }

    async fn send(
        &mut self,
        scheme: &str,
        path: &str,
        offset: u64,
    ) -> Result<(Response, Url), Failure> {
        let Reference { registry, repository, .. } = &self.reference;
        let url = Url::parse(&format!("{scheme}://{registry}/v2/{repository}/{path}")).map_err(
            |error| invalid(format!("{registry:?} is not a registry's address: {error}")),
        )?;
        let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MEDIA_TYPES))]);
        if offset > 0 {
            headers.insert(RANGE, format!("bytes={offset}-").parse().map_err(invalid)?);
        }
        let authorize = |request: RequestBuilder| match &self.login {
            Login::Anonymous => request,
            Login::Basic => with_password(request, self.credentials.as_ref()),
            Login::Bearer(token) => request.bearer_auth(token),
        };
        Ok((self.http.get(&url, authorize, headers).await?, url))
    }

    async fn token(&mut self, challenge: &str) -> Result<String, Failure> {
        let realm = parameter(challenge, "realm").and_then(|realm| Url::parse(realm).ok());
        let realm = realm.ok_or_else(|| invalid("the registry names no token server"))?;
        let mut query = realm.clone();
        (query.query_pairs_mut())
            .extend_pairs(parameter(challenge, "service").map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.reference.repository));
        let response = match self.credentials.as_ref() {
            Some(Credentials { username, password }) if username == TOKEN_USER => {
                let fields = [
                    ("grant_type", "refresh_token"),
                    ("client_id", "warren"),
                    ("refresh_token", password),
                ];
                query.query_pairs_mut().extend_pairs(fields);
                let request = self.http.client(&realm).await?.post(realm);
                let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
                request.body(query.query().unwrap_or_default().to_owned()).send().await?
            }
            login => self.http.get(&query, |it| with_password(it, login), HeaderMap::new()).await?,
        };
        let grant: Grant =
            parse("the registry's token", &small_body(successful(response)?).await?)?;
        Ok(grant
            .token
            .or(grant.access_token)
            .ok_or_else(|| invalid("the registry gave no token"))?)
    }
}

fn with_password(request: RequestBuilder, credentials: Option<&Credentials>) -> RequestBuilder {
    match credentials {
        Some(login) => request.basic_auth(&login.username, Some(&login.password)),
        None => request,
    }
}

/// Reads one parameter of a challenge such as `realm="...",service="..."`.
fn parameter<'a>(mut challenge: &'a str, name: &str) -> Option<&'a str> {
    loop {
        let (key, rest) = challenge.split_once('=')?;
        let (value, rest) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => rest.split_once(',').unwrap_or((rest, "")),
        };
        if key.trim_matches([' ', ',']).eq_ignore_ascii_case(name) {
            return Some(value);
        }
        challenge = rest;
    }
}
