//! Runs the programs that most commands start with, so that a checkpoint has them in memory.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use warren_protocol::CommandSpec;

use super::program;
use crate::cgroup::Cgroup;
use crate::failure::{Context, Result};
use crate::process::{self, Stdio};
use crate::users::User;

const PROGRAMS: [&[&str]; 3] = [&["true"], &["bash", "-lc", "true"], &["python3", "-c", "pass"]];
/// For all of them together, with room for emulation on a busy host.
const LIMIT: Duration = Duration::from_secs(20);

/// A program that is missing, fails or hangs only leaves the guest colder.
pub(crate) fn warm(root: &Arc<Cgroup>, number: u64) -> Result<()> {
    let user = User::find("0")?;
    let cgroup = root.create(format!("warm-{number}")).context("the warm-up's cgroup")?;
    let deadline = Instant::now() + LIMIT;
    for argv in PROGRAMS {
        let argv = argv.iter().map(|&word| word.into()).collect();
        let program = program::prepare(&CommandSpec { argv, ..CommandSpec::default() }, &user)?;
        let stdio = no_streams().context("/dev/null")?;
        process::spawn(&program, stdio, &cgroup, drop).context("warming up")?;
        if cgroup.wait_until_empty(Some(deadline)).is_err() {
            cgroup.kill().context("ending the warm-up")?;
            let _ = cgroup.wait_until_empty(Some(deadline + Duration::from_secs(1)));
            break;
        }
    }
    Ok(())
}

fn no_streams() -> io::Result<Stdio> {
    let null = || File::options().read(true).write(true).open("/dev/null").map(Into::into);
    Ok(Stdio::Plain([null()?, null()?, null()?]))
}
