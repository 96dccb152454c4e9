//! Three network namespaces: the test's own holds the gateway and the mock sites, a VM's holds
//! `tap0`, and the guest's holds the other end of that veth pair.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::Command;
use tokio::sync::{mpsc, oneshot};
use warren_gateway::{
    Attachment, Authority, Config, Decision, Gateway, Held, NameMap, Network, Proxy, Reason, Rules,
    Secret, SecretError, SecretValue,
};
use warren_protocol::{GUEST_ADDRESS, HOST_ADDRESS};

use crate::sites::{self, Sites};

const INSIDE: &str = "WARREN_TEST_ISOLATED";
const SKIPPED: &str = "SKIPPED";
/// A generous timeout, which exists only to turn a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(90);
pub(crate) const TOKEN: &str = "tok_5f2a9c0d7e";

/// Writes directly to stderr, bypassing the test harness's output capture.
pub(crate) fn skip(why: &str) {
    io::stderr().write_all(format!("{SKIPPED}: {why}\n").as_bytes()).unwrap();
}

pub(crate) fn isolated<F: AsyncFnOnce(World)>(test: F) {
    // The closure's type is named after the test that it is written in.
    let (_, path) = std::any::type_name::<F>().split_once("::").unwrap();
    let name = path.trim_end_matches("::{{closure}}");
    if std::env::var_os(INSIDE).is_some() {
        assert_eq!(std::process::id(), 1, "{INSIDE} is set outside a test's namespaces");
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        let run =
            async { tokio::time::timeout(TIMEOUT, async { test(World::new().await).await }).await };
        return runtime.unwrap().block_on(run).expect("the test hung");
    }
    if !rustix::process::geteuid().is_root() {
        return skip(&format!("{name} needs root"));
    }
    let output = std::process::Command::new("unshare")
        .args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", name, "--nocapture"])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
    text.lines().filter_map(|line| line.split_once(SKIPPED)).for_each(|(_, why)| skip(&why[2..]));
}

pub(crate) async fn shell(script: &str) {
    let output = Command::new("sh").args(["-ec", script]).output().await.unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "not a test: the others run it as their gateway's worker"]
fn worker() {
    warren_gateway::run_worker().unwrap();
}

/// The secrets and saved names that the server would keep, and the person whom it would ask.
pub(crate) struct Owner {
    pub secrets: Mutex<HashMap<String, Secret>>,
    pub names: Mutex<NameMap>,
    pub is_disk_full: AtomicBool,
    questions: mpsc::UnboundedSender<Question>,
}

pub(crate) type Question = (Held, oneshot::Sender<bool>);

#[async_trait]
impl warren_gateway::Owner for Owner {
    async fn secret(&self, name: &str) -> Result<Secret, SecretError> {
        self.secrets.lock().get(name).cloned().ok_or(SecretError::NotFound)
    }

    async fn save_names(&self, names: NameMap) -> io::Result<()> {
        if self.is_disk_full.load(Ordering::SeqCst) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        *self.names.lock() = names;
        Ok(())
    }

    async fn ask(&self, held: Held, _: jiff::Timestamp) -> io::Result<bool> {
        let (sender, answer) = oneshot::channel();
        self.questions.send((held, sender)).unwrap();
        answer.await.map_err(io::Error::other)
    }
}

pub(crate) struct World {
    pub sites: Sites,
    pub gateway: Gateway,
    pub owner: Arc<Owner>,
    pub vm: Vm,
    pub network: Network,
    pub attachment: Option<Attachment>,
    questions: tokio::sync::Mutex<mpsc::UnboundedReceiver<Question>>,
}

