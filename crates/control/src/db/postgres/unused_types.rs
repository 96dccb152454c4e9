//! The types that sqlx demands of a database before it takes its driver.
//!
//! Queries go through `Any`, which has rows and arguments of its own, so these are never used.

use std::borrow::Cow;

use sqlx::any::{AnyQueryResult, AnyTypeInfo};
use sqlx::error::BoxDynError;
use sqlx::{ColumnIndex, Either, Encode, PgConnection, Result, SqlStr, Type};
use sqlx_core::any::AnyConnectionBackend;
use sqlx_core::transaction::TransactionManager;

#[derive(Debug, Default)]
pub(super) struct Postgres;

/// Has no values, so none of its methods can be called.
#[derive(Clone, Debug)]
pub(super) enum Never {}

impl sqlx::Database for Postgres {
    type Connection = Connection;
    type TransactionManager = Self;
    type Row = Never;
    type QueryResult = AnyQueryResult;
    type Column = Never;
    type TypeInfo = AnyTypeInfo;
    type Value = Never;
    type ValueRef<'r> = Never;
    type Arguments = Self;
    type ArgumentBuffer = Never;
    type Statement = Never;

    const NAME: &str = sqlx::Postgres::NAME;
    const URL_SCHEMES: &[&str] = sqlx::Postgres::URL_SCHEMES;
}

impl TransactionManager for Postgres {
    type Database = Self;

    async fn begin(db: &mut Connection, statement: Option<SqlStr>) -> Result<()> {
        db.begin(statement).await
    }

    async fn commit(db: &mut Connection) -> Result<()> {
        db.commit().await
    }

    async fn rollback(db: &mut Connection) -> Result<()> {
        db.rollback().await
    }

    fn start_rollback(db: &mut Connection) {
        db.start_rollback();
    }

    fn get_transaction_depth(db: &Connection) -> usize {
        db.get_transaction_depth()
    }
}

impl sqlx::Arguments for Postgres {
    type Database = Self;

    fn reserve(&mut self, _: usize, _: usize) {}

    fn add<'t, T: Encode<'t, Self> + Type<Self>>(&mut self, _: T) -> Result<(), BoxDynError> {
        Err("arguments must be bound through `Any`".into())
    }

    fn len(&self) -> usize {
        0
    }
}

sqlx_core::impl_into_arguments_for_arguments!(Postgres);

/// Writes methods of [`Never`] from their signatures.
macro_rules! never_called {
    ($(fn $name:ident(&self) -> $result:ty;)*) => {
        $(fn $name(&self) -> $result { match *self {} })*
    };
}

impl sqlx::Row for Never {
    type Database = Postgres;

    never_called! { fn columns(&self) -> &[Self]; }

    fn try_get_raw<I: ColumnIndex<Self>>(&self, _: I) -> Result<Self> {
        match *self {}
    }
}

impl sqlx::Column for Never {
    type Database = Postgres;

    never_called! {
        fn ordinal(&self) -> usize;
        fn name(&self) -> &str;
        fn type_info(&self) -> &AnyTypeInfo;
    }
}

impl sqlx::Value for Never {
    type Database = Postgres;

    never_called! {
        fn as_ref(&self) -> Self;
        fn type_info(&self) -> Cow<'_, AnyTypeInfo>;
        fn is_null(&self) -> bool;
    }
}

impl sqlx::ValueRef<'_> for Never {
    type Database = Postgres;

    never_called! {
        fn to_owned(&self) -> Self;
        fn type_info(&self) -> Cow<'_, AnyTypeInfo>;
        fn is_null(&self) -> bool;
    }
}

impl sqlx::Statement for Never {
    type Database = Postgres;

    fn into_sql(self) -> SqlStr {
        match self {}
    }

    never_called! {
        fn sql(&self) -> &SqlStr;
        fn parameters(&self) -> Option<Either<&[AnyTypeInfo], usize>>;
        fn columns(&self) -> &[Self];
    }

    sqlx_core::impl_statement_query!(Postgres);
}

#[derive(Debug)]
pub(super) struct Connection(pub PgConnection);
