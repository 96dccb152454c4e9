//! The pagination cursor of a list that is ordered newest first.

use jiff::Timestamp;
use warren_model::{Code, Paging, Result};

pub(crate) struct Cursor {
    pub created_at: i64,
    pub id: String,
    pub limit: u32,
}

impl Cursor {
    pub(crate) fn parse(paging: &Paging) -> Result<Self> {
        let limit = paging.checked_limit()?;
        let Some(cursor) = &paging.cursor else {
            return Ok(Self { created_at: i64::MAX, id: String::new(), limit });
        };
        let parts =
            cursor.split_once('.').and_then(|(time, id)| Some((time.parse().ok()?, id.to_owned())));
        let (created_at, id) = parts.ok_or_else(|| {
            Code::InvalidRequest
                .because("`cursor` is not one of this list's; pass a `next_cursor` unchanged")
        })?;
        Ok(Self { created_at, id, limit })
    }

    /// The rows to fetch: one more than the page holds, to learn whether there is a next page.
    pub(crate) fn rows(&self) -> i64 {
        i64::from(self.limit) + 1
    }

    pub(crate) fn after(created_at: Timestamp, id: &str) -> String {
        format!("{}.{id}", created_at.as_millisecond())
    }
}
