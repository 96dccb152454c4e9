//! An agent's steps, of which a quarter write, with undo on against off.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use super::{Run, timed};
use crate::api::Api;
use crate::report::{Row, Target};

const WRITTEN_KIB: u32 = 16;
const PAUSE: Duration = Duration::from_secs(1);
/// A row's samples are the mean times of rounds, so that no slow kind of step hides behind a median.
const ROUND: usize = 20;

/// Every fourth step writes a file of random data. The others read.
fn script(number: u32) -> String {
    match number % 4 {
        0 => format!("head -c {WRITTEN_KIB}K /dev/urandom >file-{number}"),
        1 => "ls -l".into(),
        2 => "grep -c root /etc/passwd /etc/group".into(),
        _ => format!("sha256sum file-{}", number - 3),
    }
}

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (api, count) = (&run.server.api, run.counts.steps);
    let mut rows = Vec::new();
    for (name, pause, target) in [
        ("steps-paced", PAUSE, Target::ratio(1.1, 1.0)),
        ("steps", Duration::ZERO, Target::ratio(2.0, 1.2)),
    ] {
        let on = api.create_with(json!({"undo": true})).await?;
        let off = api.create_with(json!({"undo": false})).await?;
        let (mut ons, mut offs) = (Vec::new(), Vec::new());
        for round in Vec::from_iter(0..count).chunks(ROUND) {
            for (sandbox, means) in [(&on, &mut ons), (&off, &mut offs)] {
                run.server.settle().await?;
                means.push(mean_time(api, sandbox, round, pause).await?);
            }
        }
        rows.push(Row::new(name, "ms", &ons).against("with undo off", &offs, target));
        if pause.is_zero() {
            let row =
                Row::new("steps-stored", "MiB", &[stored_beyond_files(api, &on, count).await?]);
            rows.push(row.against("1 MiB for each writing step", &[1.0], Target::ratio(1.0, None)));
        }
        tokio::try_join!(api.delete(&on), api.delete(&off))?;
    }
    Ok(rows)
}

async fn mean_time(api: &Api, sandbox: &str, numbers: &[u32], pause: Duration) -> Result<f64> {
    let mut total = 0.0;
    for number in numbers {
        total += timed(api.run(sandbox, &["sh", "-c", &script(*number)])).await?.0;
        tokio::time::sleep(pause).await;
    }
    Ok(total / numbers.len() as f64)
}

/// The mean MiB for each writing step.
async fn stored_beyond_files(api: &Api, sandbox: &str, count: u32) -> Result<f64> {
    // This waits for the last step's checkpoint.
    api.get(&["sandboxes", sandbox, "steps"]).await?;
    let checkpoints: Vec<warren_model::Checkpoint> =
        api.0.list(&["sandboxes", sandbox, "checkpoints"], &[]).await?;
    let writes = Some(count.div_ceil(4)).filter(|writes| checkpoints.len() >= *writes as usize);
    let writes = writes.context("some writing steps have no checkpoint")?;
    let bytes: u64 = checkpoints.iter().map(|checkpoint| checkpoint.stored_bytes).sum();
    Ok((bytes as f64 / 1024.0 / f64::from(writes) - f64::from(WRITTEN_KIB)) / 1024.0)
}
