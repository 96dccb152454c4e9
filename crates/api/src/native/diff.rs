//! What differs between two states, as a list of paths or as a patch.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use warren_control::Span;
use warren_model::{Diff, limits};
use warren_node_api::{Binaries, Comparison, Exclusions, Target};

use super::access::Subject;
use super::openapi::{Binary, GuestProblems};
use super::state::{Shared, Table};
use crate::base::download;
use crate::base::extract::Query;
use crate::base::problem::{Result, invalid};

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(diff_sandbox))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Asked {
    /// Any checkpoint of the project, or another sandbox as it is now. By default, the sandbox as it
    /// started.
    from: Option<String>,
    /// In place of `from`: the state before the step with this `n`.
    #[param(minimum = 1)]
    before: Option<u64>,
    /// Like `from`; the sandbox as it is now by default.
    to: Option<String>,
    /// In place of those three: what the step with this `n` changed.
    #[param(minimum = 1)]
    step: Option<u64>,
    /// Compares only what is under this path; `/` by default. A patch's paths start here.
    path: Option<String>,
    /// `paths` by default.
    #[param(inline)]
    format: Option<Format>,
    /// True by default. With false, a patch only names binary and large files, so it may not apply.
    binary: Option<bool>,
}

// Apart from `Asked`, whose parser cannot read a parameter that is repeated.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct Excluded {
    /// Globs to leave out: a name at any depth, a path from `path`, or an absolute one. A patch
    /// always leaves out `.git`.
    #[param(required = false)]
    exclude: Vec<String>,
}

impl Excluded {
    fn among(pairs: Vec<(String, String)>) -> Self {
        let globs = pairs.into_iter().filter(|(name, _)| name == "exclude").map(|(_, glob)| glob);
        Self { exclude: globs.collect() }
    }
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    Paths,
    Patch,
}

/// Compare two states by content
///
/// The reply lists paths or, with `format=patch`, is a patch that `git apply` takes.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/diff", tag = "history", params(Asked, Excluded),
    responses((status = 200, content((Diff = "application/json"), (Binary = "application/octet-stream"))), (status = 413), GuestProblems)
)]
async fn diff_sandbox(
    api: Shared,
    subject: Subject,
    Query(asked): Query<Asked>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Response> {
    let Asked { from, before, to, step, path, format, binary } = asked;
    let span = match (from, before, to, step) {
        (None, None, None, Some(n)) => Span::Step(n),
        (None, Some(n), to, None) => Span::SinceStep { n, to },
        (from, None, to, None) => Span::Between { from, to },
        _ => return Err(invalid("give `step` alone, or `to` with one of `from` and `before`")),
    };
    let root = Target { path: path.unwrap_or_else(|| "/".into()), user: None };
    limits::check_path("path", &root.path)?;
    let Excluded { mut exclude } = Excluded::among(pairs);
    limits::check_total("exclude", exclude.len(), limits::DIFF_EXCLUDES, "patterns")?;
    let is_patch = format == Some(Format::Patch);
    exclude.extend(is_patch.then(|| ".git".into()));
    let exclusions = Exclusions::new(&exclude)?;

    let guests = api.control.sandboxes.open_span(&subject.selected, span).await?;
    let comparison = guests.map(|[before, after]| Comparison { before, after, root, exclusions });
    let binaries = if binary == Some(false) { Binaries::OnlyNamed } else { Binaries::Included };
    Ok(match (comparison, is_patch) {
        (Some(comparison), true) => download::file_reply(comparison.patch(binaries).await?.into()),
        (Some(comparison), false) => Json(comparison.paths().await?).into_response(),
        (None, true) => download::file_reply(Vec::new().into()),
        (None, false) => Json(Diff::default()).into_response(),
    })
}
