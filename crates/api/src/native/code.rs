//! Running code in the interpreter, and gathering its events into one reply.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use futures_util::TryStreamExt;
use serde::Deserialize;
use utoipa_axum::routes;
use warren_model::limits::{self, EXEC_OUTPUT_BYTES, check_range};
use warren_model::{Code, CodeResult, Displayed, Raised, RunCode};

use super::access::Subject;
use super::openapi::GuestProblems;
use super::state::Table;
use crate::base::extract::Input;
use crate::base::interpreter::{self, Cell};
use crate::base::problem::Result;

/// Kept for an error, after other output has been cut.
const ERROR_BYTES: usize = 1 << 20;

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(run_code))
}

/// Run code, and keep its variables
///
/// The sandbox must come from `code-interpreter-v1`. The code is interrupted if the client hangs up.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/code", tag = "commands", request_body = RunCode, responses((status = 200, body = CodeResult), GuestProblems))]
async fn run_code(subject: Subject, Input(run): Input<RunCode>) -> Result<Json<CodeResult>> {
    check_range("timeout_s", run.timeout_s, 1..=*limits::SECONDS.end())?;
    let cell = Cell {
        code: run.code,
        language: run.language,
        context_id: None,
        env_vars: run.env,
        for_e2b: false,
    };
    let events = interpreter::execute(&subject.guest().await?, cell).await?;
    let limit = run.timeout_s.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
    let mut result = CodeResult::default();
    match tokio::time::timeout(limit, gather(events, &mut result)).await {
        Ok(gathered) => gathered?,
        Err(_) => result.timed_out = true,
    }
    Ok(Json(result))
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Event {
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Result(Displayed),
    Error(Raised),
    EndOfExecution,
    #[serde(other)]
    Other,
}

async fn gather(events: Body, result: &mut CodeResult) -> Result<()> {
    let broken =
        || Code::Interrupted.because("the code interpreter broke off; the code may have run");
    let (mut events, mut line, mut room) =
        (events.into_data_stream(), Vec::new(), EXEC_OUTPUT_BYTES);
    while let Some(data) = events.try_next().await.map_err(|_| broken())? {
        for piece in data.split_inclusive(|byte| *byte == b'\n') {
            if line.len() <= room.max(ERROR_BYTES) {
                line.extend_from_slice(piece);
            }
            if !piece.ends_with(b"\n") {
                continue;
            }
            let fits = !result.truncated && line.len() <= room;
            match serde_json::from_slice(&line) {
                Ok(Event::EndOfExecution) => return Ok(()),
                Ok(Event::Error(error)) => result.error = Some(error),
                Ok(Event::Other) => {}
                Ok(Event::Stdout { text }) if fits => result.stdout += &text,
                Ok(Event::Stderr { text }) if fits => result.stderr += &text,
                Ok(Event::Result(displayed)) if fits => result.results.push(displayed),
                _ => result.truncated = true,
            }
            room = room.saturating_sub(std::mem::take(&mut line).len());
        }
    }
    Err(broken().into())
}
