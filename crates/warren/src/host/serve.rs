//! `warren serve`: the server's start and its stop.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, IntoRawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};
use warren_api::{Listeners, Settings, Tls};
use warren_cluster::Member;
use warren_control::{Control, DataDir, Role};
use warren_gateway::IpNet;
use warren_model::limits::EVENT_RETENTION_DAYS;
use warren_model::{Vmm, word};
use warren_node::VmmChoice;
use warren_node_api::Progress;

use super::config::{Config, EMULATION_WARNING};
use super::detached::{self, Report};
use super::server_info::ServerInfo;
use super::stops::Stops;
use super::{cluster, log, node, sudo, traces};

const DEFAULT_PORT: u16 = 7420;
const RESERVE_INTERVAL: Duration = Duration::from_millis(500);
const PORT_WAIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// Where the API listens; port 0 picks a free one [default: 127.0.0.1:7420]
    #[arg(long, env = "WARREN_LISTEN", value_name = "ADDR")]
    listen: Option<String>,
    /// A listener of its own for commands' output
    #[arg(long, env = "WARREN_DATA_LISTEN", value_name = "ADDR")]
    data_listen: Option<String>,
    /// The URL by which clients reach the API, if that is through a proxy
    #[arg(long, env = "WARREN_PUBLIC_URL", value_name = "URL", value_parser = base_url)]
    public_url: Option<String>,
    /// The URL by which clients reach --data-listen, if that is through a proxy
    #[arg(long, env = "WARREN_DATA_URL", value_name = "URL", value_parser = base_url)]
    data_url: Option<String>,
    /// Exposed ports are served at PORT-ID.NAME [default: localhost]
    #[arg(long, env = "WARREN_DOMAIN", value_name = "NAME")]
    domain: Option<String>,
    /// Internal addresses that sandboxes' policies may reach all the same
    #[arg(long, env = "WARREN_ALLOW_INTERNAL", value_name = "CIDR", value_parser = range)]
    #[arg(num_args = 1.., value_delimiter = ',')]
    allow_internal: Vec<IpNet>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, env = "WARREN_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, env = "WARREN_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback even on QEMU, whose emulator is not a security boundary
    #[arg(long, env = "WARREN_ALLOW_EMULATION_BEYOND_LOOPBACK", value_parser = BoolishValueParser::new())]
    allow_emulation_beyond_loopback: bool,
    /// How long events are kept
    #[arg(long, env = "WARREN_EVENT_RETENTION_DAYS", value_name = "DAYS")]
    #[arg(default_value_t = EVENT_RETENTION_DAYS, value_parser = clap::value_parser!(u32).range(1..=3650))]
    event_retention_days: u32,
    #[command(flatten)]
    host: super::Options,
    #[command(flatten)]
    log: log::Options,
    #[command(flatten)]
    cluster: cluster::Options,
    /// Started in the background by another command.
    #[arg(long, hide = true)]
    detached: bool,
}

fn base_url(text: &str) -> Result<String> {
    Ok(warren_client::parse_url(text)?.as_str().trim_end_matches('/').to_owned())
}

fn range(text: &str) -> Result<IpNet> {
    let single = |_| text.parse::<IpAddr>().map(IpNet::from);
    text.parse().or_else(single).ok().context("give an address or a range, like 10.0.0.0/24")
}

impl Serve {
    pub(crate) fn prepare_process(&self) -> Result<()> {
        ensure!(
            self.cluster.role()? == Role::Control || sudo::is_root(),
            "the server needs root, to jail its VMs; run `sudo warren serve`"
        );
        if self.detached {
            detached::detach()?;
        }
        // Each VM and each stream takes a few descriptors.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
            .context("cannot raise the limit on open files")
    }

    pub(crate) async fn run(self, data_dir: DataDir) -> Result<()> {
        if !self.detached {
            self.log.start(io::stderr());
            return self.serve(&data_dir).await;
        }
        self.log.start(log::Bounded::for_server(&data_dir)?);
        self.serve(&data_dir).await.inspect_err(|error| Report::Failed(format!("{error:#}")).send())
    }

    async fn serve(&self, data_dir: &DataDir) -> Result<()> {
        if let Some(other) = ServerInfo::live(data_dir) {
            bail!(
                "another server is using {} (process {}); stop it first",
                data_dir.path().display(),
                other.pid
            );
        }
        keep_reserve(data_dir.clone());
        let _exporting = traces::start()?;
        // Setting up may take minutes, so whatever else can fail comes first.
        let config = Config {
            allow_internal: self.allow_internal.clone(),
            ..self.host.config(data_dir.clone())?
        };
        let detached = self.detached;
        let progress = Arc::new(move |step: &str| {
            info!("{step}");
            if detached {
                Report::Step(step.to_owned()).send();
            }
        });
        let role = self.cluster.role()?;
        if role == Role::Node {
            return self.serve_as_node(config, progress).await;
        }
        let settings = self.settings()?;
        let listeners = self.bind().await?;
        std::env::set_current_dir("/")?;
        let control = if role == Role::Control {
            let config = self.cluster.replica(config)?;
            Control::open_replica(config, listen(&self.cluster.listen_address()).await?).await?
        } else {
            let all = || [&listeners.api].into_iter().chain(&listeners.data);
            if matches!(config.vmm, VmmChoice::Qemu) {
                self.check_emulation(all())?;
            }
            let control = config.start_standalone(progress).await?;
            self.warn_of_emulation(control.fleet.vmm(), all())?;
            control
        };
        control.events.keep_for(self.event_retention_days);
        self.serve_until_stopped(control, listeners, settings, data_dir).await
    }

