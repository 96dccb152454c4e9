mod export;
mod migration;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use crate::layer::Layer;
use crate::*;

const PAGES: usize = 150;
const BYTES: u64 = (PAGES * PAGE) as u64;

fn manifest() -> Manifest {
    Manifest::default()
}

fn open(directory: &Path) -> Arc<Store> {
    Store::open(Filesystem::plain(directory)).unwrap()
}

/// Each fills a page with a byte.
type Writes = BTreeMap<usize, u8>;

fn pages_of(writes: &Writes, image_bytes: u64) -> Pages {
    let mut pages = Pages { file: tempfile::tempfile().unwrap(), ranges: Vec::new(), image_bytes };
    for (page, byte) in writes {
        let offset = (page * PAGE) as u64;
        pages.file.write_all_at(&[*byte; PAGE], offset).unwrap();
        crate::extents::add_range(&mut pages.ranges, offset..offset + PAGE as u64);
    }
    pages
}

fn save(store: &Arc<Store>, id: &str, parent: Option<&str>, writes: &Writes) {
    save_pages(store, id, parent, &[(Image::Disk, pages_of(writes, BYTES))]);
}

/// Returns the size of the layers.
fn save_pages(
    store: &Arc<Store>,
    id: &str,
    parent: Option<&str>,
    images: &[(Image, Pages)],
) -> u64 {
    let (parent, mut draft) = (parent.map(|id| store.hold(id).unwrap()), store.draft(id));
    for (image, pages) in images {
        draft.add(*image, Delta { parent: parent.as_ref(), pages, compare_with: None }).unwrap();
    }
    let machine = r#"{"vmm": "qemu", "vmm_version": "7.2", "cpu": "", "modules": "modules"}"#;
    let machine = (images.len() > 1).then(|| serde_json::from_str(machine).unwrap());
    let size = warren_model::Size { vcpus: 1, memory_mib: 1, disk_mib: 1 };
    draft.publish(&Manifest { machine, size, ..manifest() }, b"devices").unwrap().1
}

/// As a pager reads it: from outside the store, a few pages at a time.
fn memory(store: &Store, id: &str) -> Result<Vec<u8>> {
    let reader = ImageReader::of_memory_in(store.filesystem().path(), id)?.unwrap();
    let mut bytes = vec![1; reader.bytes() as usize];
    for (some, first) in bytes.chunks_mut(7 * PAGE).zip((0..).step_by(7)) {
        reader.read_pages(first, some)?;
    }
    Ok(bytes)
}

fn download(from: &Arc<Store>, to: &Arc<Store>, id: &str) -> Intake {
    let mut intake = to.intake(id);
    for mut part in from.hold(id).unwrap().parts().unwrap() {
        if intake.lacks(&part.name) {
            let beneath = part.parent.into_iter().chain(part.disk).collect();
            std::io::copy(&mut part.file, &mut intake.add(&part.name, beneath, 0).unwrap())
                .unwrap();
        }
    }
    intake
}

fn image(store: &Arc<Store>, id: &str) -> Result<Vec<u8>> {
    Ok(fs::read(store.hold(id)?.flat(Image::Disk)?.1).unwrap())
}

fn forget_cache(directory: &Path) -> Arc<Store> {
    fs::remove_dir_all(directory.join("cache")).unwrap();
    open(directory)
}

#[test]
fn collection_goes_on_during_a_download_and_spares_what_that_will_lie_on() {
    let (here, there) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (store, origin) = (open(here.path()), open(there.path()));
    for store in [&store, &origin] {
        save(store, "parent", None, &[(0, 1)].into());
    }
    save(&origin, "child", Some("parent"), &[(1, 2)].into());
    save(&store, "garbage", None, &[(0, 3)].into());

    let intake = download(&origin, &store, "child");
    store.collect(&["parent".into(), "garbage".into()]).unwrap();
    assert!(!here.path().join("layers/garbage.disk").exists());
    drop(intake.publish().unwrap());
    assert!(image(&store, "child").unwrap() == image(&origin, "child").unwrap());
}

