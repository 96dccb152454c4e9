//! The worker's side. Each job opens what it needs as root, and then confines itself.

mod nfs;
mod request;
mod space;
mod tree;
mod upkeep;

use std::fs::File;
use std::io;

use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, setrlimit};
use warren_privsep::{Folder, Root, confine_to};

use self::space::Space;
use crate::job::{Access, Home, Job, OWNER};

/// What a worker remembers grows with the names in a volume, which a guest chooses.
const MEMORY_BYTES: u64 = 2 << 30;

/// Call it before any other thread has started.
pub fn run_worker(job: &str) -> io::Result<()> {
    let folder = |home: &Home, read_only| Folder { path: home.files(), read_only };
    rustix::process::umask(Mode::from_raw_mode(0o022));
    setrlimit(Resource::Data, Rlimit { current: Some(MEMORY_BYTES), maximum: Some(MEMORY_BYTES) })?;
    match serde_json::from_str(job)? {
        Job::Nfs(volumes) => {
            let spaces = volumes.iter().map(|(home, access)| space(home, access));
            let spaces = spaces.collect::<io::Result<Vec<_>>>()?;
            let folders = volumes.iter().map(|(home, access)| folder(home, access.read_only));
            // The guest has applied its own.
            rustix::process::umask(Mode::empty());
            confine_to(Root::Numbered(folders.collect()), OWNER)?;
            let exports =
                volumes.iter().zip(spaces).enumerate().map(|(at, ((_, access), space))| {
                    nfs::Export::new(&access.id, File::open(format!("/{at}"))?, space)
                });
            nfs::serve(exports.collect::<io::Result<_>>()?)
        }
        Job::Request(home, access) => {
            let space = space(&home, &access)?;
            confine_to(Root::One(folder(&home, access.read_only)), OWNER)?;
            request::answer(space)
        }
        Job::Copy { from, to } => {
            confine_to(Root::Numbered(vec![folder(&from, true), folder(&to, false)]), OWNER)?;
            upkeep::copy(&File::open("/0")?, &File::open("/1")?)
        }
        Job::Empty(home) => {
            confine_to(Root::One(folder(&home, false)), OWNER)?;
            upkeep::empty("/".as_ref())
        }
    }
}

fn space(home: &Home, access: &Access) -> io::Result<Space> {
    let open =
        || File::options().read(true).write(true).create(true).truncate(false).open(home.usage());
    Ok(Space::new((!access.read_only).then(open).transpose()?, u64::from(access.size_mib) << 20))
}
