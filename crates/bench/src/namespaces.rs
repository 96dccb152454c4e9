//! Network namespaces that stand for a VM's and its guest's, for measuring the gateway alone.

use std::fs::File;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use warren_protocol::{GUEST_ADDRESS, HOST_ADDRESS};

use crate::host::{find_program, run};

pub(crate) const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// A VM's namespace and its guest's, with a veth pair in place of the tap.
pub(crate) struct Link {
    pub vm: Namespace,
    pub guest: Namespace,
}

impl Link {
    pub(crate) fn new() -> Result<Self> {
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

    pub(crate) fn connect(&self, address: SocketAddr) -> Result<TcpStream> {
        self.guest.within(|| Ok(TcpStream::connect_timeout(&address, SILENCE_LIMIT)?))
    }
}

/// An anonymous network namespace, which lives as long as this descriptor.
pub(crate) struct Namespace(pub File);

impl Namespace {
    pub(crate) fn new() -> Result<Self> {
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

    pub(crate) fn enter(&self) -> Result<()> {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
            .context("cannot enter a network namespace")
    }

    pub(crate) fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let outcome =
            thread::scope(|scope| scope.spawn(|| self.enter().and_then(|()| work())).join());
        outcome.map_err(|_| anyhow!("a thread panicked"))?
    }

    pub(crate) fn ip(&self, arguments: &str) -> Result<()> {
        self.within(|| run(Command::new(find_program("ip")?).args(arguments.split(' '))))
    }
}
