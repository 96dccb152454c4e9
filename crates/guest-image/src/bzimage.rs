//! Takes the uncompressed ELF, which both VMMs boot, out of a `vmlinuz`.
//!
//! The offsets are those of the x86 boot protocol, version 2.08 and later.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

/// A kernel with full debug information is about half of this.
pub(crate) const MAX_KERNEL_BYTES: usize = 2 << 30;

const SETUP_SECTORS: usize = 0x1f1;
const HEADER_MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR_BYTES: usize = 512;

const ELF_MACHINE: usize = 18;
const X86_64: [u8; 2] = [62, 0];

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const LZ4_MAGIC: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_BLOCK_BYTES: usize = 8 << 20;
const OTHER_COMPRESSIONS: &[(&[u8], &str)] = &[
    (b"\xfd7zXZ", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"BZh", "bzip2"),
    (b"\x5d\0\0", "LZMA"),
    (b"\x89LZO", "LZO"),
];

/// Accepts an ELF, or a bzImage that is compressed with LZ4 or gzip.
pub(crate) fn to_elf(image: Vec<u8>) -> Result<Vec<u8>> {
    let is_elf = |bytes: &[u8]| bytes.starts_with(b"\x7fELF");
    let elf = if is_elf(&image) { image } else { decompress(payload(&image)?)? };
    ensure!(is_elf(&elf) && field(&elf, ELF_MACHINE) == Some(X86_64), "it is not for x86-64");
    Ok(elf)
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn payload(image: &[u8]) -> Result<&[u8]> {
    ensure!(field(image, HEADER_MAGIC) == Some(*b"HdrS"), "it is neither an ELF nor a bzImage");
    let number = |offset| Some(u32::from_le_bytes(field(image, offset)?) as usize);
    let locate = || {
        let setup_bytes = (usize::from(*image.get(SETUP_SECTORS)?) + 1) * SECTOR_BYTES;
        image.get(setup_bytes + number(PAYLOAD_OFFSET)?..)?.get(..number(PAYLOAD_LENGTH)?)
    };
    locate().context("it is cut short")
}

fn decompress(payload: &[u8]) -> Result<Vec<u8>> {
    // Whatever the compression, the payload ends with the size of its content.
    let (stream, size) = payload.split_last_chunk().context("its payload is empty")?;
    let size = u32::from_le_bytes(*size) as usize;
    ensure!(size <= MAX_KERNEL_BYTES, "it unpacks to more than {} GiB", MAX_KERNEL_BYTES >> 30);

    let elf = if let Some(blocks) = stream.strip_prefix(LZ4_MAGIC) {
        unpack_lz4(blocks, size).context("its LZ4 payload is damaged")?
    } else if stream.starts_with(GZIP_MAGIC) {
        let mut elf = Vec::new();
        let mut decoder = flate2::read::GzDecoder::new(payload).take(size as u64 + 1);
        decoder.read_to_end(&mut elf).context("its gzip payload is damaged")?;
        elf
    } else {
        let known = OTHER_COMPRESSIONS.iter().find(|(magic, _)| stream.starts_with(magic));
        bail!(
            "it is compressed with {}, and only LZ4 and gzip are read; give the uncompressed \
             vmlinux, which Linux's scripts/extract-vmlinux makes",
            known.map_or("an unknown method", |(_, name)| name)
        );
    };
    ensure!(elf.len() == size, "its payload does not unpack to the size that it states");
    Ok(elf)
}

/// Linux uses LZ4's legacy framing: blocks that each follow their length.
fn unpack_lz4(mut blocks: &[u8], size: usize) -> Option<Vec<u8>> {
    let mut elf = Vec::new();
    let mut buffer = vec![0; LZ4_BLOCK_BYTES];
    while !blocks.is_empty() && elf.len() <= size {
        let (length, rest) = blocks.split_first_chunk()?;
        let (block, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let unpacked = lz4_flex::block::decompress_into(block, &mut buffer).ok()?;
        elf.extend_from_slice(&buffer[..unpacked]);
        blocks = rest;
    }
    Some(elf)
}

#[cfg(test)]
pub(crate) mod tests {
    use std::io::Write;

    use super::*;

    pub(crate) fn elf(content: &str) -> Vec<u8> {
        [b"\x7fELF", &[0; 14][..], &X86_64, content.as_bytes()].concat()
    }

    fn bzimage(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 3 * SECTOR_BYTES + 7];
        image[SETUP_SECTORS] = 2;
        image[HEADER_MAGIC..][..4].copy_from_slice(b"HdrS");
        image[PAYLOAD_OFFSET] = 7;
        image[PAYLOAD_LENGTH..][..4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        [&image, payload].concat()
    }

    fn lz4(content: &[u8]) -> Vec<u8> {
        let mut payload = LZ4_MAGIC.to_vec();
        for block in content.chunks(16).map(lz4_flex::block::compress) {
            payload.extend((block.len() as u32).to_le_bytes());
            payload.extend(block);
        }
        payload.extend((content.len() as u32).to_le_bytes());
        payload
    }

    #[test]
    fn elf_lz4_and_gzip_kernels_give_the_same_elf() {
        let elf = elf("the kernel's text");
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&elf).unwrap();
        for image in [elf.clone(), bzimage(&lz4(&elf)), bzimage(&gzip.finish().unwrap())] {
            assert_eq!(to_elf(image).unwrap(), elf);
        }
    }

    #[test]
    fn every_truncation_is_refused() {
        let payload = lz4(&elf("the kernel's text"));
        let image = bzimage(&payload);
        assert!((0..image.len()).all(|end| to_elf(image[..end].to_vec()).is_err()));
        assert!((0..payload.len()).all(|end| to_elf(bzimage(&payload[..end])).is_err()));
    }

    #[test]
    fn another_compression_is_refused_by_name() {
        let error = to_elf(bzimage(b"\x28\xb5\x2f\xfd....\x10\0\0\0")).unwrap_err();
        assert!(error.to_string().contains("compressed with zstd"), "{error}");
    }

    #[test]
    fn another_architecture_is_refused() {
        let mut arm = elf("");
        arm[ELF_MACHINE] = 183;
        assert_eq!(to_elf(arm).unwrap_err().to_string(), "it is not for x86-64");
    }
}