#[test]
fn a_download_can_be_read_before_it_is_stored_but_not_held() {
    let (here, there) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (store, origin) = (open(here.path()), open(there.path()));
    save(&origin, "a", None, &[(3, 1)].into());
    let intake = download(&origin, &store, "a");
    let early = intake.preview(Default::default()).unwrap();
    assert_eq!(early.read().unwrap().1, b"devices");
    assert_eq!(fs::read(early.flat(Image::Disk).unwrap().1).unwrap()[3 * PAGE], 1);
    assert!(!early.is_stored() && store.hold("a").is_err());
    intake.publish().unwrap();
    assert!(early.is_stored());
}

#[derive(Clone, Debug)]
enum Action {
    Save {
        parent: usize,
        disk: Writes,
        memory: Writes,
    },
    Drop(usize),
    Read(usize),
    /// To a second store, which keeps it or not.
    Send(usize, bool),
}

fn action() -> impl Strategy<Value = Action> {
    // With so few different pages, most of the memory is on the disk too.
    let writes = || proptest::collection::btree_map(0..PAGES, 0..40u8, 0..100);
    prop_oneof![
        2 => (any::<usize>(), writes(), writes()).prop_map(|(parent, disk, memory)| Action::Save { parent, disk, memory }),
        2 => any::<usize>().prop_map(Action::Drop),
        1 => any::<usize>().prop_map(Action::Read),
        1 => any::<(usize, bool)>().prop_map(|(which, keeps)| Action::Send(which, keeps)),
    ]
}

/// A checkpoint's id, disk and memory.
type Expected = (String, [Vec<u8>; 2]);

fn is_as_expected(store: &Arc<Store>, (id, expected): &Expected) -> bool {
    [image(store, id).unwrap(), memory(store, id).unwrap()] == *expected
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn dropping_any_checkpoints_of_a_tree_leaves_the_others_whole(actions in proptest::collection::vec(action(), 1..40)) {
        let (directory, elsewhere) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let (store, other) = (open(directory.path()), open(elsewhere.path()));
        let mut model: Vec<Expected> = Vec::new();
        for (step, action) in actions.into_iter().enumerate() {
            match action {
                Action::Save { parent, disk, memory } => {
                    let parent = model.get(parent % model.len().max(1));
                    let mut expected = parent.map_or([0; 2].map(|zero| vec![zero; BYTES as usize]), |it| it.1.clone());
                    for (image, writes) in expected.iter_mut().zip([&disk, &memory]) {
                        writes.iter().for_each(|(page, byte)| image[page * PAGE..][..PAGE].fill(*byte));
                    }
                    let mut images = [(Image::Disk, pages_of(&disk, BYTES)), (Image::Memory, pages_of(&memory, BYTES))];
                    images[1].1.put_first(&[(20, 45), (90, 91)]);
                    save_pages(&store, &step.to_string(), parent.map(|(id, _)| id.as_str()), &images);
                    model.push((step.to_string(), expected));
                }
                _ if model.is_empty() => {}
                Action::Drop(which) => drop(store.collect(&[model.remove(which % model.len()).0]).unwrap()),
                Action::Read(which) => prop_assert!(is_as_expected(&store, &model[which % model.len()])),
                Action::Send(which, keeps) => {
                    let sent = &model[which % model.len()];
                    if other.hold(&sent.0).is_err() {
                        download(&store, &other, &sent.0).publish().unwrap();
                    }
                    prop_assert!(is_as_expected(&other, sent));
                    other.collect(&Vec::from_iter((!keeps).then(|| sent.0.clone()))).unwrap();
                }
            }
        }
        let store = forget_cache(directory.path());
        prop_assert!(model.iter().all(|expected| is_as_expected(&store, expected)));
        // Only a dead layer with several children may stay.
        prop_assert!(names_in(&store.layers).unwrap().len() <= 2 * (2 * model.len()).saturating_sub(1));
        store.collect(&model.into_iter().map(|(id, _)| id).collect::<Vec<_>>()).unwrap();
        prop_assert_eq!(names_in(&store.layers).unwrap(), Vec::<String>::new());
    }
}

