//! What holds a project's space, and what deleting each thing would free.
//!
//! An item holds checkpoints, a checkpoint holds its layers, and a layer holds those beneath it.
//! Deleting an item frees the layers that no other item holds. Merging layers may then free more.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use warren_model::{
    HostStorage, ProjectId, Prunable, Result, Storage, StorageItem, StorageKind, limits,
};
use warren_node_api::LayerUse;
use warren_store::checkpoint_of;

use super::Sandboxes;
use crate::Caller;
use crate::db::now;
use crate::tables::holdings::{self, Holdings, Item, Stored};
use crate::tables::{checkpoints, quotas, storage, volumes};

/// The one item that holds something. `None` if several do.
type Holder<'a> = Option<Item<'a>>;

/// The holder of each node, where whatever holds a node also holds those `beneath` it.
fn spread<'a, Nodes: IntoIterator<Item = &'a str>>(
    held: impl IntoIterator<Item = (&'a str, Holder<'a>)>,
    beneath: impl Fn(&str) -> Nodes,
) -> HashMap<&'a str, Holder<'a>> {
    let (mut holders, mut next) = (HashMap::new(), Vec::from_iter(held));
    while let Some((node, holder)) = next.pop() {
        let known = holders.get(node).copied();
        let joined = holder.filter(|_| known.is_none_or(|known| known == holder));
        if known != Some(joined) {
            holders.insert(node, joined);
            next.extend(beneath(node).into_iter().map(|lower| (lower, joined)));
        }
    }
    holders
}

/// What keeps each checkpoint's row. This mirrors `tables::pruning`.
fn holders<'a>(
    holdings: &'a Holdings,
    item_of: impl Fn(&'a Stored) -> Item<'a>,
) -> HashMap<&'a str, Holder<'a>> {
    let rows: HashMap<_, _> = holdings.checkpoints.iter().map(|row| (&*row.id, row)).collect();
    let parent = |id: &str| rows.get(id).and_then(|row| row.parent.as_deref());
    let origins = holdings.origins().map(|(id, item)| (id, Some(item)));
    let in_trees = spread(origins, parent).into_iter();
    let inherited = in_trees.filter(|(id, _)| rows.get(id).is_some_and(|row| row.is_automatic()));
    let own = holdings.checkpoints.iter().filter(|row| row.is_explicit() || !row.is_expendable);
    let own = own.map(|row| (&*row.id, Some(item_of(row))));
    let referred_to = holdings.references().map(|(id, item)| (id, Some(item)));
    spread(own.chain(inherited).chain(referred_to), |_| None)
}

fn freed<'a>(
    layers: &'a [LayerUse],
    holders: &HashMap<&str, Holder<'a>>,
) -> HashMap<Item<'a>, u64> {
    let by_name: HashMap<_, _> = layers.iter().map(|layer| (&*layer.name, layer)).collect();
    let live = layers.iter().filter(|layer| layer.is_live);
    let live = live.map(|it| (&*it.name, holders.get(checkpoint_of(&it.name)).copied().flatten()));
    let beneath = |name: &str| {
        by_name.get(name).copied().into_iter().flat_map(|it| it.beneath.iter().map(String::as_str))
    };
    let mut freed = HashMap::new();
    for (name, holder) in spread(live, beneath) {
        if let Some((item, layer)) = holder.zip(by_name.get(name)) {
            *freed.entry(item).or_default() += layer.bytes;
        }
    }
    freed
}

