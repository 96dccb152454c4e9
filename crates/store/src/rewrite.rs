//! Replacing a layer's file with one that gives the same image.

use crate::image::{ImageReader, Opened};
use crate::layer::{Duplicates, Layer, Place, Writer, disk_beside};
use crate::{PAGE, Result, Step, Store, sync_directory};

impl Store {
    /// The new file takes the place of the newest `depth` layers of the chain.
    pub(crate) fn rewrite(&self, name: &str, depth: usize) -> Result<()> {
        let open = |top: &str| {
            let _index = self.index.lock();
            ImageReader::open(top, |name| Layer::open(&self.layers, name).map(Opened::Layer))
        };
        let image = open(name)?;
        let replaced = Vec::from_iter(image.layers().into_iter().take(depth));
        self.filesystem.make_room(replaced.iter().map(|layer| layer.summary.file_bytes).sum())?;
        let parent = replaced.last().and_then(|layer| layer.summary.parent.clone());

        // A dead checkpoint's disk may have been collected.
        let disk = disk_beside(name).and_then(|disk| open(&disk).ok());
        let mut duplicates = Duplicates::within(&image);
        if let Some(disk) = &disk {
            duplicates = duplicates.and_on(disk, disk.layers());
        }
        let mut writer = Writer::create(&self.layers, name, parent, image.bytes(), duplicates)?;
        let mut pieces = image.locate_all(depth)?.pieces;
        // In stored order, which keeps a working set together.
        pieces.sort_by_key(|piece| (piece.link, piece.run.place));
        for piece in pieces.iter().filter(|piece| piece.run.place == Place::Zero) {
            writer.add_zeros(piece.run.pages.clone());
        }
        let mut written_bytes = 0;
        image.visit(&pieces, |first, bytes| {
            // Pages that were on a disk may have to be stored now, so the size is not known ahead.
            written_bytes += bytes.len();
            if written_bytes >= crate::STRETCH_BYTES {
                self.filesystem.make_room(std::mem::take(&mut written_bytes) as u64)?;
            }
            bytes.chunks(PAGE).zip(first..).try_for_each(|(page, number)| writer.add(number, page))
        })?;
        let (file, summary) = writer.finish()?;
        {
            let mut index = self.index.lock();
            file.persist(self.layers.join(name)).step("replace a layer")?;
            index.layers.insert(name.into(), summary);
        }
        // The old parent must outlive any crash that would bring the old file back.
        sync_directory(&self.layers)
    }
}
