//! Garbage collection. A layer whose checkpoint is gone is *dead*. A dead layer is removed if it
//! has no children, and merged into its child if it has only one, so chains stay short. A
//! dead disk layer stays as it is while its checkpoint's memory layer refers to it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::Weak;
use std::time::{Duration, Instant};

use crate::layer::{Summary, checkpoint_of, disk_beside};
use crate::store::Index;
use crate::{Checkpoint, Error, Image, PAGE, Result, Step, Store, remove_if_present};

/// A merge this small is always worth the write.
const CHEAP_BYTES: u64 = 32 << 20;
/// Memory is rewritten to release a disk layer if it is at most this many times that layer's size.
const RELEASE_FACTOR: u64 = 8;
/// One collection begins to rewrite no more layers of format 1 after this long.
const MIGRATION_TIME: Duration = Duration::from_secs(10);

impl Index {
    fn is_live(&self, layer: &str) -> bool {
        let id = checkpoint_of(layer);
        self.checkpoints.contains(id)
            || self.holds.contains_key(id)
            || self.pins.iter().filter_map(Weak::upgrade).any(|pinned| *pinned == layer)
    }

    /// The layer and its ancestors, newest first.
    fn descend(&self, layer: String) -> impl Iterator<Item = String> {
        let chain = std::iter::successors(Some(layer), |it| self.layers.get(it)?.parent.clone());
        // A damaged header could form a cycle.
        chain.take(self.layers.len())
    }

    /// Each dead layer, with its children.
    fn dead_layers(&self) -> HashMap<&str, Vec<&str>> {
        let dead = self.layers.keys().filter(|layer| !self.is_live(layer));
        let mut children: HashMap<_, Vec<_>> =
            dead.map(|layer| (layer.as_str(), Vec::new())).collect();
        for (layer, summary) in &self.layers {
            if let Some(siblings) =
                summary.parent.as_deref().and_then(|parent| children.get_mut(parent))
            {
                siblings.push(layer.as_str());
            }
        }
        children
    }

    /// A merge rewrites both layers, so a big layer is not rewritten for a small one. A chain of
    /// dead layers still shrinks until its sizes fall fourfold at each step.
    fn is_worth_merging(&self, dead: &str, child: &str) -> bool {
        // Not by pages, most of which may be zeros that take no room.
        let bytes = |layer: &str| self.layers[layer].file_bytes;
        let dwarfs_child = bytes(dead) > 4 * bytes(child);
        let dwarfed = self.is_live(child) && bytes(child) > 4 * bytes(dead);
        bytes(dead) + bytes(child) <= CHEAP_BYTES || !(dwarfs_child || dwarfed)
    }

    /// The dead layer that is cheapest to merge into its only child, and that child.
    fn next_merge(&self, failed: &HashSet<String>) -> Option<(String, String)> {
        let dead_layers = self.dead_layers();
        let only_child = |dead: &str| match dead_layers.get(dead)?[..] {
            [child] if ![dead, child].iter().any(|it| self.damaged.contains(*it)) => Some(child),
            _ => None,
        };
        let releases_disk = |dead: &str, child: &str| {
            let disk = self.layers[dead].disk.as_deref()?;
            let rewritten = self.layers[dead].file_bytes + self.layers[child].file_bytes;
            Some(
                self.is_worth_merging(disk, only_child(disk)?)
                    && rewritten <= RELEASE_FACTOR * self.layers[disk].file_bytes,
            )
        };
        let referred_to: HashSet<_> =
            self.layers.values().filter_map(|summary| summary.disk.as_deref()).collect();
        let mergeable = dead_layers
            .keys()
            .filter(|dead| !failed.contains(**dead) && !referred_to.contains(**dead))
            .filter_map(|dead| Some((*dead, only_child(dead)?)))
            .filter(|(dead, child)| {
                self.is_worth_merging(dead, child) || releases_disk(dead, child) == Some(true)
            });
        let (dead, child) = mergeable
            .min_by_key(|(dead, child)| self.layers[*dead].pages + self.layers[*child].pages)?;
        Some((dead.into(), child.into()))
    }

    /// The bytes of each checkpoint's layers and their dead ancestors. A dead layer counts once.
    fn sizes(&self) -> HashMap<String, u64> {
        let mut live: Vec<_> =
            self.layers.iter().filter(|(layer, _)| self.is_live(layer)).collect();
        live.sort_by_key(|(layer, _)| *layer);
        let (mut sizes, mut counted) = (HashMap::<String, u64>::new(), HashSet::new());
        for (layer, summary) in live {
            let beneath = std::iter::successors(Some(summary), |above: &&Summary| {
                let parent = above
                    .parent
                    .as_ref()
                    .filter(|parent| !self.is_live(parent) && counted.insert((*parent).clone()))?;
                self.layers.get(parent)
            });
            *sizes.entry(checkpoint_of(layer).into()).or_default() +=
                beneath.map(|summary| summary.file_bytes).sum::<u64>();
        }
        sizes
    }
}

impl Checkpoint {
    /// The size of the checkpoint's disk layer, and of its ancestors up to the first live one.
    pub fn disk_bytes(&self) -> u64 {
        let index = self.store().index.lock();
        let own = index.descend(Image::Disk.layer_of(self.id())).enumerate();
        let own = own.take_while(|(depth, layer)| *depth == 0 || !index.is_live(layer));
        own.filter_map(|(_, layer)| Some(index.layers.get(&layer)?.file_bytes)).sum()
    }