    async fn serve_as_node(&self, config: Config, progress: Progress) -> Result<()> {
        let listener = listen(&self.cluster.listen_address()).await?;
        if matches!(config.vmm, VmmChoice::Qemu) {
            self.check_emulation([&listener])?;
        }
        let (data_dir, first_directory) = (config.data_dir.clone(), std::env::current_dir()?);
        let _lock = data_dir.lock()?;
        let config = self.cluster.member(config)?;
        std::env::set_current_dir("/")?;
        let member =
            Member::open(config, |authority| data_dir.belong_to(authority), progress).await?;
        self.warn_of_emulation(member.vmm(), [&listener])?;
        node::serve(member, listener, &data_dir, &first_directory).await
    }

    async fn serve_until_stopped(
        &self,
        control: Arc<Control>,
        listeners: Listeners,
        settings: Settings,
        data_dir: &DataDir,
    ) -> Result<()> {
        let mut stops = Stops::listen(data_dir)?;

        // Leak a descriptor: local clients trust the port for as long as this process lives.
        let _ = listeners.api.as_fd().try_clone_to_owned()?.into_raw_fd();
        let address = listeners.api.local_addr()?;
        let server =
            ServerInfo::of_this_process(local_url(address, &settings), control.fleet.vmm())?;
        let stop = CancellationToken::new();
        let mut api =
            tokio::spawn(warren_api::serve(control.clone(), listeners, settings, stop.clone()));
        server.publish(data_dir)?;
        info!(%address, url = %server.url, vmm = %word(&server.vmm), version = %env!("CARGO_PKG_VERSION"), "listening");
        if self.detached {
            Report::Ready(server).send();
        }

        let pause_all = async {
            stops.orderly().await;
            info!("stopping");
            control.shut_down().await
        };
        let paused = tokio::select! {
            paused = pause_all => paused,
            ended = &mut api => {
                ServerInfo::remove(data_dir);
                return Err(ended?.err().unwrap_or_else(|| anyhow!("no cause given")).context("the API stopped"));
            }
        };
        stop.cancel();
        let stopped = api.await;
        match &paused {
            Ok(()) => info!("stopped"),
            Err(cause) => error!(%cause, "stopped, but a sandbox could not be paused"),
        }
        paused.context("a sandbox could not be paused, and is still running")?;
        stopped?
    }

    fn settings(&self) -> Result<Settings> {
        let files = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        let tls = files.map(|(cert, key)| Tls::load(cert, key)).transpose()?;
        Ok(Settings {
            public_url: self.public_url.clone(),
            data_url: self.data_url.clone(),
            domain: self.domain.clone(),
            tls,
        })
    }

    async fn bind(&self) -> Result<Listeners> {
        let api = match &self.listen {
            Some(address) => listen(address).await?,
            None => match TcpListener::bind((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).await {
                // Clients find a detached server through `server.json`, so any port will do.
                Err(error) if error.kind() == ErrorKind::AddrInUse && self.detached => {
                    listen("127.0.0.1:0").await?
                }
                bound => bound.with_context(|| {
                    format!("cannot listen on port {DEFAULT_PORT}; choose another with --listen")
                })?,
            },
        };
        let data = match &self.data_listen {
            Some(address) => Some(listen(address).await?),
            None => None,
        };
        Ok(Listeners { api, data })
    }

    fn warn_of_emulation<'a>(
        &self,
        vmm: Vmm,
        listeners: impl IntoIterator<Item = &'a TcpListener>,
    ) -> Result<()> {
        if vmm == Vmm::Qemu {
            self.check_emulation(listeners)?;
            warn!("{EMULATION_WARNING}");
        }
        Ok(())
    }

    fn check_emulation<'a>(
        &self,
        listeners: impl IntoIterator<Item = &'a TcpListener>,
    ) -> Result<()> {
        for listener in listeners {
            let address = listener.local_addr()?;
            ensure!(
                address.ip().to_canonical().is_loopback() || self.allow_emulation_beyond_loopback,
                "{EMULATION_WARNING}. To listen on {address} all the same, add --allow-emulation-beyond-loopback"
            );
        }
        Ok(())
    }
}

/// Maintains the reserve file, whose space is released when the disk is full. The first check is
/// synchronous, since the server may not be able to start before it.
fn keep_reserve(data_dir: DataDir) {
    // Ignore errors: whatever needs the space will report a full disk.
    let tend = move || drop(data_dir.tend_reserve());
    tend();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(RESERVE_INTERVAL);
            tend();
        }
    });
}

/// A server that was just killed may have a child between fork and exec, still holding its port.
async fn listen(address: &str) -> Result<TcpListener> {
    let deadline = Instant::now() + PORT_WAIT;
    loop {
        match TcpListener::bind(address).await {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
            bound => return bound.with_context(|| format!("cannot listen on {address}")),
        }
    }
}

/// How a client on this machine reaches a listener.
fn local_url(mut address: SocketAddr, settings: &Settings) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("{}://{address}", if settings.tls.is_some() { "https" } else { "http" })
}
