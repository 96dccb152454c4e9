//! Commands and terminals, which E2B knows by their process ids.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use warren_model::{Code, Exit, Interruption, Pty, Signal, StartCommand};
use warren_node_api::{Event, Events};

use super::access::{AuthorizedGuest, from_home};
use super::connect::{self, Framed};
use super::state::Routes;
use super::{unsupported, wording};
use crate::base::extract::{Input, number_header};
use crate::base::problem::{Result, invalid};

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(attach))
        .route("/process.Process/List", post(list))
        .route("/process.Process/SendInput", post(send_input))
        .route(
            "/process.Process/StreamInput",
            post(async || unsupported("StreamInput; use SendInput")),
        )
        .route("/process.Process/CloseStdin", post(close_stdin))
        .route("/process.Process/SendSignal", post(send_signal))
        .route("/process.Process/Update", post(resize))
}

#[derive(Deserialize)]
struct Start {
    process: Program,
    pty: Option<Terminal>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Pty,
}

/// A call on a running process. Each reads the fields that it needs.
#[derive(Deserialize)]
struct ProcessRequest {
    process: Selector,
    input: Option<Keys>,
    signal: Option<String>,
    pty: Option<Terminal>,
}

#[derive(Deserialize)]
struct Selector {
    pid: Option<u32>,
}

#[derive(Deserialize)]
struct Keys {
    stdin: Option<String>,
    pty: Option<String>,
}

impl ProcessRequest {
    async fn command(&self, inside: &AuthorizedGuest) -> Result<String> {
        let pid = self.process.pid.ok_or_else(|| unsupported("tags on processes; give a pid"))?;
        let missing = format!("process with pid {pid} not found");
        Ok(inside.guest.process(pid).await.map_err(wording::missing(&missing))?.id)
    }
}

async fn start(
    inside: AuthorizedGuest,
    headers: HeaderMap,
    Framed(start): Framed<Start>,
) -> Result<Response> {
    let Program { cmd, args, envs, cwd } = start.process;
    // The call's deadline is the process's too.
    let timeout_ms = number_header::<u32>(&headers, "Connect-Timeout-Ms")?.filter(|ms| *ms > 0);
    let command = StartCommand {
        cmd: [cmd].into_iter().chain(args).collect(),
        cwd: cwd.filter(|cwd| !cwd.is_empty()).map(from_home),
        env: Some(inside.env(envs)),
        user: inside.user,
        timeout_s: timeout_ms.map(|ms| f64::from(ms) / 1000.0),
        pty: start.pty.map(|terminal| terminal.size),
        open_stdin: Some(start.stdin.unwrap_or(true)),
        ..StartCommand::default()
    };
    Ok(follow(inside.guest.start_and_follow(command).await?))
}

/// Earlier output is not replayed.
async fn attach(
    inside: AuthorizedGuest,
    Framed(steer): Framed<ProcessRequest>,
) -> Result<Response> {
    Ok(follow(inside.guest.attach(&steer.command(&inside).await?, u64::MAX).await?))
}

fn follow(events: Events) -> Response {
    let started = json!({"start": {"pid": events.command.pid}});
    let stdout = if events.command.pty { "pty" } else { "stdout" };
    let output =
        |stream: &str, data: &[u8]| json!({"data": {stream: BASE64_STANDARD.encode(data)}});
    let events = stream::unfold(events, async |mut events| Some((events.next().await?, events)));
    let events = events.map(move |event| match event {
        Event::Stdout { data, .. } => Ok(output(stdout, &data)),
        Event::Stderr { data, .. } => Ok(output("stderr", &data)),
        Event::Gap { bytes, .. } => Ok(output(
            "stderr",
            format!("\n[{bytes} bytes of output were not read in time]\n").as_bytes(),
        )),
        Event::Exit(Exit { timed_out: true, .. }) => {
            Err(Code::GuestUnresponsive.because("the command's timeout ran out"))
        }
        Event::Exit(exit) => Ok(ended(exit)),
        Event::Interrupted(why) => Err(Code::Interrupted.because(match why {
            // The SDKs' tests expect these words.
            Interruption::Deleted => "the sandbox was killed or reached its end of life",
            Interruption::Paused => "the sandbox was paused",
            Interruption::RolledBack => "the sandbox was rolled back",
            Interruption::Lost => "the sandbox's VM was lost",
        })),
    });
    let messages = stream::iter([Ok(started)]).chain(events);
    let messages = messages.map(|event| event.map(|event| json!({"event": event})));
    connect::reply(messages, json!({"event": {"keepalive": {}}}))
}

fn ended(Exit { exit_code, signal, .. }: Exit) -> Value {
    let (code, status) = match signal {
        Some(signal) => (-1, format!("signal: {}", wording::signal(signal))),
        None => (exit_code, format!("exit status {exit_code}")),
    };
    let error = (code != 0).then_some(&status);
    json!({"end": {"exitCode": code, "exited": signal.is_none(), "status": status, "error": error}})
}

async fn list(inside: AuthorizedGuest) -> Result<Json<Value>> {
    let running = inside.guest.commands().await?.into_iter().filter(|it| it.exit.is_none());
    let processes = running.map(|command| {
        let (cmd, args) = command.cmd.split_first().unzip();
        json!({"pid": command.pid, "config": {"cmd": cmd, "args": args}})
    });
    Ok(Json(json!({"processes": Vec::from_iter(processes)})))
}

async fn send_input(
    inside: AuthorizedGuest,
    Input(mut steer): Input<ProcessRequest>,
) -> Result<Json<Value>> {
    let data = steer.input.take().and_then(|keys| keys.stdin.or(keys.pty)).unwrap_or_default();
    let data = BASE64_STANDARD.decode(data).map_err(|_| invalid("`input` is not base64"))?;
    inside.guest.write_stdin(&steer.command(&inside).await?, &data).await?;
    Ok(Json(json!({})))
}

async fn close_stdin(
    inside: AuthorizedGuest,
    Input(steer): Input<ProcessRequest>,
) -> Result<Json<Value>> {
    match inside.guest.close_stdin(&steer.command(&inside).await?, &[]).await {
        // It is closed already.
        Err(error) if error.code == Code::CommandConflict => Ok(Json(json!({}))),
        closed => Ok(closed.map(|()| Json(json!({})))?),
    }
}

async fn send_signal(
    inside: AuthorizedGuest,
    Input(steer): Input<ProcessRequest>,
) -> Result<Json<Value>> {
    let name = steer.signal.as_deref().unwrap_or_default().trim_start_matches("SIGNAL_");
    let signal = Signal::Name(name.into()).number()?;
    match inside.guest.signal(&steer.command(&inside).await?, signal).await {
        // The process has just exited.
        Err(error) if error.code == Code::CommandConflict => {
            Err(Code::CommandNotFound.because(error))?
        }
        sent => Ok(sent.map(|()| Json(json!({})))?),
    }
}

async fn resize(
    inside: AuthorizedGuest,
    Input(steer): Input<ProcessRequest>,
) -> Result<Json<Value>> {
    let command = steer.command(&inside).await?;
    if let Some(terminal) = steer.pty {
        inside.guest.resize(&command, terminal.size).await?;
    }
    Ok(Json(json!({})))
}
