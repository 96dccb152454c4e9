//! One checkpoint's memory, from the store's layers or else from the server.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use fuser::{Errno, ReplyData};
use parking_lot::Mutex;
use warren_store::{ImageReader, ReadPages};

use crate::forward::{Answer, Client};
use crate::requester::Requester;

/// How many of an image's reads may wait for the server at once.
const FORWARDERS: usize = 8;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Read {
    pub first: u32,
    pub bytes: usize,
    pub requester: Requester,
    pub reply: ReplyData,
}

impl Read {
    /// `fill` returns whether it has filled the buffer.
    fn answer(self, fill: impl FnOnce(&Self, &mut [u8]) -> bool) {
        BUFFER.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(self.bytes), 0);
            if fill(&self, &mut buffer[..self.bytes]) {
                return self.reply.data(&buffer[..self.bytes]);
            }
            self.requester.stop();
            self.reply.error(Errno::EIO);
        });
    }
}

pub(crate) struct Image {
    stored: Arc<Stored>,
    /// The queue of the threads that ask the server, which end when it is dropped.
    forwarded: Mutex<Option<mpsc::Sender<Read>>>,
}

struct Stored {
    store: PathBuf,
    checkpoint: String,
    reader: Mutex<Option<Arc<ImageReader>>>,
}

impl Stored {
    /// `None` until the store has the checkpoint.
    fn reader(&self) -> warren_store::Result<Option<Arc<ImageReader>>> {
        let mut reader = self.reader.lock();
        if reader.is_none() {
            *reader = ImageReader::of_memory_in(&self.store, &self.checkpoint)?.map(Arc::new);
        }
        Ok(reader.clone())
    }

    /// Waits for a server that is away, or cannot reach the object store, for as long as the VMM does.
    fn fetch(&self, server: &mut Client, read: &Read, buffer: &mut [u8]) -> bool {
        loop {
            if let Ok(Some(reader)) = self.reader() {
                return reader.read_pages(read.first, buffer).is_ok();
            }
            match server.read(&self.checkpoint, read.first, buffer) {
                Answer::Later if read.requester.is_living_vmm() => thread::sleep(RETRY_INTERVAL),
                answer => return answer == Answer::Pages,
            }
        }
    }
}

impl Image {
    pub(crate) fn new(store: &Path, checkpoint: &str) -> Self {
        let stored =
            Stored { store: store.into(), checkpoint: checkpoint.into(), reader: Mutex::default() };
        Self { stored: Arc::new(stored), forwarded: Mutex::default() }
    }

    /// Opens the layers now, or as soon as they have arrived. The server keeps them only until the
    /// VM's first checkpoint.
    pub(crate) fn open(&self) {
        if !matches!(self.stored.reader(), Ok(Some(_))) {
            self.forwarded.lock().get_or_insert_with(|| self.start_forwarders());
        }
    }

    pub(crate) fn serve(&self, read: Read) {
        match self.stored.reader() {
            Ok(Some(reader)) => {
                *self.forwarded.lock() = None;
                read.answer(|read, buffer| reader.read_pages(read.first, buffer).is_ok());
            }
            Ok(None) | Err(_) => self.forward(read),
        }
    }

    fn forward(&self, read: Read) {
        let sent = self.forwarded.lock().get_or_insert_with(|| self.start_forwarders()).send(read);
        if let Err(mpsc::SendError(read)) = sent {
            read.answer(|_, _| false);
        }
    }

    fn start_forwarders(&self) -> mpsc::Sender<Read> {
        let (sender, queue) = mpsc::channel::<Read>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..FORWARDERS {
            let (stored, queue) = (self.stored.clone(), queue.clone());
            // If none starts, the queue is closed.
            let _ = thread::Builder::new().spawn(move || {
                let mut server = Client::new(&stored.store);
                loop {
                    let next = queue.lock().recv_timeout(RETRY_INTERVAL);
                    match next {
                        Ok(read) => {
                            read.answer(|read, buffer| stored.fetch(&mut server, read, buffer))
                        }
                        Err(RecvTimeoutError::Timeout) => drop(stored.reader()),
                        Err(RecvTimeoutError::Disconnected) => return,
                    }
                }
            });
        }
        sender
    }
}
