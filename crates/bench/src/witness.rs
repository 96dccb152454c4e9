//! The host's end of `witness.py`, a guest workload that is timed over the tap by the host's clock.
//!
//! The workload sends `!` on a new connection and after each command. `c` rewrites its whole heap,
//! `r` reads every page of it, and `t` makes it send a `.` every 2 ms until the next command.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use warren_vmm::Network;

use crate::api::TIMEOUT;
use crate::server::Server;

const PROGRAM: &str = include_str!("witness.py");
const PORT: u16 = 7000;
const POLL: Duration = Duration::from_millis(100);

pub(crate) struct Witness(BufReader<TcpStream>);

impl Witness {
    /// Starts the workload in the sandbox, and returns once it has filled its heap.
    pub(crate) async fn start(server: &Server, sandbox: &str, heap_mib: u32) -> Result<Self> {
        let argv = ["python3", "-c", PROGRAM, &PORT.to_string(), &heap_mib.to_string()];
        server.api.start_command(sandbox, &argv).await?;
        let network = Network::of_process(server.vm_of(sandbox)?.pid)?;
        let listening = async {
            loop {
                match Self::connect(&network).await {
                    Ok(witness) => return witness,
                    Err(_) => sleep(POLL).await,
                }
            }
        };
        timeout(TIMEOUT, listening).await.context("the workload did not start")
    }

    /// Returns once the workload has answered, so it waits while the VM is stopped or frozen.
    pub(crate) async fn connect(network: &Network) -> Result<Self> {
        let mut witness = Self(BufReader::new(network.connect(PORT).await?));
        witness.acknowledgement().await.map(|()| witness)
    }

    pub(crate) async fn change_heap(&mut self) -> Result<()> {
        self.0.write_all(b"c").await?;
        self.acknowledgement().await
    }

    pub(crate) async fn read_heap(&mut self) -> Result<()> {
        self.0.write_all(b"r").await?;
        self.acknowledgement().await
    }

    /// The longest that the workload is silent while `work` is done.
    pub(crate) async fn longest_stall(
        &mut self,
        work: impl Future<Output = Result<()>>,
    ) -> Result<Duration> {
        self.0.write_all(b"t").await?;
        self.next_byte().await?;
        let (mut work, mut done) = (pin!(work), false);
        let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
        loop {
            tokio::select! {
                outcome = &mut work, if !done => done = outcome.map(|()| true)?,
                tick = self.next_byte() => {
                    tick?;
                    (longest, last) = (longest.max(last.elapsed()), Instant::now());
                    if done {
                        break;
                    }
                }
            }
        }
        self.0.write_all(b"s").await?;
        self.acknowledgement().await.map(|()| longest)
    }

    async fn acknowledgement(&mut self) -> Result<()> {
        while self.next_byte().await? != b'!' {}
        Ok(())
    }

    async fn next_byte(&mut self) -> Result<u8> {
        let byte = timeout(TIMEOUT, self.0.read_u8()).await.context("the workload is silent")?;
        byte.context("the workload hung up")
    }
}
