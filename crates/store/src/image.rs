//! Reading any page of an image, through its chain of layers.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use crate::layer::{Image, Layer, Place, Run, Unpacked, disk_beside};
use crate::pages::{BATCH_PAGES, ReadPages};
use crate::{Error, LAYERS, PAGE, Result, cache, damaged};

/// How often another process opens a chain, which a merge may change meanwhile.
const OPEN_TRIES: u32 = 20;

/// An image, with all its files open. It stays readable whatever the collector does.
pub struct ImageReader {
    /// The image's own layer comes first.
    links: Vec<Link>,
}

/// What is opened for a layer's name: the layer, or its whole image if that is cached.
#[expect(clippy::large_enum_variant, reason = "all but one of a chain are the large variant")]
pub(crate) enum Opened {
    Layer(Layer),
    Flat(File),
}

/// `parent` and `disk` are places in [`ImageReader::links`].
struct Link {
    opened: Opened,
    parent: Option<usize>,
    disk: Option<usize>,
}

/// Some pages, and the layer that gives them to the image.
pub(crate) struct Piece {
    pub link: usize,
    pub run: Run,
}

pub(crate) struct Located<'a> {
    /// By layer, the newest first.
    pub pieces: Vec<Piece>,
    /// The pages that no layer lists. They are those of `base`, or else zero.
    unlisted: Vec<Range<u32>>,
    pub base: Option<&'a File>,
}

impl ImageReader {
    /// Opens a checkpoint's memory from outside the process that has the store open. `None` if the
    /// store lacks it.
    pub fn of_memory_in(store: &Path, checkpoint: &str) -> Result<Option<Self>> {
        let (layers, top) = (store.join(LAYERS), Image::Memory.layer_of(checkpoint));
        let cached = cache::directory_in(store)?;
        let open = |name: &str| match disk_beside(name).and_then(|_| cache::open(&cached, name)) {
            Some(flat) if name != top => Ok(Opened::Flat(flat)),
            _ => Layer::open(&layers, name).map(Opened::Layer),
        };
        let mut tries = 1..OPEN_TRIES;
        while layers.join(&top).exists() {
            match Self::open(&top, open) {
                Err(Error::Damaged { .. }) if tries.next().is_some() => {}
                opened => return opened.map(Some),
            }
        }
        Ok(None)
    }

    pub(crate) fn open(top: &str, mut open: impl FnMut(&str) -> Result<Opened>) -> Result<Self> {
        let (mut names, mut links) = (vec![top.to_owned()], Vec::new());
        let mut places = HashMap::from([(top.to_owned(), 0)]);
        while let Some(name) = names.get(links.len()) {
            let opened = open(name)?;
            let mut place_of = |name: &Option<String>| {
                Some(*places.entry(name.clone()?).or_insert_with_key(|name| {
                    names.push(name.clone());
                    names.len() - 1
                }))
            };
            let (parent, disk) = match &opened {
                Opened::Layer(it) => (place_of(&it.summary.parent), place_of(&it.summary.disk)),
                Opened::Flat(_) => (None, None),
            };
            links.push(Link { opened, parent, disk });
        }
        Ok(Self { links })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.layers().first().map_or(0, |layer| layer.summary.image_bytes)
    }

    pub(crate) fn is_indexed(&self) -> bool {
        let is_old =
            |link: &Link| matches!(&link.opened, Opened::Layer(it) if it.summary.is_format_1());
        !self.links.iter().any(is_old)
    }

    /// The image's layer and its ancestors, newest first.
    pub(crate) fn layers(&self) -> Vec<&Layer> {
        let chain = self.chain(0).take(self.links.len());
        chain
            .filter_map(|link| match &self.links[link].opened {
                Opened::Layer(layer) => Some(layer),
                Opened::Flat(_) => None,
            })
            .collect()
    }

