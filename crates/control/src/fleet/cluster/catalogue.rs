//! What is in the object store: which parts of a checkpoint to upload, and where to find them.
//!
//! A node's garbage collector merges layers, and the object store cannot. So a merged layer is
//! uploaded again once it replaces enough dead layers, which keeps chains short there too.

use std::collections::{BTreeSet, HashMap, HashSet};

use warren_cluster::{Credentials, Object};
use warren_model::{CheckpointId, Code, Result};
use warren_store::{Image, checkpoint_of, disk_beside, sort_newest_first};

use super::Cluster;
use super::node_calls::require_member;
use crate::db::{Lock, Sql, lock};
use crate::tables::objects::{self, Catalogued};
use crate::tables::{checkpoints, nodes, replication};

const DEAD_LAYERS_WORTH_SKIPPING: usize = 4;

/// The name of a manifest or layer, and the name of its parent.
type Part = (String, Option<String>);
type Catalogue = HashMap<String, Catalogued>;

impl Cluster {
    pub(super) async fn plan_upload(
        &self,
        from: &Credentials,
        parts: Vec<Part>,
    ) -> Result<Vec<Object>> {
        let mut tx = self.db.write().await?;
        require_member(&mut tx, from).await?;
        let names: Vec<_> = parts.iter().map(|(name, _)| name.clone()).collect();
        let mut planned = Vec::new();
        for (name, parent) in to_upload(&parts, &objects::chains(&mut tx, &names).await?) {
            planned.push(Object {
                name,
                parent,
                disk: None,
                key: objects::allocate_key(&mut tx).await?,
                bytes: 0,
            });
        }
        tx.commit().await.sql().map(|()| planned)
    }

    /// Fails if a layer that the plan relied on has been garbage-collected since.
    pub(super) async fn finish_upload(
        &self,
        from: &Credentials,
        checkpoint: &CheckpointId,
        uploaded: &[Object],
    ) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::MembershipShared(&from.node)]).await?;
        let node = require_member(&mut tx, from).await?;
        // Whether an object is dead depends on its checkpoint's row, so that row is locked.
        let names = BTreeSet::from_iter(uploaded.iter().map(|object| object.name.as_str()));
        let ids =
            Vec::from_iter(names.iter().copied().map(checkpoint_of).chain([checkpoint.as_str()]));
        for project in checkpoints::projects_of(&mut tx, &ids).await? {
            lock(&mut tx, Lock::CheckpointsShared(&project)).await?;
        }
        for name in names {
            lock(&mut tx, Lock::Object(name)).await?;
        }
        for object in uploaded.iter().rev() {
            objects::put(&mut tx, object).await?;
        }
        // If the checkpoint was deleted during the upload, its objects stay dead.
        if replication::holder(&mut tx, checkpoint).await?.as_deref() == Some(node.name()) {
            let has_memory = checkpoints::has_memory(&mut tx, checkpoint).await?;
            if objects::mark_live(&mut tx, checkpoint).await? != 2 + u64::from(has_memory) {
                return Err(Code::Interrupted
                    .because("a part of the checkpoint was collected during its upload"));
            }
            replication::finish(&mut tx, checkpoint, &node.report.series).await?;
        }
        tx.commit().await.sql()
    }

    /// The checkpoint's objects, or `None` while the node that holds it may still upload it.
    pub(super) async fn locate(
        &self,
        from: &Credentials,
        checkpoint: &CheckpointId,
    ) -> Result<Option<Vec<Object>>> {
        let mut db = self.db.read().await?;
        require_member(&mut db, from).await?;
        if let Some(holder) = replication::holder(&mut db, checkpoint).await? {
            if holder != from.node
                && nodes::get(&mut db, &holder).await?.is_some_and(|node| !node.is_lost())
            {
                return Ok(None);
            }
            return Err(Code::StorageUnavailable.because(format!(
                "checkpoint {checkpoint} was not replicated, and node {holder} is lost or has lost it; bring that back, or use another checkpoint"
            )));
        }
        let tops = [
            checkpoint.to_string(),
            Image::Disk.layer_of(checkpoint),
            Image::Memory.layer_of(checkpoint),
        ];
        let catalogue = objects::chains(&mut db, &tops).await?;
        if !catalogue.contains_key(checkpoint.as_str()) {
            return Err(Code::CheckpointNotFound.because(format!(
                "there is no checkpoint {checkpoint}; it may have just been deleted"
            )));
        }
        let mut objects = Vec::from_iter(catalogue.values().map(|found| &found.object));
        let parent_of = |name: &str| catalogue.get(name)?.object.parent.as_deref();
        sort_newest_first(&mut objects, |object| &object.name, parent_of);
        Ok(Some(objects.into_iter().cloned().collect()))
    }
}

