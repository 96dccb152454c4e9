//! The OpenAPI document.
//!
//! A route's attribute says what is special about it. What the layers and extractors do for whole
//! classes of routes is added here, by the same rules.

use std::collections::BTreeMap;

use axum::Extension;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use bytes::Bytes;
use serde_json::{Value, json};
use utoipa::openapi::{OpenApi, RefOr, Response};
use utoipa::{IntoResponses, OpenApi as _, ToSchema};
use warren_model::{Exit, Gap, Interrupted, Output, Problem};

use super::idempotency;
use crate::base::{permissions, problem};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Warren", description = "Sandboxes that can be paused, checkpointed, rolled back and forked."),
    components(schemas(Problem, Output, Gap, Exit, Interrupted)),
    security(("key" = []))
)]
struct Preamble;

/// Bytes, as they are.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(super) struct Binary(#[expect(dead_code, reason = "only its schema is used")] Vec<u8>);

/// How a request that takes memory or storage can be refused.
pub(super) struct AdmissionProblems;

impl IntoResponses for AdmissionProblems {
    fn responses() -> BTreeMap<String, RefOr<Response>> {
        statuses(&[403, 404, 503, 507])
    }
}

/// How a request that enters a sandbox, and may have to wake it, can fail.
pub(super) struct GuestProblems;

impl IntoResponses for GuestProblems {
    fn responses() -> BTreeMap<String, RefOr<Response>> {
        statuses(&[403, 409, 429, 502, 503, 504, 507])
    }
}

fn statuses(statuses: &[u16]) -> BTreeMap<String, RefOr<Response>> {
    statuses.iter().map(|status| (status.to_string(), Response::default().into())).collect()
}

#[derive(Clone)]
pub(super) struct Document(Bytes);

impl Document {
    pub(super) fn new(routes: &OpenApi) -> serde_json::Result<Self> {
        let mut document = serde_json::to_value(Preamble::openapi().merge_from(routes.clone()))?;
        document["components"]["securitySchemes"] = json!({
            "key": {"type": "http", "scheme": "bearer", "description": "An API key."},
            "token": {"type": "http", "scheme": "bearer", "description": "An attach token."},
            "token_in_query": {"type": "apiKey", "in": "query", "name": "token", "description": "An attach token."},
        });
        // E2B's routes too, so that it is the whole table.
        for (methods, path, permission) in permissions::ROUTES {
            for method in methods.split(' ') {
                document["x-permissions"][path][method] = serde_json::to_value(permission)?;
            }
        }
        let schemas = document["components"]["schemas"].clone();
        for (path, item) in members(&mut document["paths"]) {
            for (method, operation) in members(item) {
                complete(path, method, operation);
                settle_body(operation, &schemas);
            }
        }
        serde_json::to_vec(&document).map(|json| Self(json.into()))
    }
}

/// Get this document
#[utoipa::path(get, path = "/openapi.json", tag = "host", security(()), responses((status = 200, body = Object)))]
pub(super) async fn get_openapi(
    Extension(Document(json)): Extension<Document>,
) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], json)
}

fn members(object: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    object.as_object_mut().into_iter().flatten()
}

