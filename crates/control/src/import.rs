//! Growing one machine into a cluster: its rows go to PostgreSQL, and it becomes the first node.

use anyhow::{Context, Result, ensure};
use sqlx::any::AnyArguments;
use sqlx::{Arguments, AssertSqlSafe, Column, Row as _, query};

use crate::db::{Connection, Lock, Pools, Row};
use crate::installation::Installation;
use crate::tables::sandboxes;
use crate::{DataDir, Role};

/// In foreign-key order: each table comes after those that it references.
const TABLES: [&str; 29] = [
    "projects",
    "checkpoints",
    "template_versions",
    "template_names",
    "build_steps",
    "boots",
    "boot_owners",
    "sandboxes",
    "volumes",
    "volume_mounts",
    "steps",
    "history",
    "labels",
    "expanded_disks",
    "keys",
    "sessions",
    "grants",
    "name_maps",
    "decisions",
    "approvals",
    "secrets",
    "ports",
    "port_host_headers",
    "usage",
    "operations",
    "delete_conditions",
    "idempotency",
    "events",
    "webhooks",
];

/// Copies into an empty database, atomically. The checkpoints are uploaded once `node` has joined.
pub async fn import(
    data_dir: &DataDir,
    database_url: &str,
    cluster_key: &str,
    node: &str,
) -> Result<()> {
    data_dir.check_format()?;
    let _lock = data_dir.lock()?;
    data_dir.adopt(Role::Alone)?;
    let installation = Installation::from_files(data_dir)?;
    let source = Pools::open(&data_dir.database()).await?;
    let mut tx = Pools::connect(database_url).await?.write_with(&[Lock::Installation]).await?;
    let is_empty = query("SELECT id FROM installation").fetch_optional(&mut *tx).await?.is_none();
    ensure!(
        is_empty,
        "a cluster has used that database; import into a new one, before control first starts"
    );

    installation.store(&mut tx, cluster_key).await?;
    let mut reader = source.read().await?;
    for table in TABLES {
        let mut rows = query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut *reader);
        while let Some(row) = futures_util::TryStreamExt::try_next(&mut rows).await? {
            copy(&mut tx, table, &row)
                .await
                .with_context(|| format!("cannot copy a row of {table}"))?;
        }
    }
    query("UPDATE checkpoints SET replicated = 0, holder = $1")
        .bind(node)
        .execute(&mut *tx)
        .await?;
    sandboxes::give_all_to(&mut tx, node).await?;
    tx.commit().await?;
    data_dir.belong_to(&installation.authority()?)?;
    data_dir.mark_role(Role::Node)
}

/// Nulls are left out, since their type is unknown.
async fn copy(db: &mut Connection, table: &str, row: &Row) -> Result<()> {
    let (mut names, mut values) = (Vec::new(), AnyArguments::default());
    for column in row.columns() {
        let index = column.ordinal();
        let added = (row.try_get::<i64, _>(index).map(|number| values.add(number)))
            .or_else(|_| row.try_get::<String, _>(index).map(|text| values.add(text)))
            .or_else(|_| row.try_get::<Vec<u8>, _>(index).map(|bytes| values.add(bytes)));
        if let Ok(added) = added {
            added.map_err(anyhow::Error::from_boxed)?;
            names.push(column.name());
        }
    }
    let numbers: Vec<_> = (1..=names.len()).map(|number| format!("${number}")).collect();
    let sql = format!("INSERT INTO {table} ({}) VALUES ({})", names.join(", "), numbers.join(", "));
    sqlx::query_with(AssertSqlSafe(sql), values).execute(db).await?;
    Ok(())
}
