//! Bounds the room that remembered replies take in the database.

use std::collections::HashMap;

use jiff::Timestamp;
use parking_lot::Mutex;

/// A reply this small costs little more than its row, and is always kept.
const SMALL_REPLY_BYTES: u64 = 4 << 10;
const REPLY_BYTES: u64 = 1 << 20;
const PROJECT_BYTES_PER_HOUR: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct ReplyBudgets(Mutex<Spending>);

#[derive(Default)]
struct Spending {
    hour: i64,
    by_project: HashMap<String, u64>,
}

impl ReplyBudgets {
    /// Whether the project may keep a reply of this size. If so, it is counted.
    pub(super) fn take(&self, project: &str, bytes: u64) -> bool {
        self.0.lock().take(Timestamp::now().as_second() / 3600, project, bytes)
    }
}

impl Spending {
    fn take(&mut self, hour: i64, project: &str, bytes: u64) -> bool {
        if bytes <= SMALL_REPLY_BYTES {
            return true;
        }
        if hour != self.hour {
            *self = Self { hour, ..Self::default() };
        }
        let spent = self.by_project.entry(project.to_owned()).or_default();
        let allowed = bytes <= REPLY_BYTES && *spent + bytes <= PROJECT_BYTES_PER_HOUR;
        if allowed {
            *spent += bytes;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_spends_only_its_own_reply_budget_and_only_for_the_hour() {
        let mut spending = Spending::default();
        assert!(!spending.take(1, "busy", REPLY_BYTES + 1));
        assert_eq!((0..100).filter(|_| spending.take(1, "busy", REPLY_BYTES)).count(), 64);
        assert!(spending.take(1, "busy", SMALL_REPLY_BYTES));
        assert!(spending.take(1, "quiet", REPLY_BYTES));
        assert!(spending.take(2, "busy", REPLY_BYTES));
    }
}
