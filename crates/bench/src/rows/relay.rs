//! The gateway's relay against socat's, with no VM and no server.
//!
//! Each relay takes a connection in a namespace that stands for a VM's, from another that stands
//! for its guest, and dials a source in a third. None of them has a route to the host's network.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use warren_protocol::HOST_ADDRESS;

use crate::gateway;
use crate::host::find_program;
use crate::namespaces::{Link, Namespace, SILENCE_LIMIT};
use crate::report::{Row, Target};

/// Reserved for documentation.
const SOURCE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 7);
const SAMPLE_MIB: usize = 256;

pub(super) async fn measure(samples: u32) -> Result<Vec<Row>> {
    if let Err(why) = find_program("ip") {
        return Ok(vec![Row::skipped("relay", &why.to_string())]);
    }
    let (sender, receiver) = tokio::sync::oneshot::channel();
    thread::spawn(move || drop(sender.send(measure_apart(samples))));
    Ok(vec![receiver.await??])
}

/// Moves this thread, and so the gateway's threads, out of the host's network namespace for good.
fn measure_apart(samples: u32) -> Result<Row> {
    let outside = Namespace::new()?;
    outside.enter()?;
    outside.ip("link set lo up")?;
    outside.ip(&format!("address add {SOURCE} dev lo"))?;
    let source = TcpListener::bind((SOURCE, 0))?;
    rustix::net::sockopt::set_socket_timeout(
        &source,
        rustix::net::sockopt::Timeout::Recv,
        Some(SILENCE_LIMIT),
    )?;
    let address = source.local_addr()?;

    let runtime = tokio::runtime::Runtime::new()?;
    let (link, socat_link, socat) = (Link::new()?, Link::new()?, find_program("socat"));
    let policy = json!({"allow": [address]});
    let (network, _) = runtime.block_on(gateway::network(policy, SOURCE, Vec::new()))?;
    let _attachment = runtime.block_on(network.attach(link.vm.0.as_fd()))?;

    let (mut ours, mut socats) = (Vec::new(), Vec::new());
    for _ in 0..=samples {
        ours.push(download(link.connect(address)?, &source)?);
        if let Ok(socat) = &socat {
            socats.push(through_socat(socat, &socat_link, &source)?);
        }
    }
    let (row, target) = (Row::new("relay", "MiB/s", &ours[1..]), Target::ratio_at_least(2.0, 3.0));
    Ok(match socat {
        Ok(_) => row.against("socat", &socats[1..], target),
        Err(why) => row.not_against("socat", &why.to_string(), target),
    })
}

/// socat cannot listen in one namespace and dial in another, so it is handed the connection.
fn through_socat(socat: &Path, link: &Link, source: &TcpListener) -> Result<f64> {
    let listener = link.vm.within(|| Ok(TcpListener::bind((HOST_ADDRESS, 0))?))?;
    let guest = link.connect(listener.local_addr()?)?;
    let mut relay = Command::new(socat)
        .args(["FD:0", &format!("TCP:{}", source.local_addr()?)])
        .stdin(OwnedFd::from(listener.accept()?.0))
        .stdout(Stdio::null())
        .spawn()?;
    let rate = download(guest, source);
    relay.kill()?;
    relay.wait()?;
    rate
}

/// Returns the throughput in MiB/s, timed from when the relay has connected to the source.
fn download(mut guest: TcpStream, source: &TcpListener) -> Result<f64> {
    let (mut upstream, _) = source.accept().context("the relay did not reach the source")?;
    upstream.set_write_timeout(Some(SILENCE_LIMIT))?;
    guest.set_read_timeout(Some(SILENCE_LIMIT))?;
    let (sent, mut received) = (vec![0x5a; 1 << 20], vec![0; 1 << 20]);
    let began = Instant::now();
    thread::scope(|scope| {
        // If this fails, so does the reading.
        scope.spawn(|| (0..SAMPLE_MIB).try_for_each(|_| upstream.write_all(&sent)));
        (0..SAMPLE_MIB).try_for_each(|_| guest.read_exact(&mut received))
    })
    .context("the download broke off")?;
    let rate = SAMPLE_MIB as f64 / began.elapsed().as_secs_f64();
    ensure!(received == sent, "the relay changed the bytes");
    Ok(rate)
}
