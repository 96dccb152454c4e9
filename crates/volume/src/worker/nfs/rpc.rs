//! Calls and replies (RFC 5531). A connection's calls are answered one by one, in order.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;

use nfs3_types::mount::{self, MOUNT_PROGRAM, fhandle3, mountres3, mountres3_ok, mountstat3};
use nfs3_types::nfs3::{self, NFS_PROGRAM, nfsstat3};
use nfs3_types::rpc::{
    accept_stat_data, accepted_reply, auth_flavor, fragment_header, msg_body, opaque_auth,
    reply_body, rpc_msg,
};
use nfs3_types::xdr_codec::{Pack, Unpack};
use rustix::io::Errno;

use super::export::Server;
use super::reading::DATA_BYTES;

const CALL_BYTES: usize = DATA_BYTES as usize + 4096;

/// The body of a reply, or why the call was not understood.
type Answer = Result<Vec<u8>, accept_stat_data>;

pub(super) fn serve(server: &Server, mut guest: &TcpStream) -> io::Result<()> {
    guest.set_nodelay(true)?;
    let (mut calls, mut call) = (BufReader::new(guest), Vec::new());
    loop {
        let mut header = [0; 4];
        calls.read_exact(&mut header)?;
        let (header, start) = (fragment_header::from(header), call.len());
        let end = start + header.fragment_length() as usize;
        if end > CALL_BYTES {
            return Err(ErrorKind::InvalidData.into());
        }
        call.resize(end, 0);
        calls.read_exact(&mut call[start..])?;
        if header.eof() {
            guest.write_all(&answer(server, &call).ok_or(ErrorKind::InvalidData)?)?;
            call.clear();
        }
    }
}

/// The whole record to send back. `None` if this is no call.
pub(super) fn answer(server: &Server, mut call: &[u8]) -> Option<Vec<u8>> {
    let (rpc_msg { xid, body: msg_body::CALL(head) }, _) = rpc_msg::unpack(&mut call).ok()? else {
        return None;
    };
    let answer = match (head.prog, head.vers) {
        (nfs3::PROGRAM | mount::PROGRAM, 3) if head.proc == 0 => Ok(Vec::new()),
        (nfs3::PROGRAM, 3) => nfs(server, head.proc, call),
        (mount::PROGRAM, 3) if head.proc == MOUNT_PROGRAM::MOUNTPROC3_MNT as u32 => {
            mount(server, call)
        }
        _ => Err(accept_stat_data::PROG_UNAVAIL),
    };
    let (reply_data, body) = match answer {
        Ok(body) => (accept_stat_data::SUCCESS, body),
        Err(refusal) => (refusal, Vec::new()),
    };
    let accepted =
        reply_body::MSG_ACCEPTED(accepted_reply { verf: opaque_auth::default(), reply_data });
    let head = rpc_msg { xid, body: msg_body::REPLY(accepted) };
    let length = (head.packed_size() + body.len()) as u32;
    let start = packed(&fragment_header::new(length, true), &head).ok()?;
    Some([start, body].concat())
}

fn packed(first: &impl Pack, second: &impl Pack) -> Answer {
    let mut bytes = Vec::with_capacity(first.packed_size() + second.packed_size());
    let written = first.pack(&mut bytes).and_then(|_| second.pack(&mut bytes));
    written.map(|_| bytes).map_err(|_| accept_stat_data::SYSTEM_ERR)
}

fn unpacked<Arguments: Unpack>(mut call: &[u8]) -> Result<Arguments, accept_stat_data> {
    Ok(Arguments::unpack(&mut call).map_err(|_| accept_stat_data::GARBAGE_ARGS)?.0)
}

fn mount(server: &Server, call: &[u8]) -> Answer {
    let result = match server.root_handle(&unpacked::<mount::dirpath>(call)?.0) {
        Some(root) => mountres3::Ok(mountres3_ok {
            fhandle: fhandle3(root.data),
            auth_flavors: vec![auth_flavor::AUTH_UNIX as u32],
        }),
        None => mountres3::Err(mountstat3::MNT3ERR_NOENT),
    };
    packed(&result, &nfs3_types::xdr_codec::Void)
}

fn nfs(server: &Server, procedure: u32, call: &[u8]) -> Answer {
    use NFS_PROGRAM::*;
    /// A failure's body is this many optional attributes, all of which we leave out.
    macro_rules! run {
        ($method:ident, $absent:expr) => {
            match server.$method(unpacked(call)?) {
                Ok(result) => packed(&nfsstat3::NFS3_OK, &result),
                Err(error) => {
                    Ok([&(status(&error) as u32).to_be_bytes()[..], &[0; 4 * $absent]].concat())
                }
            }
        };
    }
    match NFS_PROGRAM::try_from(procedure).map_err(|_| accept_stat_data::PROC_UNAVAIL)? {
        NFSPROC3_NULL => Ok(Vec::new()),
        NFSPROC3_GETATTR => run!(getattr, 0),
        NFSPROC3_SETATTR => run!(setattr, 2),
        NFSPROC3_LOOKUP => run!(lookup, 1),
        NFSPROC3_ACCESS => run!(access, 1),
        NFSPROC3_READLINK => run!(readlink, 1),
        NFSPROC3_READ => run!(read, 1),
        NFSPROC3_WRITE => run!(write, 2),
        NFSPROC3_CREATE => run!(create, 2),
        NFSPROC3_MKDIR => run!(mkdir, 2),
        NFSPROC3_SYMLINK => run!(symlink, 2),
        NFSPROC3_MKNOD => run!(mknod, 2),
        NFSPROC3_REMOVE => run!(remove, 2),
        NFSPROC3_RMDIR => run!(rmdir, 2),
        NFSPROC3_RENAME => run!(rename, 4),
        NFSPROC3_LINK => run!(link, 3),
        NFSPROC3_READDIR => run!(readdir, 1),
        NFSPROC3_READDIRPLUS => run!(readdirplus, 1),
        NFSPROC3_FSSTAT => run!(fsstat, 1),
        NFSPROC3_FSINFO => run!(fsinfo, 1),
        NFSPROC3_PATHCONF => run!(pathconf, 1),
        NFSPROC3_COMMIT => run!(commit, 2),
    }
}

fn status(error: &io::Error) -> nfsstat3 {
    use nfsstat3::*;
    match Errno::from_io_error(error) {
        _ if error.kind() == ErrorKind::StorageFull => NFS3ERR_NOSPC,
        Some(Errno::PERM) => NFS3ERR_PERM,
        Some(Errno::NOENT) => NFS3ERR_NOENT,
        Some(Errno::ACCESS) => NFS3ERR_ACCES,
        Some(Errno::EXIST) => NFS3ERR_EXIST,
        Some(Errno::XDEV) => NFS3ERR_XDEV,
        Some(Errno::NOTDIR) => NFS3ERR_NOTDIR,
        Some(Errno::ISDIR) => NFS3ERR_ISDIR,
        Some(Errno::INVAL) => NFS3ERR_INVAL,
        Some(Errno::FBIG) => NFS3ERR_FBIG,
        Some(Errno::ROFS) => NFS3ERR_ROFS,
        Some(Errno::MLINK) => NFS3ERR_MLINK,
        Some(Errno::NAMETOOLONG) => NFS3ERR_NAMETOOLONG,
        Some(Errno::NOTEMPTY) => NFS3ERR_NOTEMPTY,
        Some(Errno::DQUOT) => NFS3ERR_DQUOT,
        Some(Errno::STALE) => NFS3ERR_STALE,
        _ => NFS3ERR_IO,
    }
}
