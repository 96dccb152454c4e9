//! The database: SQLite on one machine and PostgreSQL in a cluster, behind the same SQL.

mod cursor;
mod errors;
mod locks;
mod postgres;
mod statement;
mod values;

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::pool::PoolConnection;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Any, AnyPool, AssertSqlSafe, ConnectOptions, Connection as _, Executor, SqlSafeStr};
use warren_model::{Code, Result};

pub(crate) use self::cursor::Cursor;
pub(crate) use self::errors::Sql;
pub(crate) use self::locks::Lock;
pub(crate) use self::statement::Statement;
pub(crate) use self::values::{Columns, json, now};

pub(crate) type Connection = sqlx::AnyConnection;
pub(crate) type Row = sqlx::any::AnyRow;
pub(crate) type Transaction = sqlx::Transaction<'static, Any>;

/// A released migration is never edited: its checksum is stored.
const MIGRATIONS: &[(&str, &str)] = &[
    ("initial", include_str!("../../migrations/0001_initial.sql")),
    ("network", include_str!("../../migrations/0002_network.sql")),
    ("templates", include_str!("../../migrations/0003_templates.sql")),
    ("secret versions", include_str!("../../migrations/0004_secret_versions.sql")),
    ("cluster", include_str!("../../migrations/0005_cluster.sql")),
    ("host header", include_str!("../../migrations/0006_host_header.sql")),
    ("grants and live disks", include_str!("../../migrations/0007_grants_and_live_disks.sql")),
    (
        "saving and disk references",
        include_str!("../../migrations/0008_saving_and_disk_references.sql"),
    ),
    ("history", include_str!("../../migrations/0009_history.sql")),
    ("teams", include_str!("../../migrations/0010_teams.sql")),
    ("gateway", include_str!("../../migrations/0011_gateway.sql")),
    ("volumes", include_str!("../../migrations/0012_volumes.sql")),
];
/// In each of a replica's two pools.
const POSTGRES_CONNECTIONS: u32 = 12;
const POSTGRES_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_LIMIT: Duration = Duration::from_secs(180);

#[derive(Clone)]
pub(crate) struct Pools {
    writers: AnyPool,
    readers: AnyPool,
    is_shared: bool,
}

fn pool(size: u32, settings: &'static str) -> AnyPoolOptions {
    // This fails only if an earlier call has installed the drivers.
    let _ = sqlx::any::install_drivers(&[postgres::DRIVER, sqlx::sqlite::any::DRIVER]);
    let options = AnyPoolOptions::new().max_connections(size).test_before_acquire(false);
    options
        .after_connect(move |db, _| Box::pin(async move { db.execute(settings).await.map(drop) }))
}

impl Pools {
    pub(crate) async fn open(path: &Path) -> anyhow::Result<Self> {
        let cannot = || format!("cannot open the database {}", path.display());
        // Created here, since SQLite would make the file world-readable.
        let mut options = std::fs::File::options();
        options.create(true).append(true).mode(0o600).open(path).with_context(cannot)?;
        let url = SqliteConnectOptions::new().filename(path).to_url_lossy();
        // Connections are kept open, so that a host out of descriptors can still serve queries.
        let connect = async |size, settings| {
            let options = pool(size, settings).min_connections(size);
            let options = options.idle_timeout(None).max_lifetime(None);
            let options = options.acquire_timeout(Duration::from_secs(120));
            options.connect(url.as_str()).await.with_context(cannot)
        };
        // One connection, so writers queue here, fairly, instead of retrying inside SQLite.
        let durable =
            "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
        let writers = connect(1, durable).await?;
        migrate(&writers).await?;
        let readers = connect(3, "PRAGMA busy_timeout = 30000; PRAGMA query_only = ON").await?;
        Ok(Self { writers, readers, is_shared: false })
    }

    pub(crate) async fn connect(url: &str) -> anyhow::Result<Self> {
        let is_postgres = url.starts_with("postgres://") || url.starts_with("postgresql://");
        ensure!(is_postgres, "the database must be given as postgres://USER:PASSWORD@HOST/NAME");
        // A replica that hangs must not keep its locks, and few queries are worth JIT compilation.
        let settings = "SET idle_in_transaction_session_timeout = '15s'; SET jit = off;
                        SET client_min_messages = warning";
        let lazily = || {
            let options = pool(POSTGRES_CONNECTIONS, settings).acquire_timeout(POSTGRES_TIMEOUT);
            // An idle connection may predate a restart of the database.
            let checked = options.before_acquire(|db, used| {
                Box::pin(
                    async move { Ok(used.idle_for.as_millis() < 100 || db.ping().await.is_ok()) },
                )
            });
            checked.connect_lazy(url).context("the database's URL is not valid")
        };
        let (writers, readers) = (lazily()?, lazily()?);
        postgres::check(url).await?;
        migrate(&writers).await?;
        Ok(Self { writers, readers, is_shared: true })
    }

    /// Whether this is PostgreSQL, which other replicas use too.
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub(crate) async fn read(&self) -> Result<PoolConnection<Any>> {
        self.readers.acquire().await.sql()
    }

    /// Begins a transaction. PostgreSQL runs them concurrently, so [`lock`] before a
    /// read-modify-write.
    pub(crate) async fn write(&self) -> Result<Transaction> {
        self.write_with(&[]).await
    }

    /// Begins a transaction and takes these locks, in one round trip.
    pub(crate) async fn write_with(&self, locks: &[Lock<'_>]) -> Result<Transaction> {
        let mut sql = "BEGIN".to_owned();
        for (function, key) in locks.iter().filter(|_| self.is_shared).map(|lock| lock.call()) {
            sql += &format!("; SELECT {function}({key})");
        }
        self.writers.begin_with(AssertSqlSafe(sql)).await.sql()
    }

    /// An autocommit connection, for single statements that need no lock. In PostgreSQL it does not
    /// queue behind transactions.
    pub(crate) async fn autocommit(&self) -> Result<PoolConnection<Any>> {
        if self.is_shared { &self.readers } else { &self.writers }.acquire().await.sql()
    }

    pub(crate) async fn close(&self) {
        self.readers.close().await;
        self.writers.close().await;
    }
}

/// As [`Pools::is_shared`].
pub(crate) fn is_shared(db: &Connection) -> bool {
    db.backend_name() != "SQLite"
}

pub(crate) async fn lock(db: &mut Connection, lock: Lock<'_>) -> Result<()> {
    if is_shared(db) {
        let (function, key) = lock.call();
        let sql = AssertSqlSafe(format!("SELECT 1 FROM {function}($1)"));
        sqlx::query(sql).bind(key).execute(db).await.sql()?;
    }
    Ok(())
}

/// Times `work` out, so that an unresponsive database cannot hang it for ever.
pub(crate) async fn within_limit<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Code::StorageUnavailable.because("the database gave no answer; try again");
    tokio::time::timeout(SILENCE_LIMIT, work).await.map_err(silent)?
}

async fn migrate(pool: &AnyPool) -> anyhow::Result<()> {
    let migrations = MIGRATIONS.iter().zip(1..).map(|((name, sql), version)| {
        Migration::new(version, (*name).into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect()).run(pool).await.map_err(|error| match error {
        MigrateError::VersionMissing(_) => {
            anyhow!("a later version of Warren has used the database; upgrade")
        }
        _ => anyhow!("cannot migrate the database: {error}"),
    })
}