/// Pages that do not compress, the same for the same seed.
fn noise(seed: u64, first_page: usize, pages: usize) -> Pages {
    let words = (0..(pages * PAGE / 8) as u64)
        .map(|word| xxhash_rust::xxh3::xxh3_64_with_seed(&word.to_le_bytes(), seed).to_le_bytes());
    let mut image = pages_of(&Writes::new(), 64 << 20);
    let start = (first_page * PAGE) as u64;
    image.file.write_all_at(&Vec::from_iter(words.flatten()), start).unwrap();
    image.ranges.push(start..start + (pages * PAGE) as u64);
    image
}

#[test]
fn a_page_is_stored_once_whether_the_disk_got_it_now_or_earlier() {
    let directory = TempDir::new().unwrap();
    let (store, file_bytes) = (open(directory.path()), 256 * PAGE as u64);
    let written = [(Image::Disk, noise(1, 10, 256)), (Image::Memory, noise(1, 700, 256))];
    assert!(save_pages(&store, "written", None, &written) < file_bytes * 101 / 100);
    let read = [(Image::Disk, noise(0, 0, 0)), (Image::Memory, noise(1, 3000, 256))];
    assert!(save_pages(&store, "read", Some("written"), &read) < 1000);
    let bytes = memory(&store, "read").unwrap();
    let on_disk = &image(&store, "read").unwrap()[10 * PAGE..][..256 * PAGE];
    assert!([700, 3000].iter().all(|page| bytes[page * PAGE..].starts_with(on_disk)));
}

#[test]
fn a_deleted_file_is_freed_though_dead_memory_referred_to_it() {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path());
    let mut cached = noise(1, 0, 100);
    let heap = noise(2, 100, 9000);
    crate::pages::copy_ranges(&heap.file, &cached.file, &heap.ranges).unwrap();
    cached.ranges.extend(heap.ranges);
    save_pages(&store, "a", None, &[(Image::Disk, noise(1, 0, 4000)), (Image::Memory, cached)]);
    let erased = pages_of(&(0..4000).map(|page| (page, 0)).collect(), 64 << 20);
    save_pages(&store, "b", Some("a"), &[(Image::Disk, erased), (Image::Memory, noise(3, 0, 1))]);
    let before = memory(&store, "b").unwrap();
    assert!(store.collect(&["a".into()]).unwrap()["b"] < 9200 * PAGE as u64);
    assert!(memory(&store, "b").unwrap() == before);
}

#[test]
fn a_damaged_page_fails_alone_and_only_when_it_is_read() {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path());
    save_pages(
        &store,
        "a",
        None,
        &[(Image::Disk, noise(1, 0, 0)), (Image::Memory, noise(2, 0, 99))],
    );
    let layer = File::options().write(true).open(store.layers.join("a.memory")).unwrap();
    layer.write_all_at(b"damage", 50 * PAGE as u64).unwrap();
    let reader = ImageReader::of_memory_in(directory.path(), "a").unwrap().unwrap();
    let fails = |page: &u32| reader.read_pages(*page, &mut [0; PAGE]).is_err();
    assert_eq!(Vec::from_iter((0..200).filter(fails)), [48, 49, 50, 51]);
    let checkpoint = store.hold("a").unwrap();
    assert!(!checkpoint.is_damaged());
    assert!(checkpoint.verify_memory().is_err() && checkpoint.is_damaged());
}

#[test]
fn any_flipped_or_missing_byte_is_detected() {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path());
    save(&store, "a", None, &[(1, 7)].into());
    save(&store, "b", Some("a"), &[(1, 0), (2, 9), (90, 9)].into());
    for file in
        ["layers/a.disk", "layers/b.disk", "checkpoints/b"].map(|file| directory.path().join(file))
    {
        let sound = fs::read(&file).unwrap();
        for offset in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[offset] ^= 0x10;
            for bytes in [&flipped[..], &sound[..offset]] {
                fs::write(&file, bytes).unwrap();
                let checkpoint = store.hold("b").unwrap();
                let verified = checkpoint.read().and_then(|_| {
                    checkpoint.image(Image::Disk)?.layers().into_iter().try_for_each(Layer::verify)
                });
                assert!(matches!(verified, Err(Error::Damaged { .. })), "{file:?} at {offset}");
            }
        }
        fs::write(&file, sound).unwrap();
    }
    assert_eq!(image(&store, "b").unwrap()[2 * PAGE], 9);
}