impl Sandboxes {
    pub async fn storage(&self, caller: &Caller) -> Result<Storage> {
        let (holdings, layers) = self.holdings(&caller.project).await?;
        let freed = freed(&layers, &holders(&holdings, |row| holdings.item_of(row)));
        let mut db = self.db.read().await?;
        let mut bytes = HashMap::<Item, i64>::new();
        // What is left of a sandbox's share, once its checkpoints are taken off, is its running disk.
        let by_sandbox = storage::usage_by_sandbox(&mut db, &caller.project).await?;
        let mut on_disks: HashMap<_, _> =
            by_sandbox.iter().map(|(id, all)| (&**id, *all)).collect();
        for row in &holdings.checkpoints {
            *bytes.entry(holdings.item_of(row)).or_default() += row.bytes;
            *on_disks.entry(row.sandbox.as_deref().unwrap_or_default()).or_default() -= row.bytes;
        }
        for (sandbox, rest) in on_disks.into_iter().filter(|(id, _)| holdings.is_live(id)) {
            *bytes.entry((StorageKind::Sandbox, sandbox)).or_default() += rest;
        }
        let mut items = Vec::from_iter(bytes.into_iter().map(|(item, bytes)| StorageItem {
            bytes: bytes.max(0).cast_unsigned(),
            frees_bytes: freed.get(&item).copied().unwrap_or(0),
            ..holdings.describe(item)
        }));
        items.extend(volumes::all(&mut db, &caller.project).await?.into_iter().map(|volume| {
            let (id, name, bytes) =
                (Some(volume.id), Some(volume.name), u64::from(volume.size_mib) << 20);
            StorageItem {
                kind: StorageKind::Volume,
                id,
                name,
                sandbox_id: None,
                bytes,
                frees_bytes: bytes,
            }
        }));
        items.sort_by_key(|item| (Reverse(item.bytes), item.id.clone()));
        let used_bytes = items.iter().map(|item| item.bytes).sum();
        if let Some(rest) = items.get(limits::STORAGE_ITEMS..).filter(|rest| !rest.is_empty()) {
            let bytes = rest.iter().map(|item| item.bytes).sum();
            items.truncate(limits::STORAGE_ITEMS);
            items.push(StorageItem { bytes, ..holdings.describe((StorageKind::Other, "")) });
        }

        let quota_mib = quotas::of_project(&mut db, &caller.project).await?.storage_mib;
        let host = HostStorage {
            built_in_templates_bytes: holdings::built_in_bytes(&mut db).await?,
            free_bytes: self.fleet.reports().iter().map(|report| report.store_free_bytes).sum(),
        };
        let (quota_bytes, host) =
            (quota_mib.map(|mib| u64::from(mib) << 20), caller.key.admin.then_some(host));
        Ok(Storage { used_bytes, quota_bytes, items, host })
    }

    /// A member gets only those that it made.
    pub async fn prunable(&self, caller: &Caller, older_than: Duration) -> Result<Prunable> {
        let before = now() - older_than.as_millis() as i64;
        let mut db = self.db.read().await?;
        let limit = limits::STORAGE_ITEMS;
        let mut items =
            checkpoints::prunable(&mut db, caller.checkpoints(), before, limit + 1).await?;
        drop(db);
        let truncated = items.len() > limit;
        items.truncate(limit);

        let (holdings, layers) = self.holdings(&caller.project).await?;
        let together = (StorageKind::Other, "");
        let item_of = |row| match holdings.item_of(row) {
            (_, id) if items.iter().any(|item| item.id.as_str() == id) => together,
            other => other,
        };
        let frees_bytes =
            freed(&layers, &holders(&holdings, item_of)).remove(&together).unwrap_or(0);
        Ok(Prunable { items, truncated, frees_bytes })
    }

    async fn holdings(&self, project: &ProjectId) -> Result<(Holdings, Vec<LayerUse>)> {
        let mut db = self.db.read().await?;
        Ok((Holdings::read(&mut db, project).await?, self.fleet.layers(&mut db, project).await?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_layers_that_nothing_else_lies_on_are_freed() {
        let layer = |name: &str, beneath: &[&str], bytes, is_live| LayerUse {
            name: name.into(),
            beneath: beneath.iter().map(|it| it.to_string()).collect(),
            bytes,
            is_live,
        };
        let layers = [
            layer("template.disk", &[], 1, true),
            layer("shared.disk", &["template.disk"], 10, true),
            layer("deleted.disk", &["shared.disk"], 100, false),
            layer("left.disk", &["deleted.disk"], 1000, true),
            layer("right.disk", &["shared.disk"], 10_000, true),
        ];
        let [a, b] = ["a", "b"].map(|id| (StorageKind::Sandbox, id));
        let holders = HashMap::from([("shared", Some(a)), ("left", Some(a)), ("right", Some(b))]);
        assert_eq!(freed(&layers, &holders), HashMap::from([(a, 1100), (b, 10_000)]));
    }
}
