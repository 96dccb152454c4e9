//! One request of the API's for a volume's files, answered by the code that the agent runs.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use warren_files::connection::Connection;
use warren_files::failure::{Context, Result, failure};
use warren_files::files;
use warren_protocol::{FailureKind, Reply, Request};

use super::space::Space;

pub(super) fn answer(space: Space) -> io::Result<()> {
    // It is a Unix socket, which takes all the calls that `Connection` makes.
    let host = Connection::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let volume = Arc::new((space, File::open("/")?));
    let counted = volume.clone();
    warren_files::volume::enter(move |bytes| counted.0.take(&counted.1, bytes));
    let answered =
        host.request().and_then(|request| dispatch(&host, request, &volume.0, &volume.1));
    answered.unwrap_or_else(|failure| host.fail(failure));
    Ok(())
}

fn dispatch(host: &Connection, request: Request, space: &Space, root: &File) -> Result<()> {
    let changed = match request {
        Request::Read { file, offset, length } => return files::read(host, &file, offset, length),
        Request::Stat { file } => return host.reply(&Reply::Entry(files::stat(&file)?)),
        Request::Describe { file, depth } => return files::describe_fully(host, &file, depth),
        Request::List { directory, after, limit } => {
            return files::list(host, &Default::default(), &directory, after.as_deref(), limit);
        }
        Request::Pack { directory } => return files::pack(host, &directory),

        Request::Write { file, mode } => files::write(host, &file, mode).map(Reply::Entry),
        Request::MakeDirectory { directory } => files::make_directory(&directory).map(Reply::Entry),
        Request::SetMode { file, mode } => files::set_mode(&file, mode).map(Reply::Entry),
        Request::Move { from, to } => files::rename(&from, &to).map(Reply::Entry),
        Request::Remove { file, recursive } => {
            files::remove(&file, recursive).map(|()| Reply::Done)
        }
        Request::Unpack { directory } => files::unpack(host, &directory).map(Reply::Entry),
        _ => return Err(failure(FailureKind::Unsupported, "a volume has only files")),
    };
    // Even a failure may have freed something.
    space.note_removal(root).context("the volume")?;
    let reply = changed?;
    rustix::fs::syncfs(root).context("flushing the volume")?;
    host.reply(&reply)
}
