//! One message on a Unix socket: a kind, an id, a length, a body, and perhaps descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

const HEAD_BYTES: usize = 13;
/// Above the largest message, which holds all the certificates that the host trusts.
const BODY_BYTES: usize = 16 << 20;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Call,
    Reply,
    Cancel,
}

pub(crate) struct Frame {
    pub kind: Kind,
    pub id: u64,
    pub body: Vec<u8>,
    /// Lacks those that the receiver had no room for.
    pub files: Vec<OwnedFd>,
}

impl Frame {
    pub(crate) async fn write(self, socket: &UnixStream) -> io::Result<()> {
        let length = (self.body.len() as u32).to_le_bytes();
        let bytes = [&[self.kind as u8][..], &self.id.to_le_bytes(), &length, &self.body].concat();
        let (mut rest, mut files) =
            (&bytes[..], Vec::from_iter(self.files.iter().map(AsFd::as_fd)));
        while !rest.is_empty() {
            let send = || {
                let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
                let mut control = SendAncillaryBuffer::new(&mut space);
                if !files.is_empty() {
                    control.push(SendAncillaryMessage::ScmRights(&files));
                }
                Ok(sendmsg(socket, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL)?)
            };
            rest = &rest[socket.async_io(Interest::WRITABLE, send).await?..];
            files.clear();
        }
        Ok(())
    }

    /// Never reads past the frame, so descriptors arrive with their own.
    pub(crate) async fn read(socket: &UnixStream) -> io::Result<Self> {
        let (mut head, mut files) = ([0; HEAD_BYTES], Vec::new());
        fill(socket, &mut head, &mut files).await?;
        let [kind, id @ .., a, b, c, d] = head;
        let kind = [Kind::Call, Kind::Reply, Kind::Cancel].get(usize::from(kind)).copied();
        let length = u32::from_le_bytes([a, b, c, d]) as usize;
        let kind = kind.filter(|_| length <= BODY_BYTES).ok_or(io::ErrorKind::InvalidData)?;
        let mut body = vec![0; length];
        fill(socket, &mut body, &mut Vec::new()).await?;
        Ok(Self { kind, id: u64::from_le_bytes(id), body, files })
    }
}

async fn fill(socket: &UnixStream, bytes: &mut [u8], files: &mut Vec<OwnedFd>) -> io::Result<()> {
    let mut filled = 0;
    while filled < bytes.len() {
        let receive = || {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let room = &mut [IoSliceMut::new(&mut bytes[filled..])];
            let count = recvmsg(socket, room, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    files.extend(received);
                }
            }
            Ok(count)
        };
        match socket.async_io(Interest::READABLE, receive).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}
