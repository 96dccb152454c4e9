//! A layer's header.

use super::{checksum, disk_beside, number_at};

pub(super) const HEADER_BYTES: usize = 128;
const MAGIC: &[u8; 8] = b"WRNLAYR2";
const MAGIC_1: &[u8; 8] = b"WRNLAYR1";

#[derive(Clone, Debug, Default)]
pub(crate) struct Summary {
    pub parent: Option<String>,
    /// The disk layer whose image holds some of this memory layer's pages.
    pub disk: Option<String>,
    pub image_bytes: u64,
    /// How many pages the layer lists, whether or not it stores their bytes.
    pub pages: u64,
    pub file_bytes: u64,
    /// `None` in format 1, which has nothing but records.
    pub(super) sections: Option<Sections>,
}

/// The offsets of what follows the records.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sections {
    pub index: u64,
    pub hashes: u64,
}

impl Summary {
    pub(crate) fn is_format_1(&self) -> bool {
        self.sections.is_none()
    }

    /// The layers that a reader of this one opens next.
    pub(crate) fn beneath(&self) -> impl Iterator<Item = &String> {
        self.parent.iter().chain(&self.disk)
    }

    pub(super) fn encode(&self, name: &str, Sections { index, hashes }: Sections) -> Vec<u8> {
        let has_disk = self.disk.is_some().into();
        let numbers = [self.image_bytes, self.pages, self.file_bytes, index, hashes, has_disk];
        let mut fields = numbers.map(u64::to_le_bytes).concat();
        fields.extend(self.parent.iter().flat_map(|parent| parent.bytes()));
        fields.resize(HEADER_BYTES - 16, 0);
        [MAGIC, &checksum(name, 0, &fields), fields.as_slice()].concat()
    }

    /// `None` if the header is damaged.
    pub(super) fn decode(name: &str, header: &[u8; HEADER_BYTES]) -> Option<Self> {
        let number = |offset| number_at::<8>(header, offset);
        let (sections, disk, parent) = match header.first_chunk()? {
            _ if header[8..16] != checksum(name, 0, &header[16..]) => return None,
            MAGIC => (
                Some(Sections { index: number(40), hashes: number(48) }),
                disk_beside(name).filter(|_| number(56) == 1),
                &header[64..],
            ),
            MAGIC_1 => (None, None, &header[40..]),
            _ => return None,
        };
        // The checksum leaves out the magic. Read in the other format, these fields make no sense.
        let parent = str::from_utf8(parent).ok()?.trim_end_matches('\0');
        let file_bytes = number(32);
        let is_in_order =
            |it: Sections| [HEADER_BYTES as u64, it.index, it.hashes, file_bytes].is_sorted();
        (!parent.contains('\0') && sections.is_none_or(is_in_order)).then(|| Self {
            parent: Some(parent.to_owned()).filter(|name| !name.is_empty()),
            disk,
            image_bytes: number(16),
            pages: number(24),
            file_bytes,
            sections,
        })
    }
}
