//! A VM's network namespace: a tap, and nothing else. It has no route and no name, and lasts for as
//! long as the VMM or a descriptor does.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use rustix::thread::{self, LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use tokio::net::{TcpSocket, TcpStream};
use warren_protocol::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, NETMASK};

use crate::error::{Result, Step};

pub(crate) const TAP: &str = "tap0";
const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";
/// Neither distributions nor systemd hand out uids from here to `0x7FFD_FFFF`.
const FIRST_UID: u32 = 0x7000_0000;
/// Kept small: output that a killed server had buffered must fit in the agent's replay history.
const RECEIVE_BUFFER_BYTES: u32 = 256 << 10;

pub struct Network {
    namespace: File,
}

impl Network {
    /// Also returns the tap, and a uid that no other VM on the host has, which owns it.
    pub(crate) fn create() -> Result<(Self, File, u32)> {
        on_own_thread(|| {
            unshare(UnshareFlags::NEWNET).step("create a network namespace")?;
            let namespace = File::open(OWN_NAMESPACE).step("open a network namespace")?;
            // Each live namespace has a unique inode number, which makes the uid unique.
            let uid = FIRST_UID
                + (namespace.metadata().step("identify a network namespace")?.ino() as u32
                    & 0x07FF_FFFF);
            // A new namespace inherits the host's forwarding. The IPv6 setting may not exist.
            fs::write("/proc/sys/net/ipv4/ip_forward", "0").step("turn off forwarding")?;
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            let tap = create_tap(uid).step("create a tap")?;
            configure_tap().step("configure a tap")?;
            Ok((Self { namespace }, tap, uid))
        })
    }

    pub fn of_process(pid: i32) -> Result<Self> {
        Ok(Self {
            namespace: File::open(format!("/proc/{pid}/ns/net"))
                .step("open a VM's network namespace")?,
        })
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let socket = self.inside(TcpSocket::new_v4)?;
        socket.set_nodelay(true)?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
        socket.connect(SocketAddr::from((GUEST_ADDRESS, port))).await
    }

    /// For the guest's connections to the host.
    pub fn listen(&self, port: u16) -> io::Result<std::net::TcpListener> {
        self.inside(|| std::net::TcpListener::bind((HOST_ADDRESS, port)))
    }

    /// The bytes that the guest has sent and received.
    pub fn traffic(&self) -> Option<(u64, u64)> {
        let table = self.inside(|| fs::read_to_string("/proc/thread-self/net/dev")).ok()?;
        let row = table
            .lines()
            .find_map(|line| line.trim_start().strip_prefix(TAP)?.strip_prefix(':'))?;
        let column = |index| row.split_whitespace().nth(index)?.parse().ok();
        Some((column(0)?, column(8)?))
    }

    /// Moves this thread into the namespace for one call. A socket stays where it was made.
    fn inside<T>(&self, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let enter = |namespace: &File| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        };
        let home = File::open(OWN_NAMESPACE)?;
        enter(&self.namespace)?;
        let outcome = call();
        if let Err(error) = enter(&home) {
            // This thread would go on to serve other sandboxes from inside this one's network.
            tracing::error!(%error, "cannot leave a VM's network namespace");
            std::process::abort();
        }
        outcome
    }
}

fn create_tap(owner: u32) -> io::Result<File> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    configure(&tap, libc::TUNSETIFF, libc::__c_anonymous_ifr_ifru { ifru_flags: flags })?;
    // Firecracker opens the tap by name, after we have closed it.
    for (request, value) in
        [(libc::TUNSETOWNER, libc::c_ulong::from(owner)), (libc::TUNSETPERSIST, 1)]
    {
        // SAFETY: these two requests take a plain number, not a pointer.
        check(unsafe { libc::ioctl(tap.as_raw_fd(), request, value) })?;
    }
    Ok(tap)
}

fn configure_tap() -> io::Result<()> {
    use libc::__c_anonymous_ifr_ifru as Setting;
    let socket = rustix::net::socket_with(
        rustix::net::AddressFamily::INET,
        rustix::net::SocketType::DGRAM,
        rustix::net::SocketFlags::CLOEXEC,
        None,
    )?;
    configure(&socket, libc::SIOCSIFHWADDR, Setting { ifru_hwaddr: hardware_address(HOST_MAC) })?;
    configure(&socket, libc::SIOCSIFADDR, Setting { ifru_addr: internet_address(HOST_ADDRESS) })?;
    configure(&socket, libc::SIOCSIFNETMASK, Setting { ifru_netmask: internet_address(NETMASK) })?;
    configure(&socket, libc::SIOCSIFFLAGS, Setting { ifru_flags: libc::IFF_UP as libc::c_short })?;

    // A static ARP entry saves the first request a lookup, which a stopped guest cannot answer.
    let neighbour = libc::arpreq {
        arp_pa: internet_address(GUEST_ADDRESS),
        arp_ha: hardware_address(GUEST_MAC),
        arp_flags: libc::ATF_PERM | libc::ATF_COM,
        arp_netmask: internet_address(Ipv4Addr::UNSPECIFIED),
        arp_dev: padded(TAP.as_bytes()),
    };
    // SAFETY: SIOCSARP reads one `arpreq`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSARP, &raw const neighbour) })
}

/// `request` must be one that takes an `ifreq` with no pointer in it.
fn configure(
    file: &impl AsRawFd,
    request: libc::c_ulong,
    setting: libc::__c_anonymous_ifr_ifru,
) -> io::Result<()> {
    let mut interface = libc::ifreq { ifr_name: padded(TAP.as_bytes()), ifr_ifru: setting };
    // SAFETY: the kernel reads and writes only within `interface`, which outlives the call.
    check(unsafe { libc::ioctl(file.as_raw_fd(), request, &raw mut interface) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn hardware_address(mac: [u8; 6]) -> libc::sockaddr {
    libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&mac) }
}

fn internet_address(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    libc::sockaddr {
        sa_family: libc::AF_INET as libc::sa_family_t,
        sa_data: padded(&[0, 0, a, b, c, d]),
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |byte| byte.cast_signed()))
}

/// Runs `work` on a new thread, since a pool's thread must not have its namespaces changed.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, work).step("start a thread")?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only `FILES` is unsound, as it would part this thread's descriptors from the rest.
    Ok(unsafe { thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

pub(crate) fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