fn chain<'a>(
    catalogue: &'a Catalogue,
    top: &str,
) -> impl Iterator<Item = &'a Catalogued> + use<'a> {
    let beneath = |above: &&Catalogued| catalogue.get(above.object.parent.as_ref()?);
    std::iter::successors(catalogue.get(top), beneath).take(catalogue.len())
}

/// Both `parts` and the result list each part before those that it needs.
fn to_upload(parts: &[Part], catalogue: &Catalogue) -> Vec<Part> {
    let beneath: HashSet<_> = parts.iter().filter_map(|(_, parent)| parent.as_ref()).collect();
    let mut uploads: Vec<Part> = Vec::new();
    for (name, parent) in parts {
        let is_wanted = match catalogue.contains_key(name) {
            true => dead_layers_skipped(catalogue, name, parent) >= DEAD_LAYERS_WORTH_SKIPPING,
            false => {
                let needs_it = |(above, parent): &Part| {
                    parent.as_ref() == Some(name) || disk_beside(above).as_ref() == Some(name)
                };
                !beneath.contains(name) || uploads.iter().any(needs_it)
            }
        };
        if is_wanted {
            uploads.push((name.clone(), parent.clone()));
        }
    }
    uploads
}

/// How many dead layers are skipped if `layer` is rebased on `parent`. 0 unless that is an
/// ancestor.
fn dead_layers_skipped(catalogue: &Catalogue, layer: &str, parent: &Option<String>) -> usize {
    let chain: Vec<_> = chain(catalogue, layer).collect();
    let last_skipped = chain.iter().position(|found| found.object.parent == *parent);
    last_skipped.map_or(0, |last| chain[..=last].iter().skip(1).filter(|found| found.dead).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a layer whose parent is the next letter. A capital is a dead layer.
    fn parts(chain: &str) -> Vec<Part> {
        let letters: Vec<_> = chain.to_lowercase().chars().map(String::from).collect();
        letters
            .iter()
            .enumerate()
            .map(|(index, name)| (name.clone(), letters.get(index + 1).cloned()))
            .collect()
    }

    fn uploads(here: &str, there: &str) -> String {
        let catalogue =
            parts(there).into_iter().zip(there.chars()).map(|((name, parent), letter)| {
                let object =
                    Object { name: name.clone(), parent, disk: None, key: String::new(), bytes: 0 };
                (name, Catalogued { object, dead: letter.is_uppercase() })
            });
        to_upload(&parts(here), &catalogue.collect()).into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn only_what_the_object_store_lacks_is_uploaded() {
        assert_eq!(uploads("cba", ""), "cba");
        assert_eq!(uploads("dcba", "ba"), "dc");
        // In the object store, `b` has been merged into `c`.
        assert_eq!(uploads("dcba", "ca"), "d");
    }

    #[test]
    fn memory_takes_along_the_disk_that_it_may_refer_to() {
        let part = |name: &str, parent: Option<&str>| (name.to_owned(), parent.map(str::to_owned));
        let parts = [part("a.memory", None), part("b.disk", Some("a.disk")), part("a.disk", None)];
        let (name, key) = ("b.disk".to_owned(), String::new());
        let object = Object { name: name.clone(), parent: None, disk: None, key, bytes: 0 };
        let catalogue = [(name, Catalogued { object, dead: false })].into();
        assert_eq!(to_upload(&parts, &catalogue), [parts[0].clone(), parts[2].clone()]);
    }

    #[test]
    fn a_merged_layer_is_uploaded_again_once_it_skips_enough_dead_ones() {
        assert_eq!(uploads("gfa", "fEDCa"), "g");
        assert_eq!(uploads("gfa", "fEDCBa"), "gf");
        assert_eq!(uploads("gfa", "fEdCBa"), "g");
        assert_eq!(uploads("gf", "fEDCB"), "gf");
    }
}
