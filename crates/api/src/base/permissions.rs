//! The permission that each route needs. A route that is not here serves no key.
//!
//! MCP's tools and the console call the native routes, so this decides for them too.
//! [`Permission`] says who has each.

use axum::extract::{MatchedPath, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use warren_control::Permission::{self, Admin, Create, Manage, Review, See, SignIn, Use};
use warren_control::{Caller, Control};
use warren_model::{Code, PROJECT_HEADER};

use super::extract::header;
use super::problem::Result;
use super::request_guard::RequestGuard;
use super::telemetry::KeyId;

/// Each has its methods, of which `*` is any, and its path.
pub(crate) const ROUTES: &[(&str, &str, Permission)] = &[
    ("GET", "/v1/sandboxes", See),
    ("POST", "/v1/sandboxes", Create),
    ("GET", "/v1/sandboxes/{sandbox}", See),
    ("PATCH", "/v1/sandboxes/{sandbox}", Create),
    ("DELETE", "/v1/sandboxes/{sandbox}", Use),
    ("POST", "/v1/sandboxes/{sandbox}/pause", Use),
    ("POST", "/v1/sandboxes/{sandbox}/resume", Use),
    ("POST", "/v1/sandboxes/{sandbox}/rollback", Use),
    ("POST", "/v1/sandboxes/{sandbox}/undo", Use),
    ("POST", "/v1/sandboxes/{sandbox}/fork", Create),
    ("POST", "/v1/sandboxes/{sandbox}/promote", Create),
    ("GET", "/v1/sandboxes/{sandbox}/metrics", See),
    ("GET", "/v1/sandboxes/{sandbox}/checkpoints", See),
    ("POST", "/v1/sandboxes/{sandbox}/checkpoints", Use),
    ("GET", "/v1/sandboxes/{sandbox}/steps", See),
    ("GET", "/v1/sandboxes/{sandbox}/steps/{step}", Use),
    ("GET", "/v1/sandboxes/{sandbox}/diff", Use),
    ("POST", "/v1/sandboxes/{sandbox}/exec", Use),
    ("POST", "/v1/sandboxes/{sandbox}/code", Use),
    ("GET", "/v1/sandboxes/{sandbox}/screen", Use),
    ("GET POST", "/v1/sandboxes/{sandbox}/commands", Use),
    ("GET", "/v1/sandboxes/{sandbox}/commands/{command}", Use),
    ("GET", "/v1/sandboxes/{sandbox}/commands/{command}/output", Use),
    ("POST", "/v1/sandboxes/{sandbox}/commands/{command}/attach", Use),
    ("POST", "/v1/sandboxes/{sandbox}/commands/{command}/stdin", Use),
    ("POST", "/v1/sandboxes/{sandbox}/commands/{command}/signal", Use),
    ("POST", "/v1/sandboxes/{sandbox}/commands/{command}/resize", Use),
    ("GET PUT DELETE", "/v1/sandboxes/{sandbox}/files", Use),
    ("GET", "/v1/sandboxes/{sandbox}/files/stat", Use),
    ("GET", "/v1/sandboxes/{sandbox}/files/list", Use),
    ("POST", "/v1/sandboxes/{sandbox}/files/mkdir", Use),
    ("POST", "/v1/sandboxes/{sandbox}/files/move", Use),
    ("GET PUT", "/v1/sandboxes/{sandbox}/files/archive", Use),
    ("GET", "/v1/sandboxes/{sandbox}/network", See),
    ("PUT", "/v1/sandboxes/{sandbox}/network", Use),
    ("GET", "/v1/sandboxes/{sandbox}/network/log", See),
    ("GET POST", "/v1/sandboxes/{sandbox}/ports", Use),
    ("DELETE", "/v1/sandboxes/{sandbox}/ports/{port}", Use),
    ("GET", "/v1/sandboxes/{sandbox}/ports/{port}/tunnel", Use),
    ("GET", "/v1/approvals", See),
    ("POST", "/v1/approvals/{approval}", Create),
    ("GET", "/v1/operations/{operation}", See),
    ("GET", "/v1/checkpoints", See),
    ("GET", "/v1/checkpoints/{checkpoint}", See),
    ("DELETE", "/v1/checkpoints/{checkpoint}", Use),
    ("GET", "/v1/checkpoints/{checkpoint}/export", Create),
    ("POST", "/v1/checkpoints/import", Create),
    ("GET", "/v1/templates", See),
    ("POST", "/v1/templates", Create),
    ("GET", "/v1/templates/{template}", See),
    ("PUT DELETE", "/v1/templates/{template}", Create),
    ("PATCH", "/v1/templates/{template}", Admin),
    ("GET", "/v1/templates/builds/{operation}/log", Create),
    ("POST", "/v1/templates/builds/{operation}/cancel", Create),
    ("DELETE", "/v1/templates/builds/cache", Manage),
    ("GET PUT DELETE", "/v1/templates/uploads/{upload}", Create),
    ("GET", "/v1/volumes", Review),
    ("POST", "/v1/volumes", Create),
    ("GET", "/v1/volumes/{volume}", Review),
    ("DELETE", "/v1/volumes/{volume}", Create),
    ("GET PUT DELETE", "/v1/volumes/{volume}/files", Create),
    ("GET", "/v1/volumes/{volume}/files/stat", Create),
    ("GET", "/v1/volumes/{volume}/files/list", Create),
    ("POST", "/v1/volumes/{volume}/files/mkdir", Create),
    ("POST", "/v1/volumes/{volume}/files/move", Create),
    ("GET PUT", "/v1/volumes/{volume}/files/archive", Create),
    ("GET", "/v1/secrets", Review),
    ("PUT PATCH DELETE", "/v1/secrets/{secret}", Manage),
    ("GET", "/v1/keys", Manage),
    ("POST", "/v1/keys", SignIn),
    ("DELETE", "/v1/keys/{key}", SignIn),
    ("GET", "/v1/events", See),
    ("GET POST", "/v1/webhooks", Manage),
    ("DELETE", "/v1/webhooks/{webhook}", Manage),
    ("GET", "/v1/projects", See),
    ("POST", "/v1/projects", Admin),
    ("GET", "/v1/projects/{project}", See),
    ("PATCH DELETE", "/v1/projects/{project}", Admin),
    ("GET", "/v1/usage", Review),
    ("GET", "/v1/usage/periods", Review),
    ("GET", "/v1/storage", Review),
    ("GET", "/v1/storage/prunable", Create),
    ("GET", "/v1/nodes", Admin),
    ("PUT DELETE", "/v1/nodes/{node}/drain", Admin),
    ("GET", "/metrics", Admin),
    ("*", "/mcp", See),
    // E2B's.
    ("POST", "/sandboxes", Create),
    ("GET", "/v2/sandboxes", See),
    ("POST", "/v2/sandboxes", Create),
    ("GET", "/sandboxes/{id}", See),
    ("DELETE", "/sandboxes/{id}", Use),
    ("POST", "/sandboxes/{id}/connect", Use),
    ("POST", "/v2/sandboxes/{id}/connect", Use),
    ("POST", "/sandboxes/{id}/timeout", Create),
    ("POST", "/sandboxes/{id}/pause", Use),
    ("PUT", "/sandboxes/{id}/paused-retention", Create),
    ("PUT", "/sandboxes/{id}/network", Use),
    ("GET", "/sandboxes/{id}/metrics", See),
    ("GET", "/sandboxes/{id}/logs", See),
    ("POST", "/sandboxes/{id}/fork", Create),
    ("POST", "/sandboxes/{id}/snapshots", Use),
    ("GET", "/snapshots", See),
    ("GET", "/volumes", Review),
    ("POST", "/volumes", Create),
    ("GET DELETE", "/volumes/{id}", Create),
    ("GET", "/secrets", Review),
    ("POST", "/secrets", Manage),
    ("GET", "/secrets/{name}", Review),
    ("POST DELETE", "/secrets/{name}", Manage),
    ("GET", "/templates/aliases/{name}", See),
    ("POST DELETE", "/templates/tags", Create),
    ("GET", "/templates/{id}/tags", See),
    ("DELETE", "/templates/{id}", Create),
    ("*", "/templates/{id}/builds", See),
    ("GET", "/templates", See),
    ("GET", "/v2/templates", See),
    ("*", "/v2/templates/{id}", See),
    ("POST", "/v3/templates", Create),
    ("GET", "/templates/{id}/files/{hash}", Create),
    ("POST", "/v2/templates/{id}/builds/{build}", Create),
    ("GET", "/templates/{id}/builds/{build}/status", Create),
    ("GET", "/events/sandboxes", See),
    ("GET", "/events/sandboxes/{id}", See),
    ("GET POST", "/events/webhooks", Manage),
    ("GET PATCH DELETE", "/events/webhooks/{id}", Manage),
];

fn permission_for(method: &Method, path: &str) -> Option<Permission> {
    let method = if method == Method::HEAD { "GET" } else { method.as_str() };
    let takes = |methods: &str| methods.split(' ').any(|one| one == method || one == "*");
    ROUTES.iter().find(|(methods, own, _)| *own == path && takes(methods)).map(|route| route.2)
}

/// Serves the request if the caller may use its route, with the [`Caller`] in its extensions.
pub(crate) async fn serve_for(
    control: &Control,
    caller: Caller,
    mut request: Request,
    next: Next,
) -> Response {
    let key = KeyId(caller.key.id.clone());
    let path = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let permission = permission_for(request.method(), path);
    let guard = RequestGuard::of(request.extensions());
    let project = header(request.headers(), PROJECT_HEADER).map(|it| it.map(str::to_owned));
    let permitting = async {
        let unknown = || Code::MethodNotAllowed.because("this route does not take that method");
        let mut caller = caller.permitted(permission.ok_or_else(unknown)?)?;
        guard.bind_to(control, &(&caller.key).into())?;
        if let Some(project) = project? {
            caller = control.access.in_project(caller, &project).await?;
        }
        Result::<_>::Ok(caller)
    };
    let mut response = match permitting.await {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(refusal) => axum::response::IntoResponse::into_response(refusal),
    };
    response.extensions_mut().insert(key);
    response
}
