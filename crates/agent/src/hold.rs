//! A *hold* keeps the workload off the CPUs, in a way that its processes cannot detect.
//!
//! The cgroup freezer wakes every sleeping process, and some system calls then fail with `EINTR`.
//! Here, a real-time thread spins on each CPU instead, so that nothing of ordinary priority runs.
//! The agent's own threads, and the kernel's that deliver its packets, are raised above those.
//!
//! The kernel's other threads starve too. So the disk must be flushed before a hold, and whatever
//! the agent does during one may block. The spinners notice that, since they then get the CPU.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::Dir;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

use crate::cgroup::read;
use crate::kernel::{Priority, set_priority};

/// How long a hold waits for the host, which may have died.
const WAITING_LIMIT: Duration = Duration::from_secs(30);
/// How long a hold waits for the last steps of a wake, which may need a held process's lock.
const WAKING_LIMIT: Duration = Duration::from_secs(2);
/// Caps the time counted for one spin. In a longer gap the spinner was preempted or the VM paused.
const LONGEST_TURN: Duration = Duration::from_millis(1);
const STACK_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Waiting,
    /// The guest has its new clock and randomness, so little harm comes of ending the hold early.
    Waking,
    Over,
}

/// Access to the kernel's scheduler. The files are opened at boot, so they work whatever the
/// workload does to `/proc`.
pub(crate) struct Scheduler {
    own_threads: File,
    softirq_threads: Vec<i32>,
    /// `sched_rt_runtime_us`: how much of each second real-time threads may take.
    real_time_share: File,
}

/// An active hold. Dropping it lets the workload run.
pub(crate) struct Hold {
    scheduler: Arc<Scheduler>,
    stage: Arc<AtomicU8>,
    usual_share: String,
    /// The threads whose priority it raised at first, the spinners before the rest.
    raised: Vec<i32>,
}

impl Scheduler {
    pub(crate) fn open() -> io::Result<Arc<Self>> {
        let is_softirq = |pid: &i32| {
            fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with(b"ksoftirqd/"))
        };
        let share = "/proc/sys/kernel/sched_rt_runtime_us";
        Ok(Arc::new(Self {
            own_threads: File::open("/proc/self/task")?,
            softirq_threads: ids_in(&File::open("/proc")?)?.filter(is_softirq).collect(),
            real_time_share: File::options().read(true).write(true).open(share)?,
        }))
    }

    /// `overrun` is called, by one or more of the spinners, if a stage lasts too long.
    pub(crate) fn hold(
        self: &Arc<Self>,
        overrun: impl Fn(Stage) + Clone + Send + 'static,
    ) -> io::Result<Hold> {
        let (stage, usual_share) = (Arc::default(), read(&self.real_time_share)?);
        let mut hold = Hold { scheduler: self.clone(), stage, usual_share, raised: Vec::new() };
        self.real_time_share.write_all_at(b"-1", 0)?;

        // The workload stalls from the first raised priority, so all that can is done before.
        let (cpus, (report, reports)) = (sched_getaffinity(None)?, mpsc::channel());
        let mut starters = Vec::new();
        for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| cpus.is_set(*cpu)).take(cpus.count() as usize)
        {
            let (stage, report, overrun) = (hold.stage.clone(), report.clone(), overrun.clone());
            let (starter, start) = mpsc::channel();
            starters.push(starter);
            thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
                let _ = report.send(pin_to(cpu));
                if start.recv().is_ok() {
                    // The hold is in force once every spinner has dropped this.
                    drop(report);
                    spin(&stage).into_iter().for_each(overrun);
                }
            })?;
        }
        drop(report);
        let spinners: Vec<i32> = reports.iter().take(starters.len()).collect::<io::Result<_>>()?;
        let others = Vec::from_iter(self.threads()?.filter(|it| !spinners.contains(it)));
        hold.raised = [&spinners[..], &others].concat();

        set_priority(0, Priority::AboveSpinners)?;
        others.into_iter().for_each(|thread| drop(set_priority(thread, Priority::AboveSpinners)));
        spinners.into_iter().try_for_each(|thread| set_priority(thread, Priority::Spinner))?;
        starters.into_iter().for_each(|starter| _ = starter.send(()));
        reports.iter().for_each(drop);
        // For threads that were spawned since the list was made.
        self.prioritise(Priority::AboveSpinners, hold.raised.iter().copied().collect())?;
        Ok(hold)
    }

    fn threads(&self) -> io::Result<impl Iterator<Item = i32>> {
        Ok(ids_in(&self.own_threads)?.chain(self.softirq_threads.iter().copied()))
    }

    /// A thread inherits its parent's priority, so this repeats until it finds no new thread.
    fn prioritise(&self, priority: Priority, mut done: HashSet<i32>) -> io::Result<()> {
        loop {
            let new: Vec<_> = self.threads()?.filter(|thread| done.insert(*thread)).collect();
            if new.is_empty() {
                return Ok(());
            }
            // The thread may have exited.
            new.into_iter().for_each(|thread| drop(set_priority(thread, priority)));
        }
    }
}

impl Hold {
    pub(crate) fn begin_waking(&self) {
        self.stage.store(Stage::Waking as u8, SeqCst);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.stage.store(Stage::Over as u8, SeqCst);
        let own = gettid().as_raw_pid();
        for thread in self.raised.iter().filter(|thread| **thread != own).chain([&own]) {
            let _ = set_priority(*thread, Priority::Ordinary);
        }
        // The workload has waited long enough, and the rest is only tidying.
        thread::yield_now();
        let _ = self.scheduler.real_time_share.write_all_at(self.usual_share.as_bytes(), 0);
        let _ = self.scheduler.prioritise(Priority::Ordinary, HashSet::new());
    }
}

fn ids_in(directory: &File) -> io::Result<impl Iterator<Item = i32> + use<>> {
    let entries = Dir::read_from(directory)?.map_while(Result::ok);
    Ok(entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()))
}

/// Keeps the calling thread on `cpu`, and returns its thread id.
fn pin_to(cpu: usize) -> io::Result<i32> {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    Ok(gettid().as_raw_pid())
}

/// Returns the stage that has lasted too long, or `None` once the hold is over.
fn spin(current: &AtomicU8) -> Option<Stage> {
    for (stage, limit) in [(Stage::Waiting, WAITING_LIMIT), (Stage::Waking, WAKING_LIMIT)] {
        let (mut spent, mut last) = (Duration::ZERO, Instant::now());
        while current.load(SeqCst) == stage as u8 {
            if spent > limit {
                return Some(stage);
            }
            std::hint::spin_loop();
            let now = Instant::now();
            (spent, last) = (spent + LONGEST_TURN.min(now - last), now);
        }
    }
    None
}