impl World {
    async fn new() -> Self {
        let (site, host) = (sites::ADDRESS, HOST_ADDRESS);
        shell(&format!(
            "mount -t tmpfs -o mode=755 tmpfs /run
            echo {site} api.example.com other.example.com db.example.com wrong.example.net >/run/hosts
            mount --bind /run/hosts /etc/hosts
            resolver=$(readlink -m /etc/resolv.conf)
            case $resolver in /run/*) install -D /dev/null $resolver; esac
            echo nameserver {host} >/run/resolver
            mount --bind /run/resolver /etc/resolv.conf
            ip link set lo up
            ip address add {site} dev lo"
        ))
        .await;
        let (sites, vm) = (Sites::start().await, Vm::new("first").await);
        let ((questions, asked), (secrets, names, is_disk_full)) =
            (mpsc::unbounded_channel(), Default::default());
        let owner = Arc::new(Owner { secrets, names, is_disk_full, questions });
        let gateway = gateway(&sites, Authority::generate().unwrap(), None).await;
        fs::write("/run/gateway.pem", gateway.authority().certificate_pem()).unwrap();
        let network = gateway.network(owner.clone(), NameMap::default());
        let attachment = Some(vm.attach(&network).await);
        let world =
            Self { sites, gateway, owner, vm, network, attachment, questions: asked.into() };
        world.set_secret("token", TOKEN, None);
        world
    }

    /// Replaces the gateway with one that has only what a server would have stored.
    pub(crate) async fn restart(&mut self, proxy: Option<Proxy>) {
        self.attachment = None;
        let authority = Authority::from_pem(&self.gateway.authority().to_pem()).unwrap();
        self.gateway = gateway(&self.sites, authority, proxy).await;
        let names = self.owner.names.lock().clone();
        self.network = self.gateway.network(self.owner.clone(), names);
        self.attachment = Some(self.vm.attach(&self.network).await);
    }

    pub(crate) async fn set_policy(&self, policy: Value) {
        self.network.enforce(Rules::new(serde_json::from_value(policy).unwrap()).unwrap(), None);
        self.network.flush().await;
    }

    pub(crate) async fn question(&self) -> Question {
        self.questions.lock().await.recv().await.unwrap()
    }

    pub(crate) fn set_secret(&self, name: &str, value: &str, host: Option<&str>) {
        let hosts = host.map(|host| vec![host.parse().unwrap()]);
        self.owner
            .secrets
            .lock()
            .insert(name.into(), Secret { value: SecretValue::new(value), hosts });
    }

    /// Waits for the first decision with this reason.
    pub(crate) async fn logged(&self, reason: Reason) -> Decision {
        let mut cursor = 0;
        loop {
            let page = self.network.log().follow(cursor, 10).await;
            cursor = page.next;
            if let Some(found) = page.decisions.into_iter().find(|it| it.reason == reason) {
                return found;
            }
        }
    }

    pub(crate) async fn curl(&self, arguments: &str) -> String {
        self.vm.run(&format!("curl -sS {arguments}")).await
    }

    /// The status and the gateway's reason, as in "403 denied".
    pub(crate) async fn status(&self, arguments: &str) -> String {
        self.curl(&format!("-o /dev/null -w '%{{http_code}} %header{{warren-reason}}' {arguments}"))
            .await
    }
}

async fn gateway(sites: &Sites, authority: Authority, proxy: Option<Proxy>) -> Gateway {
    let (allow_internal, roots) =
        (vec![std::net::IpAddr::V4(sites::ADDRESS).into()], vec![sites.root.clone()]);
    let gateway = Gateway::new(Config { authority, allow_internal, proxy, roots });
    gateway.start(&["--exact", "world::worker", "--ignored", "--nocapture"]).await.unwrap();
    gateway
}

pub(crate) struct Vm {
    pub host_side: String,
    pub guest_side: String,
}

impl Vm {
    pub(crate) async fn new(name: &str) -> Self {
        shell(&format!(
            "ip netns add {name}; ip netns add {name}-guest
            ip -n {name} link add tap0 type veth peer name eth0 netns {name}-guest
            ip -n {name} address add {HOST_ADDRESS}/30 dev tap0
            ip -n {name} link set tap0 up
            ip -n {name}-guest address add {GUEST_ADDRESS}/30 dev eth0
            ip -n {name}-guest link set eth0 up
            ip -n {name}-guest link set lo up
            ip -n {name}-guest route add default via {HOST_ADDRESS}"
        ))
        .await;
        Self {
            host_side: format!("/run/netns/{name}"),
            guest_side: format!("/run/netns/{name}-guest"),
        }
    }

    pub(crate) async fn attach(&self, network: &Network) -> Attachment {
        network.attach(File::open(&self.host_side).unwrap().as_fd()).await.unwrap()
    }

    /// A shell in the guest, which trusts only the gateway's authority and has no hosts file.
    pub(crate) fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.guest_side)).args(["unshare", "--mount", "sh", "-c"]);
        command.arg(format!("mount --bind /dev/null /etc/hosts\nexec 2>&1\n{script}")).env_clear();
        command.envs(std::env::vars().filter(|(name, _)| name == "PATH" || name == "HOME"));
        for name in ["CURL_CA_BUNDLE", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PGSSLROOTCERT"] {
            command.env(name, "/run/gateway.pem");
        }
        command
    }

    pub(crate) async fn run(&self, script: &str) -> String {
        let output = self.command(script).output().await.unwrap();
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    pub(crate) async fn resolve(&self, name: &str) -> Option<Ipv4Addr> {
        let answer = self.run(&format!("getent ahostsv4 {name}")).await;
        answer.split_whitespace().next().map(|address| address.parse().unwrap())
    }

    pub(crate) async fn connect(&self, name: &str, port: u16) -> TcpStream {
        self.connect_to(self.resolve(name).await.unwrap(), port).await.unwrap()
    }

    pub(crate) async fn connect_to(&self, address: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        let stream =
            within(&self.guest_side, TcpSocket::new_v4)?.connect((address, port).into()).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

/// The test has a process namespace of its own, so there is no other.
pub(crate) fn worker_pid() -> i32 {
    let pids =
        fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let is_worker = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|it| it.contains("world::worker"))
    };
    pids.into_iter().find(is_worker).unwrap()
}

/// Makes a socket in another network namespace.
pub(crate) fn within<T: Send>(namespace: &str, make: impl FnOnce() -> T + Send) -> T {
    let enter = || {
        let namespace = File::open(namespace).unwrap();
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
        make()
    };
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

/// Reads up to and including `end`.
pub(crate) async fn read_through(stream: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(end.as_bytes()) {
        let byte = stream.read_u8().await;
        bytes.push(byte.unwrap_or_else(|error| panic!("{error} after {}", bytes.escape_ascii())));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

pub(crate) async fn assert_reset(stream: &mut TcpStream) {
    let mut rest = Vec::new();
    let outcome = stream.read_to_end(&mut rest).await.map_err(|error| error.kind());
    assert_eq!(
        (outcome, &*String::from_utf8_lossy(&rest)),
        (Err(io::ErrorKind::ConnectionReset), "")
    );
}
