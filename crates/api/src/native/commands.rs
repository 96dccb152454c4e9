//! Running and steering commands. Their output is read through [`super::attach`].

use std::sync::Arc;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_model::{
    Attach, Code, Command, CommandOutput, Exec, ExecResult, IdKind, Page, Paging, Pty, SendSignal,
    SendStdin, StartCommand, StartedCommand,
};

use super::access::Subject;
use super::attach::Issuer;
use super::openapi::GuestProblems;
use super::operations::preferred_wait;
use super::state::{Api, Table};
use crate::base::extract::{Input, Path, Query};
use crate::base::problem::{Refusal, Result, invalid};

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(exec))
        .routes(routes!(start_command, list_commands))
        .routes(routes!(get_command))
        .routes(routes!(read_output))
        .routes(routes!(renew_attach))
        .routes(routes!(send_stdin))
        .routes(routes!(send_signal))
        .routes(routes!(resize_terminal))
}

/// The command that the path names. It has the shape of an id, so it is safe in a URL.
struct CommandId(String);

impl FromRequestParts<Arc<Api>> for CommandId {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self> {
        let Path::<(String, String)>((_, id)) = Path::from_request_parts(parts, api).await?;
        if !IdKind::Command.matches(&id) {
            return Err(Code::CommandNotFound
                .because(format!("there is no command {id:?}; give a command's id"))
                .into());
        }
        Ok(Self(id))
    }
}

/// Run a command to its end
///
/// The command goes on if the client hangs up.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/exec", tag = "commands", request_body = Exec, responses((status = 200, body = ExecResult), GuestProblems))]
async fn exec(subject: Subject, Input(exec): Input<Exec>) -> Result<Json<ExecResult>> {
    Ok(Json(subject.guest().await?.exec(exec).await?))
}

/// Start a command
///
/// It runs whether or not anyone reads its output.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/commands", tag = "commands", request_body = StartCommand, responses((status = 201, body = StartedCommand), GuestProblems))]
async fn start_command(
    subject: Subject,
    issuer: Issuer,
    Input(start): Input<StartCommand>,
) -> Result<(StatusCode, Json<StartedCommand>)> {
    let guest = subject.guest().await?;
    let Command { id, pid, .. } = guest.start(start).await?;
    let attach = issuer.issue(subject.selected.id(), &id);
    Ok((StatusCode::CREATED, Json(StartedCommand { id, pid, attach, notice: guest.notice() })))
}

/// List commands, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/commands", tag = "commands", params(Paging), responses((status = 200, body = Page<Command>), GuestProblems))]
async fn list_commands(
    subject: Subject,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Command>>> {
    let limit = paging.checked_limit()?;
    let after = paging.cursor.as_deref().map(parse_cursor).transpose()?;
    let mut commands = subject.guest().await?.commands().await?;
    if let Some((started_ms, id)) = after {
        match commands.iter().position(|command| command.id == id) {
            Some(last) => drop(commands.drain(..=last)),
            // The guest has forgotten that command since the last page.
            None => commands.retain(|command| command.started_at.as_millisecond() > started_ms),
        }
    }
    Ok(Json(Page::cut(commands, limit, |command| {
        format!("{}.{}", command.started_at.as_millisecond(), command.id)
    })))
}

fn parse_cursor(cursor: &str) -> Result<(i64, &str)> {
    let parsed =
        cursor.split_once('.').and_then(|(started_ms, id)| Some((started_ms.parse().ok()?, id)));
    parsed.ok_or_else(|| invalid("`cursor` must be the `next_cursor` of an earlier page"))
}

/// Get a command
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/commands/{command}", tag = "commands", responses((status = 200, body = Command), GuestProblems))]
async fn get_command(subject: Subject, CommandId(id): CommandId) -> Result<Json<Command>> {
    Ok(Json(subject.guest().await?.command(&id).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Since {
    /// The `next_offset` of an earlier reply; the start by default.
    offset: Option<u64>,
}

/// Read a command's output so far
///
/// With `Prefer: wait`, it also gathers what comes until the command ends or that time is up.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/commands/{command}/output", tag = "commands", params(Since), responses((status = 200, body = CommandOutput), GuestProblems))]
async fn read_output(
    subject: Subject,
    CommandId(id): CommandId,
    Query(Since { offset }): Query<Since>,
    headers: HeaderMap,
) -> Result<Json<CommandOutput>> {
    let wait = preferred_wait(&headers)?.unwrap_or_default();
    Ok(Json(subject.guest().await?.output(&id, offset.unwrap_or(0), wait).await?))
}

/// Get a new token for a command's output
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/commands/{command}/attach", tag = "commands", responses((status = 200, body = Attach), GuestProblems))]
async fn renew_attach(
    subject: Subject,
    CommandId(id): CommandId,
    issuer: Issuer,
) -> Result<Json<Attach>> {
    subject.guest().await?.command(&id).await?;
    Ok(Json(issuer.issue(subject.selected.id(), &id)))
}

/// Write to a command's input
///
/// The reply comes once the command has taken the data.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/commands/{command}/stdin", tag = "commands", request_body = SendStdin, responses((status = 204), GuestProblems))]
async fn send_stdin(
    subject: Subject,
    CommandId(id): CommandId,
    Input(stdin): Input<SendStdin>,
) -> Result<StatusCode> {
    let data = BASE64_STANDARD.decode(stdin.data.unwrap_or_default());
    let data = data.map_err(|error| invalid(format!("`data` is not base64: {error}")))?;
    let guest = subject.guest().await?;
    match stdin.close {
        Some(true) => guest.close_stdin(&id, &data).await?,
        _ => guest.write_stdin(&id, &data).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Send a signal to a command
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/commands/{command}/signal", tag = "commands", request_body = SendSignal, responses((status = 204), GuestProblems))]
async fn send_signal(
    subject: Subject,
    CommandId(id): CommandId,
    Input(SendSignal { signal }): Input<SendSignal>,
) -> Result<StatusCode> {
    let signal = signal.number()?;
    subject.guest().await?.signal(&id, signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a command's terminal
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/commands/{command}/resize", tag = "commands", request_body = Pty, responses((status = 204), GuestProblems))]
async fn resize_terminal(
    subject: Subject,
    CommandId(id): CommandId,
    Input(size): Input<Pty>,
) -> Result<StatusCode> {
    subject.guest().await?.resize(&id, size).await?;
    Ok(StatusCode::NO_CONTENT)
}
