//! A project's volumes. Their files are on the nodes' file system, which any node can reach.

use std::sync::Arc;

use jiff::Timestamp;
use warren_model::{
    Code, CreateVolume, EventType, IdKind, Page, Paging, Result, Volume, VolumeMount, check_mounts,
    limits,
};
use warren_node_api::{Guest, MountedVolume, NodeApi};

use crate::database::Database;
use crate::db::{Sql, now};
use crate::fleet::choice::PlacementRequest;
use crate::tables::events::NewEvent;
use crate::tables::volumes::{self, VolumeRow};
use crate::tables::{quotas, storage};
use crate::{Caller, Fleet};

pub struct Volumes {
    pub(crate) db: Arc<Database>,
    pub(crate) fleet: Arc<Fleet>,
}

fn event<'a>(kind: EventType, caller: &'a Caller, volume: &Volume) -> NewEvent<'a> {
    let event = NewEvent::new(kind, &caller.project).with("id", &*volume.id);
    event.with("name", &*volume.name).with("size_mib", volume.size_mib)
}

impl Volumes {
    async fn any_node(&self) -> Result<Arc<dyn NodeApi>> {
        Ok(self.fleet.place(&PlacementRequest::default()).await?.api)
    }

    async fn find(&self, caller: &Caller, reference: &str) -> Result<VolumeRow> {
        caller.require_whole_project("use volumes")?;
        let row = volumes::find(&mut *self.db.read().await?, &caller.project, reference).await?;
        caller.check_made("volume", Some(&row.volume.created_by)).map(|()| row)
    }

    pub async fn create(&self, caller: &Caller, create: CreateVolume) -> Result<Volume> {
        limits::check_name(Some(&create.name), IdKind::Volume)?;
        limits::check_range("size_mib", create.size_mib, limits::VOLUME_MIB)?;
        let volume = Volume {
            id: IdKind::Volume.generate(),
            name: create.name,
            size_mib: create.size_mib.unwrap_or(limits::DEFAULT_VOLUME_MIB),
            created_by: caller.identity.clone(),
            created_at: Timestamp::from_millisecond(now()).unwrap_or_default(),
        };
        // The folder comes first, so a crash leaves an empty folder and not a broken volume.
        let node = self.any_node().await?;
        node.create_volume(&volume.id).await?;
        let recording = async {
            let mut tx = self.db.write().await?;
            volumes::insert(&mut tx, &caller.project, &volume).await?;
            let quotas = quotas::of_project(&mut tx, &caller.project).await?;
            storage::check(&mut tx, &caller.project, quotas).await?;
            event(EventType::VolumeCreated, caller, &volume)
                .record(&mut tx, &caller.actor())
                .await?;
            Ok(tx)
        };
        match recording.await {
            Ok(tx) => tx.commit().await.sql().map(|()| volume),
            Err(refusal) => {
                let _ = node.remove_volume(&volume.id).await;
                Err(refusal)
            }
        }
    }

    pub async fn get(&self, caller: &Caller, reference: &str) -> Result<Volume> {
        Ok(self.find(caller, reference).await?.volume)
    }

    pub async fn list(&self, caller: &Caller, paging: &Paging) -> Result<Page<Volume>> {
        volumes::list(&mut *self.db.read().await?, &caller.project, paging).await
    }

    pub async fn delete(&self, caller: &Caller, reference: &str) -> Result<()> {
        let (volume, node) = (self.get(caller, reference).await?, self.any_node().await?);
        let mut tx = self.db.write().await?;
        volumes::begin_deleting(&mut tx, &caller.project, &volume.id).await?;
        tx.commit().await.sql()?;
        node.remove_volume(&volume.id).await?;
        let mut tx = self.db.write().await?;
        if volumes::remove(&mut tx, &volume.id).await? {
            event(EventType::VolumeDeleted, caller, &volume)
                .record(&mut tx, &caller.actor())
                .await?;
        }
        tx.commit().await.sql()
    }

    pub async fn files(&self, caller: &Caller, reference: &str) -> Result<Guest> {
        let volume = self.find(caller, reference).await?.usable()?;
        self.any_node().await?.open_volume(&caller.project, &volume).await
    }

    /// Does no authorisation: the caller must have checked a token.
    pub async fn files_by_id(&self, id: &str) -> Result<Guest> {
        let mut db = self.db.read().await?;
        let project = volumes::project_of(&mut db, id).await?;
        let volume = volumes::find(&mut db, &project, id).await?.usable()?;
        drop(db);
        self.any_node().await?.open_volume(&project, &volume).await
    }

    /// What a new sandbox is to have, if the caller may use it.
    pub(crate) async fn resolve(
        &self,
        caller: &Caller,
        mounts: Vec<VolumeMount>,
    ) -> Result<Vec<MountedVolume>> {
        check_mounts(&mounts)?;
        let mut resolved = Vec::<MountedVolume>::new();
        for mount in mounts {
            let Volume { id, name, size_mib, .. } =
                self.find(caller, &mount.name).await?.usable()?;
            if resolved.iter().any(|other| other.id == id) {
                return Err(Code::InvalidRequest
                    .because(format!("`volumes` has {name:?} twice; mount it once")));
            }
            resolved.push(MountedVolume { id, size_mib, mount: VolumeMount { name, ..mount } });
        }
        Ok(resolved)
    }
}
