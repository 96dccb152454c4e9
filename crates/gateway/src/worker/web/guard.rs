//! Applies a host's `requests`, `git` and `ask` rules to one request, before any of it leaves.

use http::header::CONTENT_ENCODING;
use http::request::Parts;
use http::{Method, Version};
use warren_model::Held;

use super::body::Outgoing;
use super::request::refuse_overrides;
use crate::git::{self, Push, Service};
use crate::limits;
use crate::policy::{Grant, Request, Rules};
use crate::verdict::{Kind, Reason, Verdict};
use crate::worker::admitted::Connection;
use crate::worker::sandbox::Sandbox;

/// Returns once the request may leave, which may be when a person has approved it. A push that is
/// refused gives the reply for git instead.
pub(super) async fn check(
    connection: &Connection,
    request: &Request,
    head: &mut Parts,
    body: &mut Outgoing,
) -> Result<Option<Vec<u8>>, Verdict> {
    let Connection { sandbox, target, .. } = connection;
    let grant = sandbox.rules().decide(target)?;
    if !grant.is_guarded() && !grant.asks {
        return Ok(None);
    }
    refuse_overrides(head)?;
    grant.decide_request(target.port, request)?;
    if !grant.git.is_empty()
        && let Some((verdict, report)) = check_git(connection, &grant, request, head, body).await?
    {
        connection.record(Kind::Request, &verdict);
        return Ok(Some(report));
    }

    let asks = |rules: &Rules| {
        let grant = rules.decide(target)?;
        let asks = grant.decide_request(target.port, request)?.is_some()
            || (grant.asks && connection.asks_each_request());
        if asks
            && request.method.as_str().len() + request.path.as_str().len() > limits::HELD_PATH_BYTES
        {
            return Err(Verdict::new(
                Reason::UnsupportedRequest,
                "the path is too long to show to a person",
            ));
        }
        Ok(asks)
    };
    let held = || Held {
        method: Some(request.method.to_string()),
        path: Some(visible(request.path.as_str())),
        query: head.uri.query().map(|query| {
            match query.char_indices().nth(limits::HELD_PATH_BYTES) {
                Some((end, _)) => visible(&query[..end]) + "…",
                None => visible(query),
            }
        }),
        websocket: request.is_websocket,
        ..connection.held()
    };
    tokio::select! {
        biased;
        released = connection.hold_while(Kind::Request, held, asks) => released.map(|()| None),
        // In HTTP/1, a client's hanging up shows only once its body has been read.
        Err(cut_off) = body.read_ahead(sandbox), if head.version < Version::HTTP_2 => Err(cut_off),
    }
}

/// Encodes all but ASCII, so that a guest cannot show a person look-alike or reordered letters.
fn visible(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::CONTROLS).to_string()
}

async fn check_git(
    Connection { sandbox, target, .. }: &Connection,
    grant: &Grant,
    request: &Request,
    head: &Parts,
    body: &mut Outgoing,
) -> Result<Option<(Verdict, Vec<u8>)>, Verdict> {
    let path = &request.path;
    let Some(service) = Service::of_request(&request.method, path.as_str(), head.uri.query())
    else {
        // Whatever else the host serves could change a ref too, so it needs a rule of its own.
        return match git::lfs_repository(path) {
            _ if grant.requests.is_empty() => {
                Err(git::refused("the sandbox may use this host only for git's fetch and push"))
            }
            Some(repository) => {
                let may_write = may_write_to_lfs(sandbox, request, head, body).await?;
                grant.repository(target.port, repository, may_write).map(|_| None)
            }
            None if git::may_be_gits(path) => Err(git::refused("git would not send this request")),
            None => Ok(None),
        };
    };
    let repository = grant.repository(target.port, service.repository, service.is_push)?;
    if !service.is_push || request.method == Method::GET {
        return Ok(None);
    }
    if head.headers.contains_key(CONTENT_ENCODING) {
        return Err(git::refused("a compressed push cannot be checked"));
    }
    let mut push = Push::default();
    // The piece that ends the commands may hold some of the pack.
    if !body.read_until(sandbox, 2 * limits::PUSH_BYTES, |sent| push.read(sent)).await? {
        return Err(git::refused("the push ends among its commands"));
    }
    Ok(push.refusal(|update| repository.objection(update)))
}

/// A download begins with a POST too, which only its body tells from an upload.
async fn may_write_to_lfs(
    sandbox: &Sandbox,
    request: &Request,
    head: &Parts,
    body: &mut Outgoing,
) -> Result<bool, Verdict> {
    if request.method != Method::POST || !request.path.as_str().ends_with("/info/lfs/objects/batch")
    {
        return Ok(![Method::GET, Method::HEAD].contains(&request.method));
    }
    body.read_until(sandbox, limits::PUSH_BYTES, |_| Ok(false)).await?;
    Ok(head.headers.contains_key(CONTENT_ENCODING) || !git::is_lfs_download(body.read()))
}
