use std::io::{Read, Write};

use lz4_flex::frame::{FrameDecoder, FrameEncoder};
use ring::digest::{SHA256, digest};

use super::*;

const MIB: u64 = 1 << 20;

/// A checkpoint of two layers for each image, and its export.
fn exported(store: &Arc<Store>) -> Vec<u8> {
    let layer = |writes: &[(usize, u8)]| pages_of(&writes.iter().copied().collect(), MIB);
    save_pages(store, "modules", None, &[(Image::Disk, layer(&[(0, 5)]))]);
    let first = [(Image::Disk, layer(&[(1, 1), (2, 2)])), (Image::Memory, layer(&[(255, 3)]))];
    save_pages(store, "a", None, &first);
    let second = [(Image::Disk, layer(&[(1, 0)])), (Image::Memory, layer(&[(7, 2)]))];
    save_pages(store, "b", Some("a"), &second);
    let (mut file, modules) = (Vec::new(), store.hold("modules").unwrap());
    store.hold("b").unwrap().export(Some(&modules), "details".into(), &mut file).unwrap();
    file
}

fn import(store: &Store, file: &[u8]) -> Result<Imported> {
    Import::begin(file)?.finish(store, true, |_| Ok(()))
}

fn contents(imported: &Imported) -> [Vec<u8>; 2] {
    [&imported.disk, &imported.memory.as_ref().unwrap().pages].map(|pages| {
        let mut bytes = vec![0; pages.image_bytes as usize];
        pages.file.read_pages(0, &mut bytes).map(|()| bytes).unwrap()
    })
}

#[test]
fn an_export_comes_back_whole_or_is_refused() {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path());
    let file = exported(&store);
    let expected = [image(&store, "b").unwrap(), memory(&store, "b").unwrap()];
    let imported = import(&store, &file).unwrap();
    assert!(contents(&imported) == expected);
    assert_eq!(imported.header.details, "details");
    assert_eq!(imported.memory.unwrap().device_state, b"devices");

    for offset in 0..file.len() {
        let mut flipped = file.clone();
        flipped[offset] ^= 0x10;
        for bad in [&flipped[..], &file[..offset]] {
            match import(&store, bad) {
                // Some changes to the compressed bytes change nothing that they hold.
                Ok(imported) => assert!(contents(&imported) == expected, "at {offset}"),
                Err(error) => assert!(matches!(error, Error::BadExport(_)), "{error} at {offset}"),
            }
        }
    }
    assert!(matches!(import(&store, &file.repeat(2)), Err(Error::BadExport(_))));
}

#[test]
fn a_forged_export_stays_within_the_size_that_it_declares() {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path());
    let (file, mut plain) = (exported(&store), Vec::new());
    FrameDecoder::new(&file[8..]).read_to_end(&mut plain).unwrap();
    plain.truncate(plain.len() - 32);
    // The disk's size, and its first run's page and length, follow the device state.
    let disk = plain.windows(7).position(|it| it == b"devices").unwrap() + 7;
    let forge = |offset: usize, number: u32| {
        let (mut plain, mut frame) = (plain.clone(), FrameEncoder::new(file[..8].to_vec()));
        plain[offset..offset + 4].copy_from_slice(&number.to_le_bytes());
        frame.write_all(&[&plain, digest(&SHA256, &plain).as_ref()].concat()).unwrap();
        import(&store, &frame.finish().unwrap()).map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(forge(disk + 8, 255), Ok(()));
    for (offset, number, cause) in [
        (0, u32::MAX, "too long"),
        (disk, 2 << 20, "wrong size"),
        (disk, 0, "wrong size"),
        (disk + 8, 256, "out of place"),
        (disk + 8, u32::MAX, "out of place"),
        (disk + 12, 100, "out of place"),
        (disk + 12, u32::MAX, "too long"),
    ] {
        assert!(forge(offset, number).unwrap_err().contains(cause), "{offset} {number}");
    }
}
