//! A semaphore that is fair between projects, however many requests each has waiting.

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Clones share their permits.
#[derive(Clone)]
pub struct FairSemaphore(Arc<Mutex<State>>);

struct State {
    free: u64,
    /// The most that one project may hold.
    each: u64,
    held: HashMap<String, u64>,
    /// A project goes to the back when it is served.
    waiting: VecDeque<(String, VecDeque<Waiter>)>,
}

struct Waiter {
    count: u64,
    grant: oneshot::Sender<Permit>,
}

/// Released when it is dropped.
pub struct Permit {
    semaphore: FairSemaphore,
    project: String,
    count: u64,
}

impl FairSemaphore {
    pub fn new(total: u64, each: u64) -> Self {
        let (held, waiting) = Default::default();
        Self(Arc::new(Mutex::new(State { free: total, each, held, waiting })))
    }

    /// A limit for each project and no total, so projects do not compete.
    pub fn per_project(each: u64) -> Self {
        Self::new(u64::MAX, each)
    }

    pub async fn take(&self, project: &str) -> Permit {
        self.take_many(project, 1).await
    }

    /// A `count` above the limit for one project is clamped to that limit.
    pub async fn take_many(&self, project: &str, count: u64) -> Permit {
        match self.join(project, count).await {
            Ok(permit) => permit,
            // The sender is dropped unused only once this receiver has been.
            Err(_) => std::future::pending().await,
        }
    }

    pub fn try_take(&self, project: &str) -> Option<Permit> {
        self.join(project, 1).try_recv().ok()
    }

    pub fn is_waited_for_by(&self, project: &str) -> bool {
        let state = self.0.lock();
        let own = state.waiting.iter().filter(|(waiting, _)| waiting == project);
        own.flat_map(|(_, queue)| queue).any(|waiter| !waiter.grant.is_closed())
    }

    pub fn waiting(&self) -> u64 {
        let state = self.0.lock();
        let all = state.waiting.iter().flat_map(|(_, queue)| queue);
        all.filter(|waiter| !waiter.grant.is_closed()).count() as u64
    }

    fn join(&self, project: &str, count: u64) -> oneshot::Receiver<Permit> {
        let (grant, granted) = oneshot::channel();
        self.serve_after(|state| {
            let waiter = Waiter { count: count.min(state.each), grant };
            match state.waiting.iter_mut().find(|(waiting, _)| waiting == project) {
                Some((_, queue)) => queue.push_back(waiter),
                None => state.waiting.push_back((project.into(), [waiter].into())),
            }
        });
        granted
    }

    fn serve_after(&self, change: impl FnOnce(&mut State)) {
        let served: Vec<_> = {
            let mut state = self.0.lock();
            change(&mut state);
            std::iter::from_fn(|| state.serve_next()).collect()
        };
        // Outside the lock: if the waiter has gone, its permit is dropped here, which takes the
        // lock.
        for (project, Waiter { count, grant }) in served {
            let _ = grant.send(Permit { semaphore: self.clone(), project, count });
        }
    }
}

impl State {
    /// Serves the project that holds the fewest permits or, in a tie, was served longest ago.
    fn serve_next(&mut self) -> Option<(String, Waiter)> {
        self.waiting.retain_mut(|(_, queue)| {
            while queue.pop_front_if(|waiter| waiter.grant.is_closed()).is_some() {}
            !queue.is_empty()
        });
        let claims = self.waiting.iter().enumerate().filter_map(|(place, (project, queue))| {
            let (held, count) = (self.held.get(project).map_or(0, |it| *it), queue.front()?.count);
            (held + count <= self.each).then_some((held, place, count))
        });
        let (_, place, count) = claims.min()?;
        self.free = self.free.checked_sub(count)?;
        let (project, mut queue) = self.waiting.remove(place)?;
        let waiter = queue.pop_front()?;
        *self.held.entry(project.clone()).or_default() += count;
        self.waiting.push_back((project.clone(), queue));
        Some((project, waiter))
    }
}

impl Permit {
    /// Awaits `work`, which depends on a guest. The permit is released if that takes over `limit`.
    pub async fn kept_for<T>(
        self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> (Option<Self>, T) {
        let mut work = pin!(work);
        if let Ok(done) = tokio::time::timeout(limit, &mut work).await {
            return (Some(self), done);
        }
        drop(self);
        (None, work.await)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.semaphore.serve_after(|state| {
            state.free += self.count;
            let held = state.held.remove(&self.project).unwrap_or_default() - self.count;
            state.held.extend((held > 0).then(|| (self.project.clone(), held)));
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn projects_are_served_in_turn_whatever_their_queue_lengths() {
        let semaphore = FairSemaphore::new(1, 1);
        let mut held = semaphore.try_take("first");
        let mut waiting =
            Vec::from_iter("aaabbc".chars().map(|it| semaphore.join(&it.to_string(), 1)));
        let mut order = String::new();
        while held.take().is_some() {
            held = waiting.iter_mut().find_map(|granted| granted.try_recv().ok());
            order.extend(held.iter().map(|permit| permit.project.as_str()));
        }
        assert_eq!(order, "abcaba");
    }

    #[test]
    fn one_project_cannot_take_all_and_one_who_gives_up_keeps_nothing() {
        let semaphore = FairSemaphore::new(4, 2);
        let held = [semaphore.try_take("a").unwrap(), semaphore.try_take("a").unwrap()];
        assert!(semaphore.try_take("a").is_none() && semaphore.try_take("b").is_some());

        let impatient = semaphore.join("a", 9);
        assert!(semaphore.is_waited_for_by("a"));
        drop(held);
        drop(impatient);
        let state = semaphore.0.lock();
        assert_eq!((state.free, state.held.len(), state.waiting.len()), (4, 0, 0));
    }
}
