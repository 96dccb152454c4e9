//! Backups. A backup is a data directory whose store is a plain folder with no caches or VMs, so
//! backing up and restoring are the same copy.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection};
use warren_guest_image::copy_tree;
use warren_store::{Backup, Filesystem};
use warren_volume::Volumes;

use crate::DataDir;
use crate::database::{SAVING_LIMIT, SAVING_POLL};

/// Works while the server runs. A running sandbox is saved as of its newest checkpoint.
pub async fn backup(data_dir: &DataDir, destination: &Path) -> Result<()> {
    data_dir.check_format()?;
    ensure!(
        data_dir.role()? == crate::Role::Alone,
        "a cluster's data is in its database and its object store; back those up"
    );
    let destination = DataDir::new(destination)?;
    let _destination_lock = destination.lock()?;
    destination.check_empty()?;

    let no_server = data_dir.try_lock()?;
    let (began, deadline) = (crate::db::now(), Instant::now() + SAVING_LIMIT);
    while no_server.is_none()
        && Instant::now() < deadline
        && !unsaved_at(&data_dir.database(), began).await?.is_empty()
    {
        tokio::time::sleep(10 * SAVING_POLL).await;
    }
    let mounted_here = no_server.is_some() && Filesystem::mount_existing(&data_dir.store())?;
    let copied = copy(data_dir, &destination).await;
    if mounted_here {
        data_dir.unmount()?;
    }
    copied?;
    let unsaved = unsaved_at(&destination.database(), began).await?;
    ensure!(
        unsaved.is_empty(),
        "everything else was copied, but the server has yet to save what these rollbacks left: {}",
        unsaved.join(", ")
    );
    Ok(())
}

/// Restores into an empty data directory. Every checkpoint is verified as it is copied.
pub async fn restore(backup: &Path, data_dir: &DataDir) -> Result<()> {
    let backup = DataDir::new(backup)?;
    backup.check_format()?;
    let _lock = data_dir.lock()?;
    data_dir.check_empty()?;

    let needed = Backup::begin(&backup.store())?.bytes()?;
    Filesystem::open(&data_dir.store())?.make_room(needed)?;
    let copied = copy(&backup, data_dir).await;
    data_dir.unmount()?;
    copied
}

async fn copy(from: &DataDir, to: &DataDir) -> Result<()> {
    // Garbage collection is blocked before the database is copied, so that every checkpoint in the
    // copy still has its files.
    let backup = Backup::begin(&from.store())?;
    copy_database(&from.database(), &to.database()).await.context("cannot copy the database")?;
    let damaged = backup.copy_to(&to.store())?;
    let uncopied = Volumes(from.volumes())
        .copy_to(&Volumes(to.volumes()))
        .await
        .context("cannot copy the volumes")?;
    for (source, target) in [
        (from.admin_key(), to.admin_key()),
        (from.installation_key(), to.installation_key()),
        (from.secrets_key(), to.secrets_key()),
        (from.authority(), to.authority()),
        (from.guest(), to.guest()),
    ] {
        copy_tree(&source, &target).with_context(|| format!("cannot copy {}", source.display()))?;
    }
    // Marked last, so that a copy that was cut short cannot pass for a whole one.
    rustix::fs::syncfs(File::open(to.path())?)?;
    to.mark_format(from.check_format()?)?;
    ensure!(
        uncopied.is_empty(),
        "everything else was copied, but not all of {}",
        uncopied.join("; ")
    );
    let names: Vec<_> = damaged.iter().filter_map(|file| file.file_name()?.to_str()).collect();
    ensure!(
        damaged.is_empty(),
        "everything was copied, but these files are damaged, so their checkpoints and any that build on them will not launch: {}",
        names.join(", ")
    );
    Ok(())
}

/// The checkpoints that rollbacks had promised by `time`, and that have no files yet.
async fn unsaved_at(database: &Path, time: i64) -> Result<Vec<String>> {
    let mut db = SqliteConnectOptions::new().filename(database).read_only(true).connect().await?;
    let sql = "SELECT id FROM checkpoints WHERE saving = 1 AND hidden = 0 AND created_at <= $1";
    // Warren 0.1's database has no such column, and no such checkpoints.
    let unsaved = sqlx::query_scalar(sql).bind(time).fetch_all(&mut db).await.unwrap_or_default();
    db.close().await?;
    Ok(unsaved)
}

async fn copy_database(from: &Path, to: &Path) -> Result<()> {
    use std::os::unix::fs::OpenOptionsExt;
    ensure!(from.exists(), "{} is missing", from.display());
    File::options().write(true).create_new(true).mode(0o600).open(to)?;
    let mut source = SqliteConnectOptions::new().filename(from).read_only(true).connect().await?;
    let target = to.to_str().context("the destination's path is not UTF-8")?;
    sqlx::query("VACUUM INTO $1").bind(target).execute(&mut source).await?;
    Ok(source.close().await?)
}
