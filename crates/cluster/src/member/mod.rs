//! A node in a cluster: how it joins, keeps its lease, and leaves.
//!
//! The node accepts calls and runs VMs only while it has a lease. It times the lease from before
//! its heartbeat, and control from after it, so its VMs are frozen before they can be replaced.

mod addresses;
mod answers;
mod cache;
mod control;
mod downloads;
mod handles;
mod partial;
mod replication;

use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, bail};
use backon::{ConstantBuilder, Retryable};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep, sleep_until};
use warren_gateway::{Authority, Gateway, IpNet, host_addresses};
use warren_model::{Code, Result, Vmm};
use warren_node::{Host, HostConfig, Local};
use warren_node_api::{LocalNode, Progress, Report, Request, Unsettled};

use self::control::ControlClient;
use self::downloads::Downloads;
use self::handles::Handles;
use self::replication::Replication;
use crate::{Bucket, ControlCall, Credentials, Link, Settings, resolve};

const BEATS_PER_LEASE: u32 = 6;
/// The rest of the lease is the margin for a slow freeze, and for clock drift.
const BEATS_UNTIL_FROZEN: u32 = 4;
/// How often VMs are frozen again, to catch launches that were under way.
const FREEZE_INTERVAL: Duration = Duration::from_millis(250);
const JOIN_INTERVAL: Duration = Duration::from_secs(1);

pub struct MemberConfig {
    pub host: HostConfig,
    /// The addresses of control's cluster listeners.
    pub control: Vec<String>,
    pub link: Link,
    pub credentials: Credentials,
    /// The address at which control reaches this node, if not the one that the node connects from.
    pub advertise: Option<String>,
    pub allow_internal: Vec<IpNet>,
    pub memory_capacity_mib: Option<u64>,
    /// The cache's budget, for checkpoints that are replicated and not in use.
    pub cache_mib: Option<u64>,
}

/// Why a member stopped by itself.
pub enum ExitReason {
    /// Control declared the node lost, so its sandboxes may be elsewhere by now. The process must
    /// restart, which ends their VMs as it would after a crash.
    Lost,
}

pub struct Member {
    local: Arc<Local>,
    control: Arc<ControlClient>,
    replication: Arc<Replication>,
    handles: Handles,
    gateway: Gateway,
    /// The addresses at which control reaches this node, which need not be on any interface.
    advertised: OnceLock<Vec<IpAddr>>,
    lease: Duration,
    /// When VMs freeze unless the lease is renewed. `None` until the node has joined and
    /// reconciled.
    frozen_from: Mutex<Option<Instant>>,
    leaving: AtomicBool,
    link: Link,
    advertise: Option<String>,
    cache_mib: Option<u64>,
}

impl Member {
    /// Waits for control, and readies the host. `admit` may refuse the cluster, by its CA
    /// certificate.
    pub async fn open(
        config: MemberConfig,
        admit: impl FnOnce(&Authority) -> anyhow::Result<()>,
        progress: Progress,
    ) -> anyhow::Result<Arc<Self>> {
        let control =
            Arc::new(ControlClient::new(&config.link, &config.control, config.credentials));
        let settings: Settings = keep_asking(|| control.ask(ControlCall::Settings)).await?;
        let authority = Authority::from_pem(&settings.authority)?;
        admit(&authority)?;
        let host = Host::open(config.host, &authority, progress).await?;
        let gateway =
            Gateway::new(warren_gateway::Config::from_env(authority, config.allow_internal)?);
        let bucket = Bucket::open(&settings.object_store, settings.objects_key)?;
        let (bucket, store) = (Arc::new(bucket), host.store());
        host.fetch_from(Arc::new(Downloads::new(control.clone(), bucket.clone(), store.clone())))?;
        let replication = Arc::new(Replication::new(control.clone(), bucket, store.clone()));
        let capacity_mib = Local::capacity_mib(&host, config.memory_capacity_mib);
        Ok(Arc::new(Self {
            local: Local::start(host, control.clone(), gateway.clone(), capacity_mib).await?,
            gateway,
            advertised: OnceLock::new(),
            control,
            replication,
            handles: Handles::default(),
            lease: settings.lease,
            frozen_from: Mutex::default(),
            leaving: AtomicBool::new(false),
            link: config.link,
            advertise: config.advertise,
            cache_mib: config.cache_mib,
        }))
    }

    pub fn vmm(&self) -> Vmm {
        self.local.host.vmm()
    }

