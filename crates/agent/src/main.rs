//! The guest agent: `/init` of every sandbox.
//!
//! It boots the root disk without running any program from it, then serves `warren_protocol`, one
//! thread for each connection. As process 1 it is never chosen by the out-of-memory killer, and it
//! ends only by ending the VM. The kernel also runs this program to load [`modules`], and SSH
//! sessions run it as their [`sftp`] server.

mod boot;
mod cgroup;
mod changes;
mod commands;
mod devices;
mod hold;
mod identity;
mod kernel;
mod login;
mod machine;
mod modules;
mod mounts;
mod network;
mod process;
mod relay;
mod server;
mod sftp;
mod threads;
mod trim;
mod trust;
mod volumes;
mod workload;

use std::fmt::Display;
use std::io::{self, Write};
use std::panic;
use std::process::ExitCode;

use rustix::system::{RebootCommand, reboot};
use warren_files::failure::Result;

use crate::threads::spawn_thread;

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    if arguments.next().is_some_and(|name| name == modules::HELPER) {
        // The kernel runs its module helper without stdout or stderr, so nothing is logged.
        return modules::serve_request(arguments).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    if !rustix::process::getpid().is_init() {
        let outcome = match arguments.next() {
            Some(name) if name == sftp::NAME => {
                sftp::serve(io::stdin().lock(), io::stdout().lock())
            }
            _ => Err(io::Error::other("this program only runs as the first process of a sandbox")),
        };
        return outcome.map_err(log).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    if let Ok(Err(failure)) = panic::catch_unwind(run) {
        log(format_args!("cannot boot: {}", failure.message));
    }
    rustix::fs::sync();
    let _ = rustix::termios::tcdrain(io::stdout());
    // A reboot makes both Firecracker and QEMU exit; a power-off does not.
    let _ = reboot(RebootCommand::Restart);
    ExitCode::FAILURE
}

/// Returns when the VM should end.
fn run() -> Result<()> {
    let signals = kernel::Signals::block();
    boot::boot()?;
    let server = server::Server::new()?;
    let listener = server::listen()?;
    spawn_thread(move || server.serve(&listener))?;
    while signals.wait() == kernel::Event::ChildEnded {
        process::reap();
    }
    Ok(())
}

/// Prints on the console. Unlike `eprintln!`, it survives a console that has been hung up.
fn log(message: impl Display) {
    let _ = writeln!(io::stderr(), "warren-agent: {message}");
}

/// Logs the failure of a step that the sandbox can live without.
fn tolerate(result: Result<()>) {
    if let Err(failure) = result {
        log(failure.message);
    }
}
