//! Accepts the host's connections, and gives each request to the module that serves it.

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use warren_files::connection::Connection;
use warren_files::failure::{Context, Result, failure};
use warren_files::files;
use warren_protocol::{
    AGENT_PORT, FailureKind, GUEST_ADDRESS, HOST_ADDRESS, Purpose, Reply, Request, Status, Wake,
};

use crate::cgroup::Cgroup;
use crate::commands::Commands;
use crate::hold::Scheduler;
use crate::machine::Machine;
use crate::volumes::Volumes;
use crate::workload::Workload;
use crate::{
    boot, identity, log, login, mounts, network, relay, spawn_thread, tolerate, trim, trust,
};

/// Above this many connections, only control requests are served: see [`is_control_request`].
const MAX_ORDINARY_CONNECTIONS: usize = 1024;
const MAX_CONNECTIONS: usize = MAX_ORDINARY_CONNECTIONS + 256;

pub(crate) fn listen() -> Result<TcpListener> {
    let listener = TcpListener::bind((GUEST_ADDRESS, AGENT_PORT)).context("the agent's port")?;
    rustix::net::listen(&listener, MAX_CONNECTIONS as i32).context("the agent's backlog")?;
    // Accepted sockets inherit this.
    rustix::net::sockopt::set_tcp_nodelay(&listener, true).context("the agent's port")?;
    Ok(listener)
}

pub(crate) struct Server {
    machine: Arc<Machine>,
    scheduler: Arc<Scheduler>,
    workload: Arc<Workload>,
    commands: Arc<Commands>,
    /// Warm-up commands, in their own cgroup, `warmup_workload`, which runs while the workload is frozen.
    warmup_commands: Arc<Commands>,
    warmup_workload: Arc<Workload>,
    watchers: files::Watchers,
    listings: files::Listings,
    volumes: Volumes,
    /// The open connections, numbered in order of arrival.
    connections: Mutex<BTreeMap<u64, Arc<Connection>>>,
    /// The number of the newest connection that asked for a thaw.
    last_thaw: Mutex<u64>,
}

/// Removes a connection from the table when its thread ends, even by a panic.
struct ConnectionGuard {
    server: Arc<Server>,
    number: u64,
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.server.connections.lock().remove(&self.number);
    }
}

