//! Sends the two requests that the server sends to a new guest, straight to the guest agent.

use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use warren_model::{IdKind, random_bytes};
use warren_protocol::frame::{self, Header, Kind};
use warren_protocol::{AGENT_PORT, CommandSpec, Exit, Purpose, Reply, Request, Wake};
use warren_vmm::Network;

use crate::api::{TIMEOUT, TRUE};

pub(crate) async fn wake(network: &Network) -> Result<()> {
    let wake = Wake {
        volumes: Vec::new(),
        unix_nanos: SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64,
        entropy: random_bytes(),
        hostname: IdKind::Sandbox.generate(),
        machine_id: format!("{:032x}", u128::from_le_bytes(random_bytes())),
        purpose: Purpose::Run,
    };
    ask(network, &Request::Wake(wake)).await
}

pub(crate) async fn run_true(network: &Network, user: &str) -> Result<()> {
    let spec = CommandSpec {
        id: IdKind::Command.generate(),
        argv: vec![TRUE.into()],
        user: user.into(),
        ..CommandSpec::default()
    };
    ask(network, &Request::Start { spec, follow: true }).await
}

/// Returns once the request is done, or its command has exited with success.
async fn ask(network: &Network, request: &Request) -> Result<()> {
    let exchange = async {
        let mut stream = BufReader::new(network.connect(AGENT_PORT).await?);
        let message = serde_json::to_vec(request)?;
        let header = Header { kind: Kind::Message, length: message.len() };
        stream.write_all(&[&header.encode(), message.as_slice()].concat()).await?;
        loop {
            let mut header = [0; frame::HEADER_BYTES];
            stream.read_exact(&mut header).await?;
            let mut reply = vec![0; Header::decode(header, frame::MAX_REPLY_BYTES)?.length];
            stream.read_exact(&mut reply).await?;
            match serde_json::from_slice(&reply)? {
                Reply::Command(_) => {}
                Reply::Done | Reply::Exit(Exit { code: 0, .. }) => return Ok(()),
                other => bail!("the agent answered {other:?}"),
            }
        }
    };
    tokio::time::timeout(TIMEOUT, exchange).await.context("the agent does not answer")?
}
