//! The `warren` program.
//!
//! - [`host`] has the commands that work on a data directory, as root: the server among them.
//! - [`commands`] has all the others, which use nothing but the HTTP API, through [`connect`].
//! - [`local`] joins the two: it finds or starts this machine's server for a client.

mod cli;
mod commands;
mod connect;
mod host;
mod local;
mod output;
mod process;
mod progress;
mod signals;
mod ssh;
mod static_libc;
mod status;
mod transfer;
mod tunnel;

use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::cli::Cli;
use crate::status::{FAILURE, OUR_FAILURE, SUCCESS, Status, USAGE};

/// How long threads get to remove their half-written files before we exit.
const TIDYING: Duration = Duration::from_secs(1);

fn main() -> std::process::ExitCode {
    if cfg!(target_feature = "crt-static") {
        static_libc::ignore_nss_modules();
    }
    let status = match Cli::try_parse() {
        Ok(cli) => run(cli).unwrap_or_else(|error| report(&error)),
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { failure_status(USAGE) } else { SUCCESS }
        }
    };
    status.into()
}

fn run(cli: Cli) -> Result<Status> {
    cli.prepare_process()?;
    choose_tls_provider();
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(cli.run());
    runtime.shutdown_timeout(TIDYING);
    outcome
}

fn choose_tls_provider() {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no C++ or CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

fn report(error: &anyhow::Error) -> Status {
    if let Some(signal) = error.downcast_ref::<signals::Caught>() {
        return signal.status();
    }
    output::note(format_args!("{error:#}"));
    failure_status(FAILURE)
}

/// Chooses the exit status by subcommand. Parses leniently, since the arguments may be invalid.
fn failure_status(ordinary: Status) -> Status {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    match matches.as_ref().ok().and_then(|matches| matches.subcommand_name()) {
        Some("run" | "exec" | "shell") => OUR_FAILURE,
        _ => ordinary,
    }
}
