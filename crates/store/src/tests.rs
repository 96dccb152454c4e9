use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;
use tempfile::TempDir;

use crate::{PAGE, *};

const PAGES: usize = 150;
const BYTES: u64 = (PAGES * PAGE) as u64;

fn manifest() -> Manifest {
    Manifest {
        created_unix_ms: 0,
        size: warren_model::Size::default(),
        machine: None,
        template: false,
        names: None,
    }
}

fn open(directory: &Path) -> Arc<Store> {
    Store::open(Filesystem::plain(directory)).unwrap()
}

/// Saves a checkpoint in which each of `writes` fills a page with a byte.
fn save(store: &Arc<Store>, id: &str, parent: Option<&str>, writes: &BTreeMap<usize, u8>) {
    let file = tempfile::tempfile().unwrap();
    let mut ranges = Vec::new();
    for (page, byte) in writes {
        let offset = (page * PAGE) as u64;
        file.write_all_at(&[*byte; PAGE], offset).unwrap();
        crate::extents::add_range(&mut ranges, offset..offset + PAGE as u64);
    }
    let parent = parent.map(|id| store.hold(id).unwrap());
    let mut draft = store.draft(id);
    let pages = Pages { file, ranges, image_bytes: BYTES };
    draft
        .add(Image::Disk, Delta { parent: parent.as_ref(), pages: &pages, compare_with: None })
        .unwrap();
    draft.publish(&manifest(), b"devices").unwrap();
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

    let mut intake = store.intake("child");
    for mut part in origin.hold("child").unwrap().parts().unwrap() {
        if intake.lacks(&part.name) {
            std::io::copy(&mut part.file, &mut intake.add(&part.name, part.parent, 0).unwrap())
                .unwrap();
        }
    }
    store.collect(&["parent".into(), "garbage".into()]).unwrap();
    assert!(!here.path().join("layers/garbage.disk").exists());
    drop(intake.publish().unwrap());
    assert!(image(&store, "child").unwrap() == image(&origin, "child").unwrap());
}

#[derive(Clone, Debug)]
enum Action {
    Save { parent: usize, writes: BTreeMap<usize, u8> },
    Drop(usize),
    Read(usize),
}

fn action() -> impl Strategy<Value = Action> {
    let writes = proptest::collection::btree_map(0..PAGES, 0..3u8, 0..100);
    prop_oneof![
        (any::<usize>(), writes).prop_map(|(parent, writes)| Action::Save { parent, writes }),
        any::<usize>().prop_map(Action::Drop),
        any::<usize>().prop_map(Action::Read),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn dropping_any_checkpoints_of_a_tree_leaves_the_others_whole(actions in proptest::collection::vec(action(), 1..40)) {
        let directory = TempDir::new().unwrap();
        let store = open(directory.path());
        let mut model: Vec<(String, Vec<u8>)> = Vec::new();
        for (step, action) in actions.into_iter().enumerate() {
            match action {
                Action::Save { parent, writes } => {
                    let parent = model.get(parent % model.len().max(1));
                    let mut expected = parent.map_or(vec![0; BYTES as usize], |(_, bytes)| bytes.clone());
                    writes.iter().for_each(|(page, byte)| expected[page * PAGE..][..PAGE].fill(*byte));
                    save(&store, &step.to_string(), parent.map(|(id, _)| id.as_str()), &writes);
                    model.push((step.to_string(), expected));
                }
                Action::Drop(which) if !model.is_empty() => drop(store.collect(&[model.remove(which % model.len()).0]).unwrap()),
                Action::Read(which) if !model.is_empty() => {
                    let (id, expected) = &model[which % model.len()];
                    prop_assert!(image(&store, id).unwrap() == *expected);
                }
                _ => {}
            }
        }
        let store = forget_cache(directory.path());
        for (id, expected) in &model {
            prop_assert!(image(&store, id).unwrap() == *expected);
        }
        // Only a dead layer with several children may stay.
        prop_assert!(names_in(&store.layers).unwrap().len() <= (2 * model.len()).saturating_sub(1));
        store.collect(&model.into_iter().map(|(id, _)| id).collect::<Vec<_>>()).unwrap();
        prop_assert_eq!(names_in(&store.layers).unwrap(), Vec::<String>::new());
    }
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
                let outcome = store.hold("b").unwrap().read().and_then(|_| image(&store, "b"));
                assert!(matches!(outcome, Err(Error::Damaged { .. })), "{file:?} at {offset}");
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
fn nothing_is_collected_while_it_is_held_or_exported() {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path());
    save(&store, "a", None, &[(0, 7)].into());
    let collected = || !store.collect(&["a".into()]).unwrap().contains_key("a");
    let hold = store.hold("a").unwrap();
    assert!(!collected());
    let export = Export::begin(directory.path()).unwrap();
    drop(hold);
    assert!(!collected());
    drop(export);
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
        let changes = disk.changes(store.filesystem().has_reflinks()).unwrap();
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
