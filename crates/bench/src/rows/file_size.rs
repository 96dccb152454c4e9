//! What a checkpoint stores for a file of random data, which is in the guest's page cache too.

use anyhow::{Context, Result};
use serde_json::json;

use super::Run;
use crate::report::{Row, Target};

const FILE_MIB: u32 = 10;

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (api, mut stored) = (&run.server.api, Vec::new());
    for _ in 0..run.counts.samples.div_ceil(4) {
        // With undo, the step's own checkpoint would take the file.
        let sandbox = api.create_with(json!({"undo": false})).await?;
        api.run_true(&sandbox).await?;
        api.checkpoint(&sandbox).await?;
        api.run(&sandbox, &["sh", "-c", &format!("head -c {FILE_MIB}M /dev/urandom >data")])
            .await?;
        let checkpoint = api.act(&sandbox, "checkpoints", json!({})).await?;
        let bytes = checkpoint["stored_bytes"].as_f64().context("a checkpoint has no size")?;
        stored.push(bytes / f64::from(1 << 20));
        api.delete(&sandbox).await?;
    }
    let row = Row::new("file-size", "MiB", &stored);
    Ok(vec![row.against("the file", &[FILE_MIB.into()], Target::ratio(1.3, 1.1))])
}
