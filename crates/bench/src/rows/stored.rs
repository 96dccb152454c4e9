//! List and create on a server that stores many paused sandboxes, against one that stores 100.
//!
//! Pausing so many would take hours, so one is paused and then copied while its server is stopped.
//! Each copy has its own rows, and its own checkpoint in the store.

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use sqlx::{Connection, query};
use warren_model::IdKind;
use warren_store::{Checkpoint, Filesystem, Image, Store};

use super::{Run, create, timed};
use crate::report::{Row, Target};
use crate::server::{Server, Standbys};

const FEW: u32 = 100;
/// Writing a checkpoint is mostly waiting for the disk.
const WRITERS: usize = 32;

pub(super) async fn measure(run: &mut Run<'_>) -> Result<Vec<Row>> {
    let few = &mut run.server;
    let sandbox = few.api.create_and_run().await?;
    let checkpoint = few.api.pause(&sandbox).await?;
    few.stop().await?;
    add_copies(few, &sandbox, &checkpoint, FEW - 1).await?;
    let mut many = Server::new(&run.scratch.join("many"), few.machinery.clone())?;
    many.restore(few.path()).await?;
    add_copies(&many, &sandbox, &checkpoint, run.counts.stored - FEW).await?;
    few.start(Standbys::On).await?;
    many.start(Standbys::On).await?;

    let (servers, samples) = ([&many, &*few], run.counts.samples);
    let (mut creates, mut lists) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
    for _ in 0..=samples {
        for (server, creates) in servers.iter().zip(&mut creates) {
            creates.push(create::sample(server).await?);
            server.settle().await?;
        }
    }
    for _ in 0..=5 * samples {
        for (server, lists) in servers.iter().zip(&mut lists) {
            lists.push(timed(server.api.get(&["sandboxes"])).await?.0);
        }
    }
    let row = |name, [many, few]: [Vec<f64>; 2]| {
        Row::new(name, "ms", &many[1..]).against("100 stored", &few[1..], Target::ratio(1.5, 1.1))
    };
    Ok(vec![row("stored-list", lists), row("stored-create", creates)])
}

async fn add_copies(server: &Server, sandbox: &str, checkpoint: &str, count: u32) -> Result<()> {
    let store = Store::open(Filesystem::open(&server.store())?)?;
    let original = store.hold(checkpoint)?;
    let writes = stream::iter(0..count).map(async |_| {
        let (store, original) = (store.clone(), original.clone());
        tokio::task::spawn_blocking(move || copy_checkpoint(&store, &original)).await?
    });
    let copies: Vec<String> = writes.buffer_unordered(WRITERS).try_collect().await?;

    let mut db = server.database().await?;
    let mut tx = db.begin().await?;
    for (sql, id) in [
        ("CREATE TEMP TABLE c AS SELECT * FROM checkpoints WHERE id = $1", checkpoint),
        ("CREATE TEMP TABLE s AS SELECT * FROM sandboxes WHERE id = $1", sandbox),
    ] {
        query(sql).bind(id).execute(&mut *tx).await?;
    }
    for copy in copies {
        let sql = "UPDATE c SET id = $1, sandbox_id = $2;
            UPDATE s SET checkpoint_id = $1, id = $2, created_at = created_at - 1;
            INSERT INTO checkpoints SELECT * FROM c;
            INSERT INTO sandboxes SELECT * FROM s";
        let copying = query(sql).bind(copy).bind(IdKind::Sandbox.generate());
        copying.execute(&mut *tx).await.context("cannot copy a sandbox's rows")?;
    }
    tx.commit().await?;
    Ok(db.close().await?)
}

fn copy_checkpoint(store: &std::sync::Arc<Store>, original: &Checkpoint) -> Result<String> {
    let (id, (manifest, device_state)) = (IdKind::Checkpoint.generate(), original.read()?);
    let mut draft = store.draft(&id);
    draft.add_unchanged(Image::Disk, original)?;
    draft.add_unchanged(Image::Memory, original)?;
    draft.publish(&manifest, &device_state)?;
    Ok(id)
}
