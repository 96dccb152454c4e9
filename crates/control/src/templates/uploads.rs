//! Build contexts and image archives that clients have sent: in local files on one machine, and in
//! the object store in a cluster.

use std::fs::File;
use std::io::Seek;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use warren_model::{Code, ProjectId, Result, Upload};
use warren_node_api::ByteStream;

use super::Templates;
use super::upload_files::{check_quota, lapsed, unwritable};
use crate::Caller;
use crate::db::{Lock, Sql};
use crate::fleet::cluster::Cluster;
use crate::tables::{objects, uploads};

const ID_BYTES: usize = 128;

impl Templates {
    /// The caller chooses the id. An earlier upload of that id stays until this one is complete.
    pub async fn put_upload(
        &self,
        caller: &Caller,
        id: &str,
        content: ByteStream,
    ) -> Result<Upload> {
        let is_letter = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if !(1..=ID_BYTES).contains(&id.len()) || !id.chars().all(is_letter) {
            return Err(Code::InvalidRequest.because(format!(
                "an upload's id is 1 to {ID_BYTES} letters, digits, `-` and `_`"
            )));
        }
        let stored = self.uploads.receive(&caller.project, content).await?;
        let upload = Upload { id: id.into(), bytes: stored.bytes.load(Relaxed) };
        let id = &caller.private_name(id);
        match self.fleet.cluster() {
            Some(cluster) => {
                self.share_upload(cluster, &stored.project, id, stored.open()?).await?
            }
            None => {
                let name = (stored.project.clone(), id.into());
                self.uploads.whole.lock().insert(name, (stored, Instant::now()));
            }
        }
        Ok(upload)
    }

    pub async fn upload(&self, caller: &Caller, id: &str) -> Result<Upload> {
        let name = &caller.private_name(id);
        let bytes = match self.fleet.cluster() {
            Some(_) => self.shared_upload(&caller.project, name).await?.1,
            None => self.uploads.find(&caller.project, name)?.bytes.load(Relaxed),
        };
        Ok(Upload { id: id.into(), bytes })
    }

    pub async fn delete_upload(&self, caller: &Caller, id: &str) -> Result<()> {
        self.upload(caller, id).await?;
        let id = &caller.private_name(id);
        self.uploads.whole.lock().remove(&(caller.project.clone(), id.into()));
        let mut tx = self.db.write_with(&[Lock::Project(&caller.project)]).await?;
        uploads::remove(&mut tx, &caller.project, id).await?;
        tx.commit().await.sql()
    }

    pub(super) async fn open_upload(&self, caller: &Caller, id: &str) -> Result<File> {
        let (project, id) = (&caller.project, &caller.private_name(id));
        match self.fleet.cluster() {
            Some(cluster) => self.download_upload(cluster, project, id).await,
            None => self.uploads.find(project, id)?.open(),
        }
    }

    async fn share_upload(
        &self,
        cluster: &Cluster,
        project: &ProjectId,
        id: &str,
        file: File,
    ) -> Result<()> {
        let key = objects::allocate_key(&mut *self.db.autocommit().await?).await?;
        let bytes = cluster.bucket.put(&key, file).await?;
        let mut tx = self.db.write_with(&[Lock::Project(project)]).await?;
        uploads::put(&mut tx, project, id, &key, bytes).await?;
        check_quota(&uploads::sizes(&mut tx, project).await?)?;
        tx.commit().await.sql()
    }

    /// The upload's object key and size.
    async fn shared_upload(&self, project: &ProjectId, id: &str) -> Result<(String, u64)> {
        let found = uploads::get_and_touch(&mut *self.db.autocommit().await?, project, id).await?;
        found.map(|(key, bytes)| (key, bytes.cast_unsigned())).ok_or_else(|| lapsed(id))
    }

    async fn download_upload(
        &self,
        cluster: &Cluster,
        project: &ProjectId,
        id: &str,
    ) -> Result<File> {
        let (key, bytes) = self.shared_upload(project, id).await?;
        let mut file = tempfile::tempfile_in(&self.uploads.scratch).map_err(unwritable)?;
        cluster.bucket.get(&key, bytes, file.try_clone().map_err(unwritable)?).await?;
        file.rewind().map(|()| file).map_err(unwritable)
    }
}
