//! Requests that wait for the host to have room.
//!
//! Capacity can be freed anywhere, even through another replica, so waiters simply retry. They do
//! so in rounds, in which each project's oldest waiter gets one try, in queue order. After a
//! refusal, only smaller requests try in that round: any other could succeed only by taking room
//! that came free just after the refusal, out of turn.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use warren_model::{Code, Result};

const WAITERS_PER_PROJECT: usize = 1000;
const ROUND_INTERVAL: Duration = Duration::from_millis(100);
/// A refusal is quicker than this. A try that takes longer has found room, and waits for a guest.
const TRY_TIME: Duration = Duration::from_millis(250);
/// While nothing moves, every project tries this often, whatever was refused before it. A refusal
/// may have another cause than size, such as a checkpoint that only a full node can load.
const FULL_ROUND_INTERVAL: Duration = Duration::from_secs(5);

/// Lets one waiter try, and is dropped after the try.
type GoAhead = oneshot::Sender<()>;
type Waiters = Arc<Mutex<Vec<Waiter>>>;

#[derive(Clone)]
struct Waiter {
    project: String,
    memory_mib: u64,
    go_aheads: mpsc::Sender<GoAhead>,
    /// A waiter whose try outlasts a round is skipped, so that it blocks nobody behind it.
    is_trying: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct Queue(Waiters);

/// A position in the queue. Dropping it leaves the queue.
pub struct Place {
    waiters: Waiters,
    project: String,
    go_aheads: mpsc::Receiver<GoAhead>,
    is_trying: Arc<AtomicBool>,
    deadline: Instant,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.0.lock().iter().all(|waiter| !waiter.is_waiting())
    }

    pub fn waiting(&self) -> u64 {
        self.0.lock().iter().filter(|waiter| waiter.is_waiting()).count() as u64
    }

    pub fn join(&self, project: &str, memory_mib: u64, wait: Duration) -> Result<Place> {
        let mut waiters = self.0.lock();
        if waiters.iter().filter(|other| other.project == project).count() >= WAITERS_PER_PROJECT {
            return Err(Code::TooManyRequests.because(format!(
                "the project has {WAITERS_PER_PROJECT} requests waiting for room; let some end first"
            )));
        }
        let (sender, go_aheads) = mpsc::channel(1);
        let is_trying = Arc::<AtomicBool>::default();
        waiters.push(Waiter {
            project: project.into(),
            memory_mib,
            go_aheads: sender,
            is_trying: is_trying.clone(),
        });
        let deadline = Instant::now() + wait;
        Ok(Place {
            waiters: self.0.clone(),
            project: project.into(),
            go_aheads,
            is_trying,
            deadline,
        })
    }

    /// Never returns.
    pub async fn run(&self) {
        let mut stuck_since = Instant::now();
        loop {
            let is_full_round = stuck_since.elapsed() >= FULL_ROUND_INTERVAL;
            let (mut has_moved, mut refused_mib) = (false, None);
            for waiter in self.firsts() {
                if !is_full_round && refused_mib.is_some_and(|mib| waiter.memory_mib >= mib) {
                    continue;
                }
                let (go_ahead, tried) = oneshot::channel();
                if waiter.go_aheads.try_send(go_ahead).is_ok() {
                    let _ = timeout(TRY_TIME, tried).await;
                }
                match waiter.is_waiting() {
                    true => refused_mib = Some(waiter.memory_mib),
                    false => has_moved = true,
                }
            }
            // A full round that served someone is followed by another, for those behind them.
            if refused_mib.is_none() || has_moved != is_full_round {
                stuck_since = Instant::now();
            }
            if !has_moved {
                sleep(ROUND_INTERVAL).await;
            }
        }
    }

    fn firsts(&self) -> Vec<Waiter> {
        let (mut waiters, mut projects) = (self.0.lock(), HashSet::new());
        waiters.retain(|waiter| !waiter.go_aheads.is_closed());
        waiters
            .iter()
            .filter(|it| it.is_waiting() && projects.insert(&it.project))
            .cloned()
            .collect()
    }
}

impl Waiter {
    fn is_waiting(&self) -> bool {
        !self.go_aheads.is_closed() && !self.is_trying.load(Relaxed)
    }
}

