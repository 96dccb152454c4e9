//! Refuses a query that the route's documentation does not allow, so that a misspelt filter or
//! flag is never silently ignored.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use percent_encoding::percent_decode_str;
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::{OpenApi, RefOr};

use crate::base::extract::MetadataFilter;
use crate::base::problem::{Result, invalid};

/// The parameters that may be given more than once.
const LISTS: [&str; 1] = ["exclude"];

/// The names of each route's query parameters.
pub(super) struct Parameters(HashMap<(Method, String), Vec<String>>);

impl Parameters {
    pub(super) fn new(described: &OpenApi) -> Self {
        let mut routes = HashMap::new();
        for (path, item) in &described.paths.paths {
            for (method, operation) in [
                (Method::GET, &item.get),
                (Method::HEAD, &item.get),
                (Method::POST, &item.post),
                (Method::PUT, &item.put),
                (Method::PATCH, &item.patch),
                (Method::DELETE, &item.delete),
                (Method::OPTIONS, &item.options),
            ] {
                let parameters =
                    operation.iter().flat_map(|operation| operation.parameters.iter().flatten());
                let names = parameters.filter_map(|parameter| match parameter {
                    RefOr::T(parameter) if parameter.parameter_in == ParameterIn::Query => {
                        Some(parameter.name.clone())
                    }
                    _ => None,
                });
                routes.insert((method, path.clone()), names.collect());
            }
        }
        Self(routes)
    }
}

pub(super) async fn check(
    State(parameters): State<Arc<Parameters>>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response> {
    if let Some(query) = request.uri().query() {
        let known = parameters.0.get(&(request.method().clone(), route.as_str().to_owned()));
        check_query(query, known.map_or(&[], Vec::as_slice))?;
    }
    Ok(next.run(request).await)
}

fn check_query(query: &str, known: &[String]) -> Result<()> {
    // The parser would put U+FFFD in place of other bytes, and so name another file.
    if !percent_decode_str(query).decode_utf8().is_ok_and(|text| !text.contains('\0')) {
        return Err(invalid("the query must be percent-encoded UTF-8, with no NUL character"));
    }
    let mut seen = HashSet::new();
    for (name, _) in form_urlencoded::parse(query.as_bytes()) {
        let listed_as =
            if name.starts_with(MetadataFilter::PREFIX) { MetadataFilter::NAME } else { &name };
        if !known.iter().any(|known| known == listed_as) {
            let takes =
                if known.is_empty() { "none".into() } else { format!("`{}`", known.join("`, `")) };
            return Err(invalid(format!(
                "unknown query parameter `{name}`; this route takes {takes}"
            )));
        }
        if let Some(name) = seen.replace(name).filter(|name| !LISTS.contains(&&**name)) {
            return Err(invalid(format!(
                "the query parameter `{name}` is given twice; give it once"
            )));
        }
    }
    Ok(())
}