#[test]
fn a_cached_image_that_was_written_to_is_built_again() {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path());
    save(&store, "a", None, &[(0, 7)].into());
    let (_, path) = store.hold("a").unwrap().flat(Image::Disk).unwrap();
    fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    File::options().write(true).open(path).unwrap().write_all_at(b"damage", 0).unwrap();
    assert_eq!(image(&store, "a").unwrap()[..6], [7; 6]);
}

#[test]
fn nothing_is_collected_while_it_is_held_or_backed_up() {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path());
    save(&store, "a", None, &[(0, 7)].into());
    let collected = || !store.collect(&["a".into()]).unwrap().contains_key("a");
    let hold = store.hold("a").unwrap();
    assert!(!collected());
    let backup = Backup::begin(directory.path()).unwrap();
    drop(hold);
    assert!(!collected());
    drop(backup);
    assert!(collected());
}

/// Scribbles on a disk for some generations, and checks each checkpoint's bytes and size.
fn track_generations(store: &Arc<Store>) {
    save(store, "0", None, &(0..100).map(|page| (page, 1)).collect());
    let mut base = store.hold("0").unwrap();
    let vm = TempDir::new_in(store.filesystem().path()).unwrap();
    let disk = Disk::create(vm.path(), &base, 2 * BYTES).unwrap();
    let live = File::options().write(true).open(vm.path().join(Disk::LIVE)).unwrap();
    let mut expected = Vec::new();
    for generation in 1..=20u8 {
        for page in [3, usize::from(generation) * 13] {
            live.write_all_at(&[generation % 5; 100], (page * PAGE + 17) as u64).unwrap();
        }
        if generation % 7 == 0 {
            disk.reset_shadow(Some(&base)).unwrap();
        }
        let changes = disk
            .changes(disk.file_for_changes().unwrap(), store.filesystem().has_reflinks())
            .unwrap();
        expected.push(fs::read(vm.path().join(Disk::LIVE)).unwrap());
        // The guest runs on while the checkpoint is written.
        live.write_all_at(&[generation], 3 * PAGE as u64).unwrap();

        let mut draft = store.draft(&generation.to_string());
        draft
            .add(
                Image::Disk,
                Delta { parent: Some(&base), pages: &changes, compare_with: Some(disk.shadow()) },
            )
            .unwrap();
        base = draft.publish(&manifest(), &[]).unwrap().0;
        disk.settle(&changes).unwrap();
        assert!(store.index.lock().layers[&format!("{generation}.disk")].pages <= 2);
    }
    for (expected, generation) in expected.iter().zip(1..) {
        assert!(
            image(store, &format!("{generation}")).unwrap() == *expected,
            "generation {generation}"
        );
    }
}

#[test]
fn a_disk_in_a_plain_directory_stores_only_what_changed() {
    track_generations(&open(TempDir::new().unwrap().path()));
}

#[test]
fn a_disk_on_a_filesystem_with_reflinks_stores_only_what_changed_and_the_filesystem_grows() {
    if !rustix::process::geteuid().is_root() {
        let _ = std::io::Write::write_all(
            &mut std::io::stderr(),
            b"SKIPPED: mounting a volume needs root\n",
        );
        return;
    }
    let directory = TempDir::new_in("/var/tmp").unwrap();
    let path = directory.path().join("store");
    let outcome = std::panic::catch_unwind(|| {
        let store = Store::open(Filesystem::open(&path).unwrap()).unwrap();
        assert!(store.filesystem().has_reflinks());
        track_generations(&store);
        store.make_room(4 << 30).unwrap();
        assert!(store.filesystem().free_bytes() > 5 << 30);
    });
    Filesystem::unmount(&path).unwrap();
    outcome.unwrap();
}
