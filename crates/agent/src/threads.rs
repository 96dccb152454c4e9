//! A small thread pool. Starting and ending a thread costs more than most requests do, since both
//! change the address space, which is slow in a VM.

use std::sync::mpsc::{self, SendError, Sender};
use std::thread;

use parking_lot::Mutex;
use warren_files::failure::{Context, Result};

use crate::kernel;

/// Small enough that no stack takes a huge page.
const STACK_BYTES: usize = 512 << 10;
/// A command needs two threads. Each idle thread makes a fork slower.
const MAX_IDLE: usize = 4;

type Work = Box<dyn FnOnce() + Send>;

static IDLE: Mutex<Vec<Sender<Work>>> = Mutex::new(Vec::new());

pub(crate) fn spawn_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let idle = IDLE.lock().pop();
    let work: Work = Box::new(work);
    let unsent = match idle {
        Some(thread) => thread.send(work).err().map(|SendError(work)| work),
        None => Some(work),
    };
    let Some(work) = unsent else { return Ok(()) };
    let thread = thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(|| serve(work)).map(drop).context("a new thread")
}

fn serve(first: Work) {
    let (sender, later) = mpsc::channel();
    for work in [first].into_iter().chain(later) {
        work();
        let mut idle = IDLE.lock();
        // Reset the file owner, or the next request would create files as this request's user.
        if idle.len() == MAX_IDLE || kernel::create_files_as(0, 0).is_err() {
            return;
        }
        idle.push(sender.clone());
    }
}
