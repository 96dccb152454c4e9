//! The code interpreter's server, which runs in the guest and is untrusted.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::HOST;
use axum::http::{Method, StatusCode};
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use warren_control::INTERPRETER;
use warren_model::{Code, Exit, INTERPRETER_PORT, Result, StartCommand, limits};
use warren_node_api::{Event, Guest, Tunnel};

use super::cell_step;
use super::forward::forward;

const START_LIMIT: Duration = Duration::from_secs(600);
const START_POLL: Duration = Duration::from_millis(250);
const REFUSAL_BYTES: usize = 8 << 10;
const NOT_FOUND: i32 = 127;

#[derive(Serialize, Deserialize)]
pub(crate) struct Cell {
    pub code: String,
    pub language: Option<String>,
    pub context_id: Option<String>,
    pub env_vars: Option<BTreeMap<String, String>>,
    /// Results are then shaped as E2B's are.
    #[serde(skip_deserializing)]
    pub for_e2b: bool,
}

/// The reply has one event on each line. Dropping it interrupts the code.
pub(crate) async fn execute(guest: &Guest, mut cell: Cell) -> Result<Body> {
    // The interpreter's kernel may have started before the sandbox, and so lack its variables.
    let mut env = guest.env().clone();
    env.extend(cell.env_vars.unwrap_or_default());
    limits::check_env(&env)?;
    cell.env_vars = Some(env.clone());
    let mut step = guest.begin_code(&cell.code, env).await?;
    match call(guest, Method::POST, "/execute", &cell).await {
        Ok(events) => Ok(cell_step::watch(events, step)),
        Err(error) => {
            step.end(None, error.detail.as_bytes()).await;
            Err(error)
        }
    }
}

pub(crate) async fn call(
    guest: &Guest,
    method: Method,
    path: &str,
    body: &impl Serialize,
) -> Result<Body> {
    let body = serde_json::to_vec(body).map_err(|error| Code::Internal.because(error))?;
    let request = Request::builder().method(method).uri(path).header(HOST, "localhost");
    let request = request.body(body.into()).map_err(|error| Code::InvalidRequest.because(error))?;
    let response = forward(request, connect(guest).await?, CancellationToken::new()).await?;
    let code = match response.status() {
        StatusCode::OK => return Ok(response.into_body()),
        StatusCode::BAD_REQUEST => Code::InvalidRequest,
        StatusCode::NOT_FOUND => Code::NotFound,
        StatusCode::TOO_MANY_REQUESTS => Code::TooManyRequests,
        _ => Code::GuestError,
    };
    let refusal = axum::body::to_bytes(response.into_body(), REFUSAL_BYTES).await;
    let refusal: serde_json::Value =
        serde_json::from_slice(&refusal.unwrap_or_default()).unwrap_or_default();
    let message = refusal["message"].as_str().unwrap_or("the code interpreter failed");
    Err(code.because(message.replace(char::is_control, " ")))
}

/// Starts the server if it is not running, as after a boot or in a template derived from the
/// interpreter's.
async fn connect(guest: &Guest) -> Result<Tunnel> {
    let attempt = async || match guest.connect(INTERPRETER_PORT).await {
        Err(error) if error.code == Code::PortClosed => None,
        outcome => Some(outcome),
    };
    if let Some(outcome) = attempt().await {
        return outcome;
    }
    let start = StartCommand { cmd: vec!["warren-interpreter".into()], ..StartCommand::default() };
    let mut events = guest.start_service(start).await?;
    let failed = async {
        while let Some(event) = events.next().await {
            match event {
                Event::Exit(Exit { exit_code: NOT_FOUND, .. }) => {
                    return Err(Code::InvalidRequest.because(format!(
                        "the sandbox has no code interpreter, since its template does not come from `{INTERPRETER}`; run a command instead"
                    )));
                }
                // Exit code 0 means that another request is starting the server.
                Event::Exit(Exit { exit_code: code @ 1.., .. }) => {
                    let command = &events.command.id;
                    return Err(Code::GuestError.because(format!(
                        "the code interpreter exited with {code}; see the output of command {command:?}"
                    )));
                }
                _ => {}
            }
        }
        std::future::pending().await
    };
    let listening = async {
        loop {
            sleep(START_POLL).await;
            if let Some(outcome) = attempt().await {
                return outcome;
            }
        }
    };
    let started = futures_util::future::select(failed.boxed(), listening.boxed());
    let late = |_| Code::GuestUnresponsive.because("the code interpreter did not start");
    timeout(START_LIMIT, started).await.map_err(late)?.factor_first().0
}
