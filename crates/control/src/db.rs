//! The database's connections, its migrations, and how values and errors cross into it.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::pool::PoolConnection;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Row as _, SqlSafeStr, Sqlite, SqlitePool};
use warren_model::{Code, Error, Paging, Result};

pub(crate) type Connection = sqlx::SqliteConnection;
pub(crate) type Row = sqlx::sqlite::SqliteRow;
pub(crate) type Transaction = sqlx::Transaction<'static, Sqlite>;

/// A released migration is never edited: its checksum is stored.
const MIGRATIONS: &[(&str, &str)] = &[
    ("initial", include_str!("../migrations/0001_initial.sql")),
    ("network", include_str!("../migrations/0002_network.sql")),
    ("templates", include_str!("../migrations/0003_templates.sql")),
    ("secret versions", include_str!("../migrations/0004_secret_versions.sql")),
];

#[derive(Clone)]
pub(crate) struct Db {
    /// One connection, so writers queue here, fairly, instead of retrying inside SQLite.
    writer: SqlitePool,
    readers: SqlitePool,
}

impl Db {
    pub(crate) async fn open(path: &Path) -> anyhow::Result<Self> {
        let cannot = || format!("cannot open the database {}", path.display());
        // SQLite would make it readable by all.
        std::fs::File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)
            .with_context(cannot)?;
        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(30));
        // Connections are kept open, so that a host out of descriptors can still say so.
        let pool = |size| {
            SqlitePoolOptions::new()
                .min_connections(size)
                .max_connections(size)
                .idle_timeout(None)
                .max_lifetime(None)
                .test_before_acquire(false)
                .acquire_timeout(Duration::from_secs(120))
        };
        let writer = pool(1).connect_with(options.clone()).await.with_context(cannot)?;
        let migrations = MIGRATIONS.iter().zip(1..).map(|((name, sql), version)| {
            Migration::new(
                version,
                (*name).into(),
                MigrationType::Simple,
                sql.into_sql_str(),
                false,
            )
        });
        Migrator::with_migrations(migrations.collect()).run(&writer).await.context(
            "cannot migrate the database; if a later version of Warren has used it, upgrade",
        )?;
        let readers = pool(3).connect_with(options.read_only(true)).await.with_context(cannot)?;
        Ok(Self { writer, readers })
    }

    pub(crate) async fn read(&self) -> Result<PoolConnection<Sqlite>> {
        self.readers.acquire().await.sql()
    }

    pub(crate) async fn write(&self) -> Result<Transaction> {
        self.writer.begin().await.sql()
    }

    pub(crate) async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

/// Turns the database's errors into the user's.
pub(crate) trait Sql<T> {
    fn sql(self) -> Result<T>;
    /// As `sql`, where a unique name may be taken already.
    fn sql_named(self, what: &str, name: Option<&str>) -> Result<T>;
}

impl<T> Sql<T> for sqlx::Result<T> {
    fn sql(self) -> Result<T> {
        const SQLITE_FULL: &str = "13";
        self.map_err(|error| match error.as_database_error() {
            Some(cause) if cause.code().as_deref() == Some(SQLITE_FULL) => Code::HostDiskFull
                .because(
                    "the host's disk is full, so the database cannot be written; free some space",
                ),
            Some(cause) if cause.is_foreign_key_violation() => Code::NotFound
                .because("the checkpoint, sandbox or project was deleted during the request"),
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

fn corrupt(error: impl std::fmt::Display) -> Error {
    tracing::error!(%error, "the database failed");
    Code::Internal.because(format!("the database failed: {error}"))
}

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

/// A place in a list that runs from newest to oldest.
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

    /// One more than the page holds, to learn whether there is another.
    pub(crate) fn rows(&self) -> i64 {
        i64::from(self.limit) + 1
    }

    pub(crate) fn after(created_at: Timestamp, id: &str) -> String {
        format!("{}.{id}", created_at.as_millisecond())
    }
}