    /// Joins, calls `joined`, and serves for as long as it is a member.
    pub async fn run(
        self: Arc<Self>,
        listener: TcpListener,
        joined: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<ExitReason> {
        self.local.host.freeze();
        let address = match self.advertise.clone() {
            Some(address) => address,
            None => {
                let mut address = listener.local_addr()?;
                if address.ip().is_unspecified() {
                    address.set_ip(keep_asking(|| self.control.own_address()).await?);
                }
                address.to_string()
            }
        };
        let advertised = resolve(&address).await;
        self.advertised.get_or_init(|| advertised);
        let (asked, unsettled): (_, Unsettled) = keep_asking(|| async {
            let (address, report) = (address.clone(), self.report());
            let join = ControlCall::Join { address, lease: self.lease, report };
            Ok((Instant::now(), self.control.ask(join).await?))
        })
        .await?;

        let working = async {
            let mut addresses = Default::default();
            self.learn_addresses(&mut addresses).await;
            let reconciled = self.local.node.reconcile(unsettled).await;
            *self.frozen_from.lock() = Some(asked + self.beat_interval() * BEATS_UNTIL_FROZEN);
            joined()?;
            let member = self.clone();
            let answer = move |call, channel| member.clone().answer(call, channel);
            let collecting = async {
                reconciled.await;
                self.keep_cache_bounded().await;
            };
            let (serving, replicating) =
                (self.link.serve(listener, answer), self.replication.run());
            let learning = self.keep_learning_addresses(addresses);
            tokio::join!(
                self.fence(),
                self.keep_probing(),
                serving,
                replicating,
                collecting,
                learning
            );
            bail!("the node stopped serving")
        };
        tokio::select! {
            failed = working => failed,
            () = self.renew_until_lost() => {
                self.local.host.freeze();
                Ok(ExitReason::Lost)
            }
        }
    }

    /// Evicts every sandbox, with its memory, and returns once every checkpoint is replicated. It
    /// waits out any outage, since stopping early would lose work. [`Member::run`] must keep
    /// running.
    pub async fn leave(&self) -> anyhow::Result<()> {
        self.leaving.store(true, Relaxed);
        let (node, host) = (&self.local.node, &self.local.host);
        if self.frozen_from.lock().is_none() || (!self.has_lease() && host.vm_count() == 0) {
            return Ok(());
        }
        // If this fails, the next heartbeat tells control.
        let _ = self.beat().await;
        let paused = loop {
            while !self.has_lease() {
                sleep(FREEZE_INTERVAL).await;
            }
            let paused = node.pause_all(Request::Evict).await;
            // A VM that was frozen meanwhile could not be captured.
            if paused.is_ok() || self.has_lease() {
                break paused;
            }
        };
        self.local.close().await;
        self.replication.finish().await;
        paused
            .inspect_err(|_| host.freeze())
            .context("a sandbox could not be paused, and is frozen")
    }

    fn report(&self) -> Report {
        let mut addresses = host_addresses().unwrap_or_default();
        addresses.extend(self.advertised.get().into_iter().flatten());
        let object_store_fails = !self.replication.bucket.is_sound();
        Report { object_store_fails, addresses, ..self.local.report() }
    }

    /// Probes a failed object store, and tells control as soon as it works. Never returns.
    async fn keep_probing(&self) {
        loop {
            if !self.replication.bucket.is_sound() && self.replication.bucket.probe().await.is_ok()
            {
                let _ = self.beat().await;
            }
            sleep(self.beat_interval()).await;
        }
    }

    fn beat_interval(&self) -> Duration {
        self.lease / BEATS_PER_LEASE
    }

    fn has_lease(&self) -> bool {
        self.frozen_from.lock().is_some_and(|from| Instant::now() < from)
    }

    async fn beat(&self) -> Result<()> {
        let asked = Instant::now();
        let beat = ControlCall::Beat { report: self.report(), leaving: self.leaving.load(Relaxed) };
        if self.control.ask_within(self.beat_interval(), beat).await? {
            self.control.new_checkpoints.notify_one();
        }
        if let Some(from) = &mut *self.frozen_from.lock() {
            *from = (asked + self.beat_interval() * BEATS_UNTIL_FROZEN).max(*from);
        }
        Ok(())
    }

    async fn renew_until_lost(&self) {
        loop {
            let next = match self.beat().await {
                Ok(()) => self.beat_interval(),
                Err(error) if error.code == Code::Forbidden => return,
                Err(error) => {
                    tracing::warn!(%error, "cannot renew the lease");
                    self.beat_interval() / 4
                }
            };
            sleep(next).await;
        }
    }

    /// Keeps VMs frozen whenever there is no lease.
    async fn fence(&self) {
        loop {
            while !self.has_lease() {
                self.local.host.freeze();
                sleep(FREEZE_INTERVAL).await;
            }
            self.local.host.thaw();
            tracing::info!("the node has a lease, so its VMs run");
            while self.has_lease() {
                let frozen_from = *self.frozen_from.lock();
                sleep_until(frozen_from.unwrap_or_else(Instant::now)).await;
            }
            tracing::warn!("the lease is about to end, so every VM is frozen until it is renewed");
        }
    }
}

/// Control may start after its nodes, or be down for a while.
async fn keep_asking<T, Asking: Future<Output = Result<T>>>(
    ask: impl Fn() -> Asking,
) -> anyhow::Result<T> {
    ask.retry(ConstantBuilder::new().with_delay(JOIN_INTERVAL).without_max_times())
        .when(|error| error.code.retryable())
        .notify(|error, _| tracing::warn!(%error, "cannot join yet"))
        .await
        .context("cannot join the cluster")
}
