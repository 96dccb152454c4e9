//! Conversions between Rust values and database columns.

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row as _;
use warren_model::Result;

use super::errors::corrupt;
use super::{Row, Sql};

pub(crate) fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

pub(crate) fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(corrupt)
}

/// Reads columns by name, in the forms that the schema uses.
pub(crate) trait Columns {
    fn maybe_text(&self, column: &str) -> Result<Option<String>>;
    fn maybe_integer(&self, column: &str) -> Result<Option<i64>>;

    fn text(&self, column: &str) -> Result<String> {
        present(column, self.maybe_text(column)?)
    }

    fn id<Id: From<String>>(&self, column: &str) -> Result<Id> {
        self.text(column).map(Id::from)
    }

    fn maybe_id<Id: From<String>>(&self, column: &str) -> Result<Option<Id>> {
        Ok(self.maybe_text(column)?.map(Id::from))
    }

    fn number<T: TryFrom<i64>>(&self, column: &str) -> Result<T> {
        present(column, self.maybe_integer(column)?.and_then(|number| number.try_into().ok()))
    }

    fn flag(&self, column: &str) -> Result<bool> {
        Ok(self.number::<i64>(column)? != 0)
    }

    fn maybe_time(&self, column: &str) -> Result<Option<Timestamp>> {
        self.maybe_integer(column)?.map(Timestamp::from_millisecond).transpose().map_err(corrupt)
    }

    fn time(&self, column: &str) -> Result<Timestamp> {
        present(column, self.maybe_time(column)?)
    }

    fn maybe_json<T: DeserializeOwned>(&self, column: &str) -> Result<Option<T>> {
        self.maybe_text(column)?.as_deref().map(serde_json::from_str).transpose().map_err(corrupt)
    }

    fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        present(column, self.maybe_json(column)?)
    }

    /// The reverse of [`warren_model::word`].
    fn word<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        serde_json::from_value(self.text(column)?.into()).map_err(corrupt)
    }
}

impl Columns for Row {
    fn maybe_text(&self, column: &str) -> Result<Option<String>> {
        self.try_get(column).sql()
    }

    fn maybe_integer(&self, column: &str) -> Result<Option<i64>> {
        self.try_get(column).sql()
    }
}

fn present<T>(column: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| corrupt(format!("column {column} is null or out of range")))
}
