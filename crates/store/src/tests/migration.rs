//! Layers of format 1. `tests/test_upgrade.py` does the same with files that the release wrote.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::*;

/// Replaces a layer with one of format 1, written as `docs/storage.md` describes it.
fn write_format_1(store: &Store, name: &str, parent: &str, writes: &Writes) {
    let checksum = |offset: usize, bytes: &[u8]| {
        xxh3_64_with_seed(bytes, xxh3_64_with_seed(name.as_bytes(), offset as u64)).to_le_bytes()
    };
    let mut file = vec![0; 128];
    let (zeros, others): (Vec<_>, Vec<_>) = writes.iter().rev().partition(|(_, byte)| **byte == 0);
    for pages in others.chunks(64).chain([&zeros[..]]).filter(|pages| !pages.is_empty()) {
        let bytes = Vec::from_iter(pages.iter().flat_map(|(_, byte)| [**byte; PAGE]));
        let packed = if bytes[0] == 0 { Vec::new() } else { lz4_flex::block::compress(&bytes) };
        let numbers = [pages.len(), packed.len()].into_iter().chain(pages.iter().map(|it| *it.0));
        let mut record = Vec::from_iter(numbers.flat_map(|number| (number as u32).to_le_bytes()));
        record.extend(packed);
        record.extend(checksum(file.len(), &record));
        file.extend(record);
    }
    let mut fields = [BYTES, writes.len() as u64, file.len() as u64].map(u64::to_le_bytes).concat();
    fields.extend(parent.bytes());
    fields.resize(112, 0);
    file.splice(..128, [b"WRNLAYR1", &checksum(0, &fields), fields.as_slice()].concat());
    fs::write(store.layers.join(name), file).unwrap();
}

/// Two checkpoints in format 1, and what the second one holds.
fn old_store(directory: &Path) -> (Arc<Store>, Expected) {
    let store = open(directory);
    let first: Writes = (0..PAGES).map(|page| (page, page as u8 + 1)).collect();
    let second = Writes::from([(3, 0), (4, 0), (70, 200), (149, 9)]);
    for (id, parent, writes) in [("a", None, &first), ("b", Some("a"), &second)] {
        let images = [Image::Disk, Image::Memory].map(|image| (image, pages_of(writes, BYTES)));
        save_pages(&store, id, parent, &images);
    }
    let expected = ("b".to_owned(), [image(&store, "b").unwrap(), memory(&store, "b").unwrap()]);
    for image in [Image::Disk, Image::Memory] {
        write_format_1(&store, &image.layer_of("a"), "", &first);
        write_format_1(&store, &image.layer_of("b"), &image.layer_of("a"), &second);
    }
    (forget_cache(directory), expected)
}

fn old_layers(store: &Store) -> Vec<String> {
    let is_old =
        |name: &String| fs::read(store.layers.join(name)).unwrap().starts_with(b"WRNLAYR1");
    names_in(&store.layers).unwrap().into_iter().filter(is_old).collect()
}

#[test]
fn a_store_is_whole_at_every_step_of_its_migration_and_the_next_server_finishes_it() {
    for steps in 0..4 {
        let directory = TempDir::new().unwrap();
        let (store, expected) = old_store(directory.path());
        for layer in ["b.disk", "b.memory", "a.memory"].iter().take(steps) {
            store.rewrite(layer, 1).unwrap();
        }
        let store = forget_cache(directory.path());
        assert_eq!(old_layers(&store).len(), 4 - steps);
        assert!(is_as_expected(&store, &expected));
        store.collect(&[]).unwrap();
        assert_eq!(old_layers(&store), Vec::<String>::new());
        assert!(is_as_expected(&forget_cache(directory.path()), &expected));
    }
}

#[test]
fn a_damaged_old_layer_is_never_read_or_rewritten_and_stops_no_other() {
    let directory = TempDir::new().unwrap();
    let (store, _) = old_store(directory.path());
    let (file, path) =
        (fs::read(store.layers.join("b.memory")).unwrap(), store.layers.join("b.memory"));
    for offset in 0..file.len() {
        let mut flipped = file.clone();
        // This also turns the magic into that of format 2.
        flipped[offset] ^= 3;
        fs::write(&path, flipped).unwrap();
        assert!(matches!(memory(&store, "b"), Err(Error::Damaged { .. })), "at {offset}");
    }
    store.collect(&[]).unwrap();
    assert_eq!((old_layers(&store), store.damaged_layers()), (vec!["b.memory".to_owned()], 1));
}