fn complete(path: &str, method: &str, operation: &mut Value) {
    let keyed = operation.get("security").is_none();
    let about_sandbox = path.starts_with("/v1/sandboxes/");
    let about_operation =
        path.starts_with("/v1/operations/") || operation["responses"].get("202").is_some();

    let is_step = method != "get"
        && (path.contains("/files")
            || ["/exec", "/commands", "/code"].iter().any(|end| path.ends_with(end)));

    let variables = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let mut parameters: Vec<_> = variables.map(|name| path_parameter(name, keyed)).collect();
    let mut problems = vec![400];
    if !parameters.is_empty() && method != "options" {
        problems.push(404);
    }
    parameters.extend(operation["parameters"].as_array().into_iter().flatten().cloned());
    if keyed {
        problems.extend([401, 403, 404, 500, 503]);
        let description = "For an admin key, the id or name of the project to act in.";
        parameters.push(header("Warren-Project", description, json!({"type": "string"})));
    }
    if keyed && method != "get" {
        // Each of these writes, if only to the database.
        problems.push(507);
    }
    if operation["requestBody"]["content"].get("application/json").is_some() {
        problems.push(413);
    }
    if about_sandbox {
        problems.push(409);
        let description = "Refuses the request unless the sandbox is at this generation.";
        parameters.push(header(
            "Warren-Generation",
            description,
            json!({"type": "integer", "minimum": 0, "maximum": u32::MAX}),
        ));
    }
    if about_operation || path.ends_with("/output") {
        let description =
            "`wait=SECONDS` holds the reply until the work ends, for 600 seconds at most.";
        parameters.push(header(
            "Prefer",
            description,
            json!({"type": "string", "examples": ["wait=30"]}),
        ));
    }
    if method == "post" && path != idempotency::STREAMED {
        problems.extend([409, 413, 422]);
        let description =
            "For a day, a repeat of the request with the same key gets the first one's reply.";
        let schema = json!({"type": "string", "minLength": 1, "maxLength": idempotency::KEY_BYTES});
        parameters.push(header(idempotency::HEADER, description, schema));
    }
    operation["parameters"] = parameters.into();

    for status in problems {
        operation["responses"][status.to_string()] = json!({});
    }
    for (status, response) in members(&mut operation["responses"]) {
        let Ok(status) = status.parse() else { continue };
        complete_response(status, response);
        if is_step && status.is_success() {
            response["headers"]["Warren-Step"] = json!({"description": "The `n` of the step that the request was recorded as.", "schema": {"type": "integer"}});
        }
        if status != StatusCode::UNAUTHORIZED
            && (about_sandbox || about_operation && status.is_success())
        {
            response["headers"]["Warren-Generation"] = json!({"description": "The sandbox's generation, once it is known.", "schema": {"type": "integer"}});
        }
    }
}

fn complete_response(status: StatusCode, response: &mut Value) {
    if response["description"].as_str().is_none_or(str::is_empty) {
        response["description"] = status.canonical_reason().into();
    }
    if status.as_u16() >= 400 {
        response["content"] =
            json!({problem::MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}});
    }
    match status.as_u16() {
        401 => {
            response["headers"]["WWW-Authenticate"] =
                json!({"required": true, "schema": {"type": "string"}})
        }
        429 | 503 => {
            response["headers"]["Retry-After"] =
                json!({"required": true, "description": "Seconds.", "schema": {"type": "integer"}})
        }
        _ => {}
    }
}

/// A body may be left out unless it has a required field.
fn settle_body(operation: &mut Value, schemas: &Value) {
    let Some(body) = operation.get_mut("requestBody") else { return };
    let reference = body.pointer("/content/application~1json/schema/$ref").and_then(Value::as_str);
    let name = reference.and_then(|reference| reference.rsplit('/').next());
    body["required"] = name.is_some_and(|name| schemas[name].get("required").is_some()).into();
}

fn path_parameter(name: &str, keyed: bool) -> Value {
    if name == "port" {
        let schema = json!({"type": "integer", "minimum": 1, "maximum": u16::MAX});
        return json!({"name": name, "in": "path", "required": true, "description": "The port's number in the sandbox.", "schema": schema});
    }
    if name == "step" {
        let schema = json!({"type": "integer", "minimum": 1, "maximum": i64::MAX});
        return json!({"name": name, "in": "path", "required": true, "description": "The step's `n`.", "schema": schema});
    }
    let description = match name {
        "sandbox" | "checkpoint" | "project" if keyed => format!("The {name}'s id or name."),
        "template" => "The template's name, with any `/` as `%2F`, or its version's id.".into(),
        "secret" => format!("The {name}'s name."),
        _ => format!("The {name}'s id."),
    };
    json!({"name": name, "in": "path", "required": true, "description": description, "schema": {"type": "string", "minLength": 1}})
}

fn header(name: &str, description: &str, schema: Value) -> Value {
    json!({"name": name, "in": "header", "description": description, "schema": schema})
}
