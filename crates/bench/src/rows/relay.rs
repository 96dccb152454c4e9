//! The gateway's relay against socat's, with no VM and no server.
//!
//! Each relay takes a connection in a namespace that stands for a VM's, from another that stands
//! for its guest, and dials a source in a third. None of them has a route to the host's network.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::BoxFuture;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use warren_gateway::{
    Authority, Config, Gateway, NameMap, NameStore, Policy, Rules, Secret, SecretError, Secrets,
};
use warren_protocol::{GUEST_ADDRESS, HOST_ADDRESS};

use crate::host::{find_program, run};
use crate::report::{Row, Target};

/// Reserved for documentation.
const SOURCE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 7);
const SAMPLE_MIB: usize = 256;
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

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
    let network = gateway_network(address)?;
    let _attachment = runtime.block_on(network.attach(link.vm.0.as_fd()))?;

    let (mut ours, mut socats) = (Vec::new(), Vec::new());
    for _ in 0..=samples {
        ours.push(download(link.connect(address)?, &source)?);
        if let Ok(socat) = &socat {
            socats.push(through_socat(socat, &socat_link, &source)?);
        }
    }
    let (row, target) = (Row::new("relay", "MiB/s", &ours[1..]), Target::ratio_at_least(0.9, 1.5));
    Ok(match socat {
        Ok(_) => row.against("socat", &socats[1..], target),
        Err(why) => row.not_against("socat", &why.to_string(), target),
    })
}

fn gateway_network(source: SocketAddr) -> Result<warren_gateway::Network> {
    let authority = Authority::generate()?;
    // The gateway needs root certificates in order to start, though it verifies nothing here.
    let config = Config { proxy: None, ..Config::from_env(authority, vec![source.ip().into()])? };
    let network =
        Gateway::new(config)?.network(Arc::new(NoOwner), NameMap::default(), Arc::new(NoOwner));
    network
        .set_policy(Rules::new(Policy { allow: vec![source.to_string()], ..Policy::default() })?);
    Ok(network)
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

/// A VM's namespace and its guest's, with a veth pair in place of the tap.
struct Link {
    vm: Namespace,
    guest: Namespace,
}

impl Link {
    fn new() -> Result<Self> {
        let (vm, guest) = (Namespace::new()?, Namespace::new()?);
        let guest_file = format!("/proc/{}/fd/{}", std::process::id(), guest.0.as_raw_fd());
        vm.ip(&format!("link add tap0 type veth peer name eth0 netns {guest_file}"))?;
        for (side, device, address) in
            [(&vm, "tap0", HOST_ADDRESS), (&guest, "eth0", GUEST_ADDRESS)]
        {
            side.ip(&format!("address add {address}/30 dev {device}"))?;
            side.ip(&format!("link set {device} up"))?;
        }
        guest.ip(&format!("route add default via {HOST_ADDRESS}"))?;
        Ok(Self { vm, guest })
    }

    fn connect(&self, address: SocketAddr) -> Result<TcpStream> {
        self.guest.within(|| Ok(TcpStream::connect_timeout(&address, SILENCE_LIMIT)?))
    }
}

/// An anonymous network namespace, which lives as long as this descriptor.
struct Namespace(File);

impl Namespace {
    fn new() -> Result<Self> {
        let mut holder = Command::new(find_program("unshare")?)
            .args(["--net", "sh", "-c", "echo; read -r _"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        // Until the child has printed, it may still be in the namespace that it started in.
        let spoken = holder.stdout.take().context("unshare has no output")?.read_exact(&mut [0]);
        let namespace = spoken.and_then(|()| File::open(format!("/proc/{}/ns/net", holder.id())));
        holder.wait()?;
        Ok(Self(namespace.context("cannot make a network namespace")?))
    }

    fn enter(&self) -> Result<()> {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
            .context("cannot enter a network namespace")
    }

    fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let outcome =
            thread::scope(|scope| scope.spawn(|| self.enter().and_then(|()| work())).join());
        outcome.map_err(|_| anyhow!("a thread panicked"))?
    }

    fn ip(&self, arguments: &str) -> Result<()> {
        self.within(|| run(Command::new(find_program("ip")?).args(arguments.split(' '))))
    }
}

/// A stub secret and name store. Connecting by address needs neither.
struct NoOwner;

impl Secrets for NoOwner {
    fn get<'a: 'c, 'b: 'c, 'c>(&'a self, _: &'b str) -> BoxFuture<'c, Result<Secret, SecretError>> {
        Box::pin(async { Err(SecretError::NotFound) })
    }
}

impl NameStore for NoOwner {
    fn save<'a: 'b, 'b>(&'a self, _: NameMap) -> BoxFuture<'b, io::Result<()>> {
        Box::pin(async { Ok(()) })
    }
}