    /// An upper bound on the size of the checkpoint's memory when fully loaded.
    pub fn memory_bytes(&self) -> u64 {
        let index = self.store().index.lock();
        let chain = index.descend(Image::Memory.layer_of(self.id()));
        let summaries: Vec<_> = chain.filter_map(|layer| index.layers.get(&layer)).collect();
        let whole = summaries.first().map_or(0, |summary| summary.image_bytes);
        whole.min(summaries.iter().map(|summary| summary.pages * PAGE as u64).sum())
    }

    /// Whether the checkpoint depends on a layer that is known to be damaged.
    pub fn is_damaged(&self) -> bool {
        let index = self.store().index.lock();
        let needed = |image: Image| index.needed_by(&image.layer_of(self.id())).0;
        let mut layers = [Image::Disk, Image::Memory].into_iter().flat_map(needed);
        !index.damaged.is_empty() && layers.any(|it| index.damaged.contains(&it))
    }
}

/// A layer's file, and what it depends on.
pub struct LayerUse {
    pub name: String,
    pub beneath: Vec<String>,
    pub bytes: u64,
    /// False if it stays only for the layers on top of it.
    pub is_live: bool,
}

impl Store {
    pub fn layers(&self) -> Vec<LayerUse> {
        let index = self.index.lock();
        let describe = |(name, summary): (&String, &Summary)| LayerUse {
            name: name.clone(),
            beneath: summary.beneath().cloned().collect(),
            bytes: summary.file_bytes,
            is_live: index.is_live(name),
        };
        index.layers.iter().map(describe).collect()
    }

    pub fn damaged_layers(&self) -> usize {
        self.index.lock().damaged.len()
    }

    /// The checkpoints that nobody holds, and those that somebody does.
    pub fn unheld_and_held(&self) -> (Vec<String>, Vec<String>) {
        let index = self.index.lock();
        index.checkpoints.iter().cloned().partition(|id| !index.holds.contains_key(id))
    }

    /// Removes those of `garbage` that are not held by now, and all that only they needed. Returns
    /// the bytes that each remaining checkpoint accounts for. Call it from one thread at a time.
    pub fn collect(&self, garbage: &[String]) -> Result<HashMap<String, u64>> {
        let exclusive = File::open(self.filesystem.path()).step("lock the store")?;
        if exclusive.try_lock().is_ok() {
            self.index.lock().pins.retain(|pin| pin.strong_count() > 0);
            self.remove_manifests(garbage)?;
            self.remove_unneeded_layers()?;
            self.merge_dead_layers()?;
            self.migrate_layers()?;
        } else {
            tracing::debug!("collection waits for a backup");
        }
        let live: HashSet<String> = {
            let index = self.index.lock();
            index.layers.keys().filter(|layer| index.is_live(layer)).cloned().collect()
        };
        self.cache.retain(|layer| live.contains(layer) || self.index.lock().is_live(layer))?;
        self.cache.trim(self.cache.budget_bytes)?;
        self.sealed.retain(|layer| live.contains(layer));
        Ok(self.index.lock().sizes())
    }

    fn remove_manifests(&self, garbage: &[String]) -> Result<()> {
        for id in garbage {
            let mut index = self.index.lock();
            if !index.holds.contains_key(id) && index.checkpoints.contains(id) {
                remove_if_present(&self.manifests.join(id))?;
                index.checkpoints.remove(id);
            }
        }
        Ok(())
    }

    fn remove_unneeded_layers(&self) -> Result<()> {
        // Unindexed under the same lock, so that no download starts to depend on one of them.
        let unneeded: Vec<_> = {
            let mut index = self.index.lock();
            let mut needed = HashSet::new();
            let mut next = Vec::from_iter(index.layers.keys().filter(|it| index.is_live(it)));
            while let Some(layer) = next.pop() {
                if needed.insert(layer.clone()) {
                    next.extend(index.layers.get(layer).into_iter().flat_map(Summary::beneath));
                }
            }
            index.damaged.retain(|layer| needed.contains(layer));
            index.layers.extract_if(|layer, _| !needed.contains(layer)).collect()
        };
        unneeded.iter().try_for_each(|(layer, _)| {
            let index = self.index.lock();
            // It may have been downloaded again.
            let is_back = index.layers.contains_key(layer);
            if is_back { Ok(()) } else { remove_if_present(&self.layers.join(layer)) }
        })
    }

    fn merge_dead_layers(&self) -> Result<()> {
        let mut failed = HashSet::new();
        loop {
            let Some((dead, child)) = self.index.lock().next_merge(&failed) else { return Ok(()) };
            if self.try_to_rewrite(&child, 2)? {
                self.remove_unneeded_layers()?;
            } else {
                failed.insert(dead);
            }
        }
    }

    /// Rewrites layers of format 1. Each is replaced in one step, and either format can be read, so
    /// this may be cut short at any point.
    fn migrate_layers(&self) -> Result<()> {
        let mut old: Vec<_> = {
            let index = self.index.lock();
            let old = index.layers.iter().filter(|(_, summary)| summary.is_format_1());
            old.map(|(layer, _)| layer.clone()).filter(|it| !index.damaged.contains(it)).collect()
        };
        // Disks first, so that memory finds its pages on them.
        old.sort_by_key(|layer| disk_beside(layer).is_some());
        let began = Instant::now();
        let mut in_time = old.iter().take_while(|_| began.elapsed() < MIGRATION_TIME);
        in_time.try_for_each(|layer| self.try_to_rewrite(layer, 1).map(drop))
    }

    /// False if the layer is as it was, for a cause that leaves other layers worth trying.
    fn try_to_rewrite(&self, layer: &str, depth: usize) -> Result<bool> {
        match self.rewrite(layer, depth) {
            Err(error @ (Error::Damaged { .. } | Error::Full)) => {
                self.index.lock().note_damage(&error);
                Ok(false)
            }
            rewritten => rewritten.map(|()| true),
        }
    }
}