    /// Finds every page that one of the newest `depth` layers lists.
    pub(crate) fn locate_all(&self, depth: usize) -> Result<Located<'_>> {
        self.locate(0, 0..(self.bytes() / PAGE as u64) as u32, depth)
    }

    /// Calls `visit` with the first page's number and the bytes of each stretch of the pieces,
    /// but for those that are listed as zero.
    pub(crate) fn visit(
        &self,
        pieces: &[Piece],
        mut visit: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut buffer, last) = (vec![0; BATCH_PAGES * PAGE], &mut Unpacked::default());
        for Piece { link, run } in pieces.iter().filter(|piece| piece.run.place != Place::Zero) {
            for first in run.pages.clone().step_by(BATCH_PAGES) {
                let run = run.within(&(first..first + BATCH_PAGES as u32));
                let bytes = &mut buffer[..run.pages.len() * PAGE];
                self.read_piece(*link, run.place, bytes, last)?;
                visit(first, bytes)?;
            }
        }
        Ok(())
    }

    fn chain(&self, top: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(top), |link| self.links[*link].parent)
    }

    fn locate(&self, top: usize, pages: Range<u32>, depth: usize) -> Result<Located<'_>> {
        let mut found = Located { pieces: Vec::new(), unlisted: vec![pages], base: None };
        for (steps, link) in self.chain(top).take(depth).enumerate() {
            let layer = match &self.links[link].opened {
                Opened::Flat(base) => return Ok(Located { base: Some(base), ..found }),
                Opened::Layer(_) if found.unlisted.is_empty() => break,
                Opened::Layer(layer) if steps < self.links.len() => layer,
                Opened::Layer(layer) => return Err(damaged(&layer.path, "it is its own ancestor")),
            };
            for mut gap in std::mem::take(&mut found.unlisted) {
                for run in layer.runs_in(&gap)? {
                    let run = run.within(&gap);
                    found.unlisted.extend(Some(gap.start..run.pages.start).filter(is_some_pages));
                    gap.start = run.pages.end;
                    found.pieces.push(Piece { link, run });
                }
                found.unlisted.extend(Some(gap).filter(is_some_pages));
            }
        }
        Ok(found)
    }

    fn read(&self, top: usize, first: u32, buffer: &mut [u8], last: &mut Unpacked) -> Result<()> {
        let found = self.locate(top, first..first + (buffer.len() / PAGE) as u32, usize::MAX)?;
        let bytes_of = |pages: &Range<u32>| {
            (pages.start - first) as usize * PAGE..(pages.end - first) as usize * PAGE
        };
        for Piece { link, run } in &found.pieces {
            self.read_piece(*link, run.place, &mut buffer[bytes_of(&run.pages)], last)?;
        }
        for pages in &found.unlisted {
            match found.base {
                Some(base) => base.read_pages(pages.start, &mut buffer[bytes_of(pages)])?,
                None => buffer[bytes_of(pages)].fill(0),
            }
        }
        Ok(())
    }

    fn read_piece(
        &self,
        link: usize,
        place: Place,
        buffer: &mut [u8],
        last: &mut Unpacked,
    ) -> Result<()> {
        match (&self.links[link], place) {
            (Link { opened: Opened::Layer(layer), .. }, Place::Stored(first)) => {
                layer.read_stored(first, buffer, last)
            }
            (Link { disk: Some(disk), .. }, Place::OnDisk(first)) => {
                self.read(*disk, first, buffer, last)
            }
            (Link { opened: Opened::Layer(layer), .. }, Place::OnDisk(_)) => {
                Err(damaged(&layer.path, "it refers to a disk that it does not name"))
            }
            _ => {
                buffer.fill(0);
                Ok(())
            }
        }
    }
}

fn is_some_pages(pages: &Range<u32>) -> bool {
    !pages.is_empty()
}

impl ReadPages for ImageReader {
    fn read_pages(&self, first: u32, buffer: &mut [u8]) -> Result<()> {
        self.read(0, first, buffer, &mut Unpacked::default())
    }
}
