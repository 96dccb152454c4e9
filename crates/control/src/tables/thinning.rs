//! The retention policy for automatic checkpoints: many recent ones are kept, and few old ones.

use std::cmp::Reverse;
use std::collections::HashSet;

use jiff::Timestamp;
use warren_model::{Cause, Checkpoint, CheckpointId};

/// Kept whatever their age. What rollbacks and crashes left behind is counted apart, so that
/// routine checkpoints do not push it out.
const NEWEST_KEPT: usize = 10;

const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
/// `(age, span)`: among checkpoints younger than `age`, one is kept for each `span`.
const TIERS: [(i64, i64); 3] = [(HOUR, 10 * MINUTE), (DAY, HOUR), (30 * DAY, DAY)];

pub(crate) fn surplus(automatic: &[Checkpoint], now: Timestamp) -> Vec<&CheckpointId> {
    let mut newest_first: Vec<_> = automatic.iter().collect();
    newest_first.sort_by_key(|checkpoint| Reverse(checkpoint.created_at));
    let (left_behind, routine): (Vec<_>, Vec<_>) = newest_first
        .into_iter()
        .partition(|checkpoint| matches!(checkpoint.cause, Cause::Rollback | Cause::Crash));

    // Spans are fixed in time and keep their oldest checkpoint, so a survivor of one tier is
    // still there to be chosen for the next.
    let mut taken = HashSet::new();
    let thinned = routine.into_iter().skip(NEWEST_KEPT).rev().filter(|checkpoint| {
        let time = checkpoint.created_at.as_second();
        let tier = TIERS.iter().find(|(age, _)| now.as_second() - time < *age);
        !tier.is_some_and(|(_, span)| taken.insert((span, time / span)))
    });
    thinned
        .chain(left_behind.into_iter().skip(NEWEST_KEPT))
        .map(|checkpoint| &checkpoint.id)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checkpoint(second: i64, cause: Cause) -> Checkpoint {
        Checkpoint {
            id: second.to_string().into(),
            name: None,
            note: None,
            parent_id: None,
            sandbox_id: Default::default(),
            automatic: true,
            cause,
            has_memory: true,
            stored_bytes: 0,
            replicated: None,
            created_by: None,
            created_at: Timestamp::from_second(second).unwrap(),
        }
    }

    #[test]
    fn forty_busy_days_leave_few_checkpoints_and_some_of_every_age() {
        let end = 40 * DAY;
        let mut kept = vec![checkpoint(1, Cause::Crash)];
        for second in (0..=end).step_by(5 * MINUTE as usize) {
            kept.push(checkpoint(second, Cause::Interval));
            let dropped: HashSet<_> = surplus(&kept, Timestamp::from_second(second).unwrap())
                .into_iter()
                .cloned()
                .collect();
            kept.retain(|checkpoint| !dropped.contains(&checkpoint.id));
            assert!(kept.len() <= 75, "{} kept", kept.len());
        }
        let aged = |from, to| {
            kept.iter().filter(|c| (from..to).contains(&(end - c.created_at.as_second()))).count()
        };
        assert!(aged(0, HOUR) >= NEWEST_KEPT);
        assert!(aged(HOUR, DAY) >= 22);
        assert!(aged(DAY, 30 * DAY) >= 28);
        assert_eq!(kept[0].cause, Cause::Crash);
        assert_eq!(aged(30 * DAY, end + 1), 1);
    }
}
