//! sqlx's PostgreSQL driver, without the startup parameter `extra_float_digits`.
//!
//! PgBouncer refuses a client that sends it. Only [`PgConnectOptions`] can leave it out, and `Any`
//! makes those from a URL, which has no way to say so. This driver makes them itself, and passes
//! everything else on to sqlx's own connection.

use std::str::FromStr;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use log::LevelFilter;
use sqlx::any::{
    AnyArguments, AnyConnectOptions, AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo,
};
use sqlx::migrate::Migrate;
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Either, Error, Result, SqlStr, Transaction};
use sqlx_core::Url;
use sqlx_core::any::AnyConnectionBackend as Backend;
use sqlx_core::any::driver::AnyDriver;

use super::unused_types::{Connection, Postgres};

pub(in crate::db) const DRIVER: AnyDriver = AnyDriver::without_migrate::<Postgres>();

#[derive(Clone, Debug)]
pub(super) struct Options(PgConnectOptions);

impl ConnectOptions for Options {
    type Connection = Connection;

    fn from_url(url: &Url) -> Result<Self> {
        Ok(Self(PgConnectOptions::from_url(url)?.extra_float_digits(None)))
    }

    async fn connect(&self) -> Result<Connection> {
        self.0.connect().await.map(Connection)
    }

    fn log_statements(self, level: LevelFilter) -> Self {
        Self(self.0.log_statements(level))
    }

    fn log_slow_statements(self, level: LevelFilter, duration: Duration) -> Self {
        Self(self.0.log_slow_statements(level, duration))
    }
}

impl FromStr for Options {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        Self::from_url(&url.parse().map_err(Error::config)?)
    }
}

impl TryFrom<&AnyConnectOptions> for Options {
    type Error = Error;

    fn try_from(options: &AnyConnectOptions) -> Result<Self> {
        Self::from_url(&options.database_url)
    }
}

impl Backend for Connection {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        Box::new(self.0).close()
    }

    fn close_hard(self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        Box::new(self.0).close_hard()
    }

    fn ping(&mut self) -> BoxFuture<'_, Result<()>> {
        self.0.ping()
    }

    fn begin(&mut self, statement: Option<SqlStr>) -> BoxFuture<'_, Result<()>> {
        self.0.begin(statement)
    }

    fn commit(&mut self) -> BoxFuture<'_, Result<()>> {
        self.0.commit()
    }

    fn rollback(&mut self) -> BoxFuture<'_, Result<()>> {
        self.0.rollback()
    }

    fn start_rollback(&mut self) {
        self.0.start_rollback();
    }

    fn get_transaction_depth(&self) -> usize {
        self.0.get_transaction_depth()
    }

    fn shrink_buffers(&mut self) {
        self.0.shrink_buffers();
    }

    fn flush(&mut self) -> BoxFuture<'_, Result<()>> {
        self.0.flush()
    }

    fn should_flush(&self) -> bool {
        self.0.should_flush()
    }

    fn as_migrate(&mut self) -> Result<&mut (dyn Migrate + Send + 'static)> {
        self.0.as_migrate()
    }

    fn fetch_many(
        &mut self,
        query: SqlStr,
        persistent: bool,
        arguments: Option<AnyArguments>,
    ) -> BoxStream<'_, Result<Either<AnyQueryResult, AnyRow>>> {
        self.0.fetch_many(query, persistent, arguments)
    }

    fn fetch_optional(
        &mut self,
        query: SqlStr,
        persistent: bool,
        arguments: Option<AnyArguments>,
    ) -> BoxFuture<'_, Result<Option<AnyRow>>> {
        self.0.fetch_optional(query, persistent, arguments)
    }

    fn prepare_with<'c, 'q: 'c>(
        &'c mut self,
        sql: SqlStr,
        parameters: &[AnyTypeInfo],
    ) -> BoxFuture<'c, Result<AnyStatement>> {
        self.0.prepare_with(sql, parameters)
    }
}

impl sqlx::Connection for Connection {
    type Database = Postgres;
    type Options = Options;

    fn close(self) -> impl Future<Output = Result<()>> + Send + 'static {
        Backend::close(Box::new(self))
    }

    fn close_hard(self) -> impl Future<Output = Result<()>> + Send + 'static {
        Backend::close_hard(Box::new(self))
    }

    fn ping(&mut self) -> impl Future<Output = Result<()>> + Send + '_ {
        Backend::ping(self)
    }

    fn begin(&mut self) -> impl Future<Output = Result<Transaction<'_, Postgres>>> + Send + '_ {
        Transaction::begin(self, None)
    }

    fn shrink_buffers(&mut self) {
        Backend::shrink_buffers(self);
    }

    fn flush(&mut self) -> impl Future<Output = Result<()>> + Send + '_ {
        Backend::flush(self)
    }

    fn should_flush(&self) -> bool {
        Backend::should_flush(self)
    }
}
