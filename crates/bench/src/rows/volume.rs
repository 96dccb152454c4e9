//! A guest reading a large file from a volume, against reading as much through the gateway.

use std::net::Ipv4Addr;

use anyhow::Result;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use super::{Run, timed};
use crate::report::{Row, Target};

const MIB: usize = 128;

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let api = &run.server.api;
    let source = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let port = source.local_addr()?.port();
    api.0.post(&["volumes"], &json!({"name": "bench", "size_mib": 2 * MIB})).await?.send().await?;
    let options = json!({
        "volumes": [{"name": "bench", "path": "/data"}],
        "network": {"allow": [format!("localhost:{port}")]},
        "undo": false,
        "checkpoint_interval_s": 0,
    });
    let sandbox = api.create_with(options).await?;
    let bash = async |script: &str| api.run(&sandbox, &["sudo", "bash", "-ec", script]).await;
    // Without its own entry for localhost, the guest asks the gateway.
    bash(&format!("sed -i /localhost/d /etc/hosts; head -c {MIB}M /dev/urandom >/data/file"))
        .await?;

    let rate = async |from: &str| {
        bash("sync; dd if=/data/file iflag=nocache count=0").await?;
        let reading =
            format!("[ $(dd bs=1M <{from} 2>&1 >/dev/null | grep -c '^{} bytes') = 1 ]", MIB << 20);
        let (ms, ()) = timed(api.run(&sandbox, &["bash", "-c", &reading])).await?;
        anyhow::Ok(MIB as f64 * 1000.0 / ms)
    };
    let send = async || {
        let (mut stream, block) = (source.accept().await?.0, vec![0x5a; 1 << 20]);
        for _ in 0..MIB {
            stream.write_all(&block).await?;
        }
        anyhow::Ok(())
    };
    let (mut ours, mut gateways, socket) =
        (Vec::new(), Vec::new(), format!("/dev/tcp/localhost/{port}"));
    for _ in 0..=run.counts.samples {
        ours.push(rate("/data/file").await?);
        gateways.push(tokio::try_join!(rate(&socket), send())?.0);
    }
    let row = Row::new("volume", "MiB/s", &ours[1..]);
    Ok(vec![row.against("the gateway", &gateways[1..], Target::ratio_at_least(0.5, 1.0))])
}