impl Place {
    /// Repeats `attempt` for as long as it fails with `NoCapacity`, up to the deadline.
    pub async fn wait<T, Attempt: Future<Output = Result<T>>>(
        mut self,
        attempt: impl Fn() -> Attempt,
    ) -> Result<T> {
        let mut refusal = Code::NoCapacity.because("earlier requests are waiting for room");
        while let Ok(Some(_go_ahead)) = timeout_at(self.deadline, self.go_aheads.recv()).await {
            self.is_trying.store(true, Relaxed);
            let outcome = attempt().await;
            self.is_trying.store(false, Relaxed);
            match outcome {
                Err(error) if error.code == Code::NoCapacity => refusal = error,
                outcome => {
                    self.go_aheads.close();
                    self.waiters.lock().sort_by_key(|waiter| waiter.project == self.project);
                    return outcome;
                }
            }
        }
        Err(Code::NoCapacity.because(format!("`queue_s` ran out, and {refusal}")))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn scarce_room_goes_round_the_projects_and_the_last_waiters_are_refused() {
        let (queue, served) = (Queue::default(), Mutex::new(Vec::new()));
        let wait = |name: &'static str| {
            let served = &served;
            queue.join(&name[..1], 1, Duration::from_secs(1)).unwrap().wait(move || async move {
                let mut served = served.lock();
                let has_room = served.len() < 3;
                has_room.then(|| served.push(name)).ok_or_else(|| Code::NoCapacity.because("full"))
            })
        };
        let outcomes = tokio::select! {
            outcomes = join_all(["a1", "a2", "a3", "b1"].map(wait)) => outcomes,
            () = queue.run() => unreachable!(),
        };
        assert_eq!(*served.lock(), ["a1", "b1", "a2"]);
        assert_eq!(outcomes[2].as_ref().unwrap_err().code, Code::NoCapacity);
    }

    #[tokio::test]
    async fn room_that_comes_free_just_after_a_refusal_goes_to_the_refused() {
        let (queue, is_free) = (Queue::default(), AtomicBool::new(false));
        let place = |project| queue.join(project, 1, Duration::from_secs(60)).unwrap();
        let attempt = async || match is_free.swap(true, Relaxed) {
            true => Ok(()),
            false => Err(Code::NoCapacity.because("full")),
        };
        let (first, second) = (place("a"), place("b"));
        tokio::select! {
            served = first.wait(attempt) => served.unwrap(),
            _ = second.wait(attempt) => panic!("the second went first"),
            () = queue.run() => unreachable!(),
        }
    }

    #[tokio::test]
    async fn a_request_that_does_not_fit_holds_up_no_smaller_one() {
        let queue = Queue::default();
        let place = |project, mib| queue.join(project, mib, Duration::from_secs(60)).unwrap();
        let (large, small) = (place("a", 2), place("b", 1));
        tokio::select! {
            _ = large.wait(async || Err::<(), _>(Code::NoCapacity.because("full"))) => unreachable!(),
            served = small.wait(async || Ok(())) => served.unwrap(),
            () = queue.run() => unreachable!(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_is_refused_for_a_reason_of_its_own_holds_up_no_other_for_long() {
        let queue = Queue::default();
        let place =
            |project, seconds| queue.join(project, 1, Duration::from_secs(seconds)).unwrap();
        let (pinned, other) = (place("a", 3600), place("b", 6));
        tokio::select! {
            _ = pinned.wait(async || Err::<(), _>(Code::NoCapacity.because("full"))) => unreachable!(),
            served = other.wait(async || Ok(())) => served.unwrap(),
            () = queue.run() => unreachable!(),
        }
    }

    #[tokio::test]
    async fn a_launch_that_hangs_holds_up_no_later_one() {
        let queue = Queue::default();
        let place = || queue.join("a", 1, Duration::from_secs(60)).unwrap();
        tokio::select! {
            _ = place().wait(std::future::pending::<Result<()>>) => unreachable!(),
            later = place().wait(async || Ok(())) => later.unwrap(),
            () = queue.run() => unreachable!(),
        }
    }
}
