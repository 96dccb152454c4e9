//! Garbage collection. A layer whose checkpoint is gone is *dead*. A dead layer is removed if it
//! has no children, and merged into its child if it has only one, so chains stay short.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::Weak;

use crate::layer::{Reader, Summary, Writer, checkpoint_of};
use crate::pages::PageSet;
use crate::store::Index;
use crate::{
    Checkpoint, Error, Image, PAGE, Result, Step, Store, remove_if_present, sync_directory,
};

/// 32 MiB. A merge this small is always worth the write.
const CHEAP_PAGES: u64 = 8192;

impl Index {
    fn is_live(&self, layer: &str) -> bool {
        let id = checkpoint_of(layer);
        self.checkpoints.contains(id)
            || self.holds.contains_key(id)
            || self.pins.iter().filter_map(Weak::upgrade).any(|pinned| *pinned == layer)
    }

    pub(crate) fn note_damage(&mut self, error: &Error) {
        if let Error::Damaged { file, .. } = error
            && self.damaged.insert(file.file_name().unwrap_or_default().to_string_lossy().into())
        {
            tracing::error!(%error, "the store is damaged, so some checkpoints will not launch");
        }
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
        let (dead_pages, child_pages) = (self.layers[dead].pages, self.layers[child].pages);
        let dwarfs_child = dead_pages > 4 * child_pages;
        let dwarfed = self.is_live(child) && child_pages > 4 * dead_pages;
        dead_pages + child_pages <= CHEAP_PAGES || !(dwarfs_child || dwarfed)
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
        let layers =
            [Image::Disk, Image::Memory].map(|image| index.descend(image.layer_of(self.id())));
        !index.damaged.is_empty()
            && layers.into_iter().flatten().any(|it| index.damaged.contains(&it))
    }
}

impl Store {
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
            for live in index.layers.keys().filter(|layer| index.is_live(layer)) {
                index.descend(live.clone()).all(|layer| needed.insert(layer));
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
            let (dead, child) = {
                let index = self.index.lock();
                let mergeable = index.dead_layers().into_iter().filter_map(|(dead, children)| {
                    match children[..] {
                        [child] if [dead, child].iter().any(|it| index.damaged.contains(*it)) => {
                            None
                        }
                        [child]
                            if !failed.contains(dead) && index.is_worth_merging(dead, child) =>
                        {
                            Some((dead, child))
                        }
                        _ => None,
                    }
                });
                let cheapest = mergeable.min_by_key(|(dead, child)| {
                    index.layers[*dead].pages + index.layers[*child].pages
                });
                let Some((dead, child)) = cheapest else { return Ok(()) };
                (dead.to_owned(), child.to_owned())
            };
            match self.merge(&dead, &child) {
                // Both layers are as they were, and other merges may still work.
                Err(error @ (Error::Damaged { .. } | Error::Full)) => {
                    self.index.lock().note_damage(&error);
                    failed.insert(dead);
                }
                merged => merged?,
            }
        }
    }

    fn merge(&self, dead: &str, child: &str) -> Result<()> {
        let (older, newer) =
            (Reader::open(&self.layers, dead)?, Reader::open(&self.layers, child)?);
        self.filesystem.make_room(older.summary.file_bytes + newer.summary.file_bytes)?;
        let mut writer = Writer::create(
            &self.layers,
            child,
            older.summary.parent.clone(),
            newer.summary.image_bytes,
        )?;
        let mut seen = PageSet::default();
        for reader in [newer, older] {
            reader.visit(&mut seen, |first, bytes| {
                bytes
                    .chunks(PAGE)
                    .zip(first..)
                    .try_for_each(|(page, number)| writer.add(number, page))
            })?;
        }
        let (file, summary) = writer.finish()?;
        {
            let mut index = self.index.lock();
            file.persist(self.layers.join(child)).step("replace a layer")?;
            index.layers.insert(child.into(), summary);
        }
        // The old parent must outlive any crash that would bring the old child back.
        sync_directory(&self.layers)?;
        self.remove_unneeded_layers()
    }
}
