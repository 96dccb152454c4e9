//! Readers and writers that images and contexts share, and their bridge to async code.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use lzma_rust2::XzReader;
use ring::digest::{self, SHA256};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use warren_model::{Code, Error, Result};

pub(crate) const CHUNK_BYTES: usize = 128 << 10;
/// 32 MiB: what the strongest setting of the usual image tools needs.
const MAX_ZSTD_WINDOW_LOG: u32 = 25;
/// Room for the dictionary of `xz -9`, which is 64 MiB.
const MAX_XZ_MEMORY_KIB: u32 = 65 << 10;

/// A truncated stream always ends with an error.
pub type ByteStream = BoxStream<'static, Result<Bytes>>;

pub(crate) fn invalid(detail: impl Display) -> Error {
    Code::InvalidRequest.because(detail)
}

/// Makes a failure to read or write `subject` into an error for the user.
pub(crate) fn about(subject: impl Display) -> impl Fn(io::Error) -> Error {
    move |error| {
        let code = match error.kind() {
            ErrorKind::FileTooLarge => Code::TooLarge,
            ErrorKind::StorageFull => Code::HostDiskFull,
            ErrorKind::UnexpectedEof => return invalid(format!("{subject} is cut off")),
            _ => Code::InvalidRequest,
        };
        code.because(format!("{subject}: {error}"))
    }
}

/// A range of a file, with a position of its own.
#[derive(Clone)]
pub(crate) struct Slice {
    pub file: Arc<File>,
    pub start: u64,
    pub length: u64,
}

impl Slice {
    pub(crate) fn whole(file: File) -> io::Result<Self> {
        Ok(Self { length: file.metadata()?.len(), start: 0, file: Arc::new(file) })
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.length.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..length], self.start)?;
        self.start += count as u64;
        self.length -= count as u64;
        Ok(count)
    }
}

impl io::Seek for Slice {
    /// Supports only relative, forward seeks.
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let io::SeekFrom::Current(distance @ 0..) = to else {
            return Err(ErrorKind::Unsupported.into());
        };
        let distance = distance.unsigned_abs().min(self.length);
        self.start += distance;
        self.length -= distance;
        Ok(self.start)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    /// Detects the compression by magic bytes, since media types are often wrong.
    pub(crate) fn of(content: &Slice) -> io::Result<Self> {
        Ok(match BufReader::with_capacity(16, content.clone()).fill_buf()? {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Self::Bzip2,
            _ => Self::None,
        })
    }
}

pub(crate) fn decompressed(content: &Slice) -> io::Result<BufReader<Box<dyn Read>>> {
    let source = content.clone();
    let plain: Box<dyn Read> = match Compression::of(content)? {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(flate2::read::MultiGzDecoder::new(source)),
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::new(source)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            Box::new(decoder)
        }
        Compression::Xz => {
            Box::new(XzReader::new_mem_limit(BufReader::new(source), true, MAX_XZ_MEMORY_KIB))
        }
        Compression::Bzip2 => Box::new(bzip2::read::MultiBzDecoder::new(source)),
    };
    Ok(BufReader::with_capacity(CHUNK_BYTES, plain))
}

/// The byte budget of some blocking work, and the token that cancels it.
pub(crate) struct Allowance {
    limit: u64,
    used: u64,
    abandoned: CancellationToken,
}

impl Allowance {
    pub(crate) fn meter<R: Read>(&mut self, source: R) -> impl Read {
        Watched(source, |bytes: &[u8]| self.spend(bytes))
    }

    pub(crate) fn meter_writes<W: Write>(&mut self, out: W) -> impl Write {
        Watched(out, |bytes: &[u8]| self.spend(bytes))
    }

    fn spend(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.used += bytes.len() as u64;
        if self.abandoned.is_cancelled() {
            return Err(io::Error::other("the build was cancelled"));
        }
        if self.used > self.limit { Err(too_large(self.limit)) } else { Ok(()) }
    }
}

pub(crate) fn too_large(limit: u64) -> io::Error {
    let message = format!("it expands past the disk's {} MiB", limit >> 20);
    io::Error::new(ErrorKind::FileTooLarge, message)
}

/// Passes every byte read or written to a callback, which may fail the call.
pub(crate) struct Watched<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1(&buffer[..count]).map(|()| count)
    }
}

impl<W: Write, F: FnMut(&[u8]) -> io::Result<()>> Write for Watched<W, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.0.write(bytes)?;
        self.1(&bytes[..count]).map(|()| count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub(crate) struct Sha256(digest::Context);

impl Sha256 {
    pub(crate) fn new() -> Self {
        Self(digest::Context::new(&SHA256))
    }

    pub(crate) fn of(bytes: &[u8]) -> String {
        let mut hash = Self::new();
        hash.0.update(bytes);
        hash.finish()
    }

    /// Returns the digest as `sha256:HEX`.
    pub(crate) fn finish(self) -> String {
        format!("sha256:{}", hex::encode(self.0.finish()))
    }
}

impl Write for Sha256 {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `work` on a thread. Its metered reads fail past `limit`, or once the future is dropped.
pub(crate) async fn blocking<T: Send + 'static>(
    limit: u64,
    work: impl FnOnce(&mut Allowance) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut allowance = Allowance { limit, used: 0, abandoned: CancellationToken::new() };
    let _guard = allowance.abandoned.clone().drop_guard();
    let task = tokio::task::spawn_blocking(move || work(&mut allowance));
    task.await.map_err(|error| Code::Internal.because(error))?
}

/// Streams what `work` writes on a thread. Its writes fail once the stream is dropped.
pub(crate) fn produce(
    work: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> ByteStream {
    let (sender, receiver) = mpsc::channel(4);
    let task = tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, Pipe(sender));
        work(&mut out).and_then(|()| out.flush()).map_err(about("the archive"))
    });
    let chunks = stream::try_unfold((receiver, task), |(mut receiver, task)| async {
        match receiver.recv().await {
            Some(chunk) => Ok(Some((chunk, (receiver, task)))),
            None => task.await.map_err(|error| Code::Internal.because(error))?.map(|()| None),
        }
    });
    chunks.boxed()
}

struct Pipe(mpsc::Sender<Bytes>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.blocking_send(Bytes::copy_from_slice(chunk)).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
