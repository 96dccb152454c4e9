//! This host's way to volumes: for a VM, and for the API.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use warren_model::{Code, Error, Outside, ProjectId, Result, Size, Volume};
use warren_node_api::{
    Agent, AgentConnector, CommandDefaults, ConnectionPurpose, Counters, Guest, GuestEndpoint,
    MountedVolume, Stream,
};
use warren_protocol::VOLUMES_PORT;
use warren_volume::{Access, Serving, Volumes};

use crate::errors::blocking;

/// Each has a process. Further ones wait.
const REQUESTS_PER_PROJECT: usize = 64;

pub(crate) struct HostVolumes {
    /// `None` on a node that was given no folder.
    folder: Option<Volumes>,
    requests: Mutex<HashMap<ProjectId, Weak<Semaphore>>>,
}

fn failed(error: io::Error) -> Error {
    tracing::error!(%error, "a volume cannot be reached");
    let code = if error.kind() == io::ErrorKind::StorageFull {
        Code::HostDiskFull
    } else {
        Code::StorageUnavailable
    };
    code.because(format!("the host cannot use the volume's folder: {error}"))
}

impl HostVolumes {
    pub(super) fn new(folder: Option<PathBuf>) -> Self {
        Self { folder: folder.map(Volumes), requests: Mutex::default() }
    }

    fn folder(&self) -> Result<Volumes> {
        self.folder.clone().ok_or_else(|| {
            Code::InvalidRequest.because(
                "in a cluster, volumes need a file system that all nodes share; give each node its path as --volumes-dir",
            )
        })
    }

    pub(crate) async fn create(&self, id: &str) -> Result<()> {
        let (folder, id) = (self.folder()?, id.to_owned());
        blocking(move || folder.create(&id).map_err(failed)).await
    }

    pub(crate) async fn remove(&self, id: &str) -> Result<()> {
        self.folder()?.remove(id).await.map_err(failed)
    }

    pub(crate) fn open(&self, project: &ProjectId, volume: &Volume) -> Result<Guest> {
        let mut requests = self.requests.lock();
        requests.retain(|_, permits| permits.strong_count() > 0);
        let permits = requests.get(project).and_then(Weak::upgrade);
        let permits = permits.unwrap_or_else(|| Arc::new(Semaphore::new(REQUESTS_PER_PROJECT)));
        requests.insert(project.clone(), Arc::downgrade(&permits));

        let access = Access { id: volume.id.clone(), size_mib: volume.size_mib, read_only: false };
        let agent = Agent::new(Arc::new(Workers { folder: self.folder()?, access, permits }));
        Ok(Guest::ungated(
            GuestEndpoint::new(agent, 0, Size::default(), CommandDefaults::default()),
            (),
        ))
    }

    pub(super) async fn serve(
        &self,
        vm: &warren_vmm::Network,
        volumes: &[MountedVolume],
        network: warren_gateway::Network,
    ) -> Result<Serving> {
        // With none, the server only tells the guest that its old handles are void.
        let folder = if volumes.is_empty() { Volumes(PathBuf::new()) } else { self.folder()? };
        let access = |MountedVolume { id, size_mib, mount }: &MountedVolume| Access {
            id: id.clone(),
            size_mib: *size_mib,
            read_only: mount.read_only,
        };
        let write = |it: &MountedVolume| Outside {
            volume: Some(it.mount.name.clone()),
            ..Outside::default()
        };
        let writes = Vec::from_iter(volumes.iter().map(write));
        let report = move |at: usize| writes.get(at).into_iter().for_each(|it| network.report(it));
        let listener = vm.listen(VOLUMES_PORT).map_err(failed)?;
        folder
            .serve(listener.into(), volumes.iter().map(access).collect(), report)
            .await
            .map_err(failed)
    }
}

/// Stands in for an agent, with a new worker for each request.
struct Workers {
    folder: Volumes,
    access: Access,
    permits: Arc<Semaphore>,
}

#[async_trait]
impl AgentConnector for Workers {
    async fn connect(&self, _: ConnectionPurpose) -> io::Result<Box<dyn Stream>> {
        let permit = self.permits.clone().acquire_owned().await.map_err(io::Error::other)?;
        let connected = self.folder.connect(self.access.clone()).await;
        let (stream, mut worker) = connected.map_err(|error| io::Error::other(failed(error)))?;
        tokio::spawn(async move { (worker.wait().await, permit) });
        Ok(Box::new(stream))
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }
}
