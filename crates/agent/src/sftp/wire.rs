//! The packets of SFTP version 3, as draft-ietf-secsh-filexfer-02 lays them out.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{ErrorKind, Result};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const HAS_SIZE: u32 = 1;
const HAS_OWNER: u32 = 2;
const HAS_MODE: u32 = 4;
const HAS_TIMES: u32 = 8;

/// What is left of a request.
pub(super) struct Fields<'a>(pub &'a [u8]);

#[derive(Debug, Default, PartialEq)]
pub(super) struct Attributes {
    pub size: Option<u64>,
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
    /// Of the last access and the last change.
    pub times: Option<(u32, u32)>,
}

impl<'a> Fields<'a> {
    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or(ErrorKind::InvalidData)?;
        self.0 = rest;
        Ok(*first)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub(super) fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.u32()? as usize;
        Ok(self.0.split_off(..length).ok_or(ErrorKind::InvalidData)?)
    }

    /// An empty path is the working directory.
    pub(super) fn path(&mut self) -> Result<&'a Path> {
        let bytes = self.bytes()?;
        Ok(Path::new(OsStr::from_bytes(if bytes.is_empty() { b"." } else { bytes })))
    }

    pub(super) fn attributes(&mut self) -> Result<Attributes> {
        let flags = self.u32()?;
        let pair = |fields: &mut Self| Result::Ok((fields.u32()?, fields.u32()?));
        Ok(Attributes {
            size: (flags & HAS_SIZE != 0).then(|| self.u64()).transpose()?,
            owner: (flags & HAS_OWNER != 0).then(|| pair(self)).transpose()?,
            mode: (flags & HAS_MODE != 0).then(|| self.u32()).transpose()?,
            times: (flags & HAS_TIMES != 0).then(|| pair(self)).transpose()?,
        })
    }
}

/// The fields of a reply.
#[derive(Default)]
pub(super) struct Body(pub Vec<u8>);

impl Body {
    pub(super) fn u32(mut self, number: u32) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub(super) fn u64(mut self, number: u64) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub(super) fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let mut body = self.u32(bytes.as_ref().len() as u32);
        body.0.extend(bytes.as_ref());
        body
    }

    pub(super) fn attributes(self, file: &Metadata) -> Self {
        let body = self.u32(HAS_SIZE | HAS_OWNER | HAS_MODE | HAS_TIMES).u64(file.len());
        let numbers =
            [file.uid(), file.gid(), file.mode(), file.atime() as u32, file.mtime() as u32];
        numbers.into_iter().fold(body, Self::u32)
    }
}
