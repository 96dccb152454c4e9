//! Maps database errors to API errors.

use warren_model::{Code, Error, Result};

pub(crate) trait Sql<T> {
    fn sql(self) -> Result<T>;
    /// Like `sql`, but reports a unique violation as `NameTaken`.
    fn sql_named(self, what: &str, name: Option<&str>) -> Result<T>;
}

impl<T> Sql<T> for sqlx::Result<T> {
    fn sql(self) -> Result<T> {
        const SQLITE_FULL: &str = "13";
        const POSTGRES_BAD_CHARACTER: &str = "22021";
        self.map_err(|error| match error.as_database_error() {
            Some(cause) if cause.code().as_deref() == Some(SQLITE_FULL) => Code::HostDiskFull
                .because(
                    "the host's disk is full, so the database cannot be written; free some space",
                ),
            Some(cause) if cause.is_foreign_key_violation() => Code::NotFound
                .because("the checkpoint, sandbox or project was deleted during the request"),
            Some(cause) if cause.code().as_deref() == Some(POSTGRES_BAD_CHARACTER) => {
                Code::InvalidRequest.because("the request has a NUL character in a name or label")
            }
            _ if matches!(error, sqlx::Error::PoolClosed) => Error::stopping(),
            _ if is_outage(&error) => {
                tracing::warn!(%error, "the database is unavailable");
                Code::StorageUnavailable.because("the database cannot be reached; try again")
            }
            _ => corrupt(error),
        })
    }

    fn sql_named(self, what: &str, name: Option<&str>) -> Result<T> {
        match (&self, name) {
            (Err(sqlx::Error::Database(cause)), Some(name)) if cause.is_unique_violation() => {
                Err(Code::NameTaken.because(format!(
                    "there is a {what} called {name:?} already; choose another name"
                )))
            }
            _ => self.sql(),
        }
    }
}

pub(super) fn corrupt(error: impl std::fmt::Display) -> Error {
    tracing::error!(%error, "the database failed");
    Code::Internal.because(format!("the database failed: {error}"))
}

fn is_outage(error: &sqlx::Error) -> bool {
    /// Transient SQLSTATE classes: connection, transaction state, rollback, resources, shutdown.
    const PASSING: [&str; 5] = ["08", "25", "40", "53", "57"];
    match error {
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut => true,
        sqlx::Error::Database(cause) => cause.code().is_some_and(|code| {
            code.len() == 5 && PASSING.iter().any(|class| code.starts_with(class))
        }),
        _ => false,
    }
}