impl Server {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let machine = Machine::open()?;
        let Status { memory_total_bytes: total, memory_used_bytes: used, .. } = machine.status()?;
        let root_cgroup = Cgroup::root().context("the root cgroup")?;
        let workload = Arc::new(Workload::new(&root_cgroup, "workload", total - used)?);
        let warmup_workload = Arc::new(Workload::new(&root_cgroup, "rehearsals", total - used)?);
        let warmup_commands = Commands::new(warmup_workload.clone(), machine.clone());
        let commands = Commands::new(workload.clone(), machine.clone());
        let (watchers, listings, volumes, connections, last_thaw) = Default::default();
        Ok(Arc::new(Self {
            machine,
            scheduler: Scheduler::open().context("the scheduler's settings")?,
            workload,
            commands,
            warmup_commands,
            warmup_workload,
            watchers,
            listings,
            volumes,
            connections,
            last_thaw,
        }))
    }

    pub(crate) fn serve(self: Arc<Self>, listener: &TcpListener) {
        for number in 0.. {
            match listener.accept() {
                Ok((socket, peer)) if peer.ip() == HOST_ADDRESS => {
                    self.spawn_handler(number, socket)
                }
                Ok(_) => {}
                Err(error) => {
                    // The guest is short of memory or descriptors, which takes a moment to pass.
                    log(format_args!("accepting a connection: {error}"));
                    thread::sleep(Duration::from_millis(100));
                }
            }
        }
    }

    fn spawn_handler(self: &Arc<Self>, number: u64, socket: TcpStream) {
        let connection = Arc::new(Connection::new(socket));
        let mut connections = self.connections.lock();
        if connections.len() >= MAX_CONNECTIONS {
            return;
        }
        connections.insert(number, connection.clone());
        let crowded = connections.len() > MAX_ORDINARY_CONNECTIONS;
        drop(connections);

        let spawn_handler = ConnectionGuard { server: self.clone(), number };
        tolerate(spawn_thread(move || match connection.request() {
            Ok(request) if crowded && !is_control_request(&request) => {
                let message = format!("the sandbox has {MAX_ORDINARY_CONNECTIONS} requests open");
                // `Ready` was not sent, so there is no data to drain before closing.
                let refusal = failure(FailureKind::TooManyCommands, message);
                let _ = connection.reply(&Reply::Failed(refusal));
            }
            request => request
                .and_then(|request| {
                    spawn_handler.server.answer(spawn_handler.number, &connection, request)
                })
                .unwrap_or_else(|failure| connection.fail(failure)),
        }));
    }

    fn answer(&self, number: u64, host: &Connection, request: Request) -> Result<()> {
        let commands = &self.commands;
        let done = |()| Reply::Done;
        let must_be_durable = changes_files(&request);
        let reply = match request {
            Request::Status => self.status().map(Reply::Status),
            Request::Activity { flush } => Ok(Reply::Activity(commands.activity(flush))),
            Request::Freeze { limit_ms, unnoticed } => {
                let freeze = if unnoticed { Self::hold } else { Self::freeze };
                freeze(self, number, Duration::from_millis(limit_ms)).map(done)
            }
            Request::Thaw { unix_nanos } => {
                self.machine.set_clock(unix_nanos).and(self.thaw(number)).map(done)
            }
            Request::Wake(wake) => return self.wake(number, host, &wake),
            Request::Rehearse(spec) => return self.warmup_commands.rehearse(host, spec, false),
            Request::RehearseConfined(spec) => {
                return self.warmup_commands.rehearse(host, spec, true);
            }
            Request::Trim => return trim::offer_free_space(host, &self.machine),
            Request::Trust { certificate, known_host } => {
                // The host sends `Trust` after each boot, unless it only reads the disk.
                trust::install(&certificate);
                known_host.iter().for_each(|line| tolerate(trust::add_known_host(line)));
                tolerate(login::keep_path());
                boot::make_links();
                Ok(Reply::Done)
            }

            Request::Start { spec, follow } => return commands.start(host, spec, follow),
            Request::Attach { id, offset } => return commands.find(&id)?.attach(host, offset),
            Request::Commands => return commands.list(host),
            Request::Command { id } => Ok(Reply::Command(commands.find(&id)?.info())),
            Request::Outcome { id } => commands.outcome(host, &id),
            Request::Process { pid } => commands.find_running(pid).map(Reply::Command),
            Request::Stdin { id, close } => commands.find(&id)?.feed(host, close).map(done),
            Request::Signal { id, signal } => commands.find(&id)?.signal(signal).map(done),
            Request::Resize { id, size } => commands.find(&id)?.resize(size).map(done),

            Request::Read { file, offset, length } => {
                return files::read(host, &file, offset, length);
            }
            Request::Write { file, mode } => files::write(host, &file, mode).map(Reply::Entry),
            Request::Replace { file, mode, sha256 } => {
                files::replace(host, &file, mode, sha256).map(Reply::Entry)
            }
            Request::Overwrite { file, attributes } => {
                files::overwrite(host, &file, &attributes).map(Reply::Entry)
            }
            Request::Describe { file, depth } => return files::describe_fully(host, &file, depth),
            Request::Watch(watch) => return files::follow(host, &watch),
            Request::AddWatcher { id, watch } => self.watchers.add(id, &watch).map(done),
            Request::Changes { id } => return self.watchers.report(host, &id),
            Request::RemoveWatcher { id } => self.watchers.remove(&id).map(done),
            Request::Stat { file } => files::stat(&file).map(Reply::Entry),
            Request::List { directory, after, limit } => {
                return files::list(host, &self.listings, &directory, after.as_deref(), limit);
            }
            Request::Walk { root } => return files::walk(host, &root),
            Request::MakeDirectory { directory } => {
                files::make_directory(&directory).map(Reply::Entry)
            }
            Request::SetMode { file, mode } => files::set_mode(&file, mode).map(Reply::Entry),
            Request::Move { from, to } => files::rename(&from, &to).map(Reply::Entry),
            Request::Remove { file, recursive } => files::remove(&file, recursive).map(done),
            Request::Pack { directory } => return files::pack(host, &directory),
            Request::Unpack { directory } => files::unpack(host, &directory).map(Reply::Entry),
            Request::Import { placement } => files::import(host, &placement).map(Reply::Entry),
            Request::Export { path } => {
                return mounts::detach_all().and_then(|()| files::export(host, &path));
            }
            Request::Mount { mounts } => mounts::mount_all(&mounts).map(done),
            Request::Unmount => mounts::unmount_all().map(done),

            Request::Connect { port } => return relay::connect(host, port),
        };
        let reply = reply?;
        if must_be_durable {
            self.machine.flush_now()?;
        }
        host.reply(&reply)
    }

    fn status(&self) -> Result<Status> {
        Ok(Status {
            running_commands: self.commands.busy() as u32,
            unattended_terminals: self.commands.unattended_terminals() as u32,
            workload_cpu_micros: self.workload.cpu_micros(),
            ..self.machine.status()?
        })
    }

    fn freeze(&self, number: u64, limit: Duration) -> Result<()> {
        let began = Instant::now();
        // Flush before freezing, so that the frozen workload waits only for its latest writes.
        let early = self.machine.flush(limit / 2);
        self.unless_thawed_since(number, || self.workload.freeze())?;
        self.workload.wait_until_frozen(began.checked_add(limit))?;
        let volumes = self.volumes.flush(limit.saturating_sub(began.elapsed()));
        self.machine.flush(limit.saturating_sub(began.elapsed())).and(volumes)?;
        // The kernel reports a failed write only once, so the early flush's error must count.
        early.or_else(|why| if why.kind == FailureKind::TimedOut { Ok(()) } else { Err(why) })
    }

    fn hold(&self, number: u64, limit: Duration) -> Result<()> {
        let flushed = self.machine.flush(limit);
        self.unless_thawed_since(number, || self.workload.hold(&self.scheduler)).and(flushed)
    }

    fn unless_thawed_since(&self, number: u64, stop: impl FnOnce() -> Result<()>) -> Result<()> {
        let last_thaw = self.last_thaw.lock();
        // The request is stale: its sender has died or given up, and would never thaw the workload.
        if number < *last_thaw {
            return Err(failure(FailureKind::TimedOut, "a later request has thawed the workload"));
        }
        stop().inspect(|()| self.machine.changes.note_stop())
    }

    fn thaw(&self, number: u64) -> Result<()> {
        let mut last_thaw = self.last_thaw.lock();
        *last_thaw = number.max(*last_thaw);
        self.workload.thaw()
    }

    fn wake(&self, number: u64, host: &Connection, wake: &Wake) -> Result<()> {
        self.machine.set_clock(wake.unix_nanos)?;
        self.machine.reseed(wake.entropy)?;
        identity::set_host_name(wake)?;
        match wake.purpose {
            // A hold would also stop the kernel's threads, which NFS needs.
            Purpose::Run | Purpose::Claim if self.volumes.any() || !wake.volumes.is_empty() => {
                self.workload.freeze()?;
            }
            Purpose::Run | Purpose::Claim => self.workload.begin_waking(),
            Purpose::Standby => self.workload.hold(&self.scheduler)?,
            Purpose::Inspect => self.workload.freeze()?,
        }
        for (_, earlier) in self.connections.lock().range(..number) {
            earlier.cancel();
        }
        if wake.purpose != Purpose::Claim {
            tolerate(network::reset_outside_connections().context("resetting connections"));
        }
        identity::write_files(wake);
        match wake.purpose {
            Purpose::Run | Purpose::Claim => self.volumes.reconcile(&wake.volumes)?,
            Purpose::Inspect => self.volumes.detach_all(),
            Purpose::Standby => {}
        }
        // Any launch of the checkpoint writes those again, so they are no change to it.
        self.machine.changes.note_stop();
        match wake.purpose {
            Purpose::Run | Purpose::Claim => {
                // The reply goes first, or it would wait for the workload's turn on the CPU. The
                // lock keeps the host's next freeze behind this thaw.
                let mut last_thaw = self.last_thaw.lock();
                *last_thaw = number.max(*last_thaw);
                let replied = host.reply(&Reply::Done);
                return self.workload.thaw().and(replied);
            }
            // Warm up the freeze and thaw paths too.
            Purpose::Standby => self.warmup_workload.freeze().and(self.warmup_workload.thaw())?,
            Purpose::Inspect => {}
        }
        host.reply(&Reply::Done)
    }
}

fn changes_files(request: &Request) -> bool {
    use Request::*;
    matches!(
        request,
        Write { .. }
            | Replace { .. }
            | Overwrite { .. }
            | MakeDirectory { .. }
            | SetMode { .. }
            | Move { .. }
            | Remove { .. }
            | Unpack { .. }
    )
}

fn is_control_request(request: &Request) -> bool {
    use Request::*;
    matches!(
        request,
        Status | Activity { .. } | Freeze { .. } | Thaw { .. } | Wake(_) | Signal { .. }
    )
}
