//! Calls that no kernel would send. These run unconfined, so they test the server's own checks.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use nfs3_types::nfs3::*;
use nfs3_types::xdr_codec::Pack;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::io::Errno;

use super::export::{Export, Server};
use super::handle::{self, Handle};
use super::rpc;
use crate::worker::space::Space;

fn serve(home: &Path, is_writable: bool) -> (Server, nfs_fh3) {
    fs::create_dir_all(home.join("files")).unwrap();
    let space = Space::new(is_writable.then(|| tempfile::tempfile().unwrap()), 1 << 20);
    let export = Export::new("one", File::open(home.join("files")).unwrap(), space).unwrap();
    let server = Server::new(vec![export], |_| Ok(()));
    let root = server.root_handle(b"/one/1/2").unwrap();
    (server, root)
}

fn place(dir: &nfs_fh3, name: &str) -> diropargs3<'static> {
    diropargs3 { dir: dir.clone(), name: name.as_bytes().to_vec().into() }
}

fn look_up(server: &Server, dir: &nfs_fh3, name: &str) -> std::io::Result<nfs_fh3> {
    Ok(server.lookup(LOOKUP3args { what: place(dir, name) })?.object)
}

fn read(server: &Server, file: &nfs_fh3) -> Result<Vec<u8>, Option<Errno>> {
    let read = server.read(READ3args { file: file.clone(), offset: 0, count: 100 });
    read.map(|it| it.data.to_vec()).map_err(|error| Errno::from_io_error(&error))
}

#[test]
fn no_name_link_or_forged_handle_leaves_the_volume() {
    let home = tempfile::tempdir().unwrap();
    let (server, root) = serve(home.path(), true);
    let secret = home.path().join("secret");
    fs::write(&secret, "outside").unwrap();
    symlink(&secret, home.path().join("files/file")).unwrap();
    symlink("..", home.path().join("files/up")).unwrap();

    for name in ["..", "../secret", "up/secret", secret.to_str().unwrap(), ""] {
        assert!(look_up(&server, &root, name).is_err(), "{name}");
    }
    assert!(look_up(&server, &look_up(&server, &root, "up").unwrap(), "secret").is_err());
    assert!(read(&server, &look_up(&server, &root, "file").unwrap()).is_err());
    let truncate = sattr3 { size: Nfs3Option::Some(0), ..sattr3::default() };
    let create = CREATE3args { where_: place(&root, "file"), how: createhow3::UNCHECKED(truncate) };
    assert!(server.create(create).is_err());

    let forge = |path: &Path| {
        let (file, metadata) = (File::open(path).unwrap(), path.metadata().unwrap());
        let generation = handle::generation(&file, &metadata);
        Handle { inode: metadata.ino(), generation, ..Handle::decode(&root).unwrap() }.encode()
    };
    assert_eq!(read(&server, &forge(&secret)), Err(Some(Errno::STALE)));
    fs::rename(&secret, home.path().join("files/moved")).unwrap();
    assert_eq!(read(&server, &forge(&home.path().join("files/moved"))).unwrap(), b"outside");
    assert!(server.root_handle(b"/other/1/2").is_none());
}

#[test]
fn a_handle_follows_its_file_to_a_new_server_and_never_finds_its_successor() {
    let home = tempfile::tempdir().unwrap();
    let (first, root) = serve(home.path(), true);
    let files = home.path().join("files");
    fs::write(files.join("file"), "old").unwrap();
    let file = look_up(&first, &root, "file").unwrap();
    fs::create_dir(files.join("deep"))
        .and(fs::rename(files.join("file"), files.join("deep/moved")))
        .unwrap();

    let (second, _) = serve(home.path(), false);
    assert_eq!([&first, &second].map(|it| read(it, &file).unwrap()), [b"old"; 2]);
    let refusal = second.remove(REMOVE3args { object: place(&root, "deep") }).unwrap_err();
    assert_eq!(Errno::from_io_error(&refusal), Some(Errno::ROFS));

    let successor = Handle { generation: 7, ..Handle::decode(&file).unwrap() };
    assert_eq!(read(&second, &successor.encode()), Err(Some(Errno::STALE)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_call_is_answered_and_stays_within_the_size(
        procedure in 0..23_u32,
        is_for_file: bool,
        words in vec(prop_oneof![4 => 0..3_u32, 1 => Just(0x6100_0000), 1 => any::<u32>()], 0..16),
    ) {
        let home = tempfile::tempdir().unwrap();
        let (server, root) = serve(home.path(), true);
        let path = home.path().join("files/file");
        fs::write(&path, "").unwrap();
        let head = [9, 0, 2, PROGRAM, VERSION, procedure, 0, 0, 0, 0];
        let mut call = head.map(u32::to_be_bytes).concat();
        if is_for_file { look_up(&server, &root, "file").unwrap() } else { root }.pack(&mut call).unwrap();
        call.extend(words.into_iter().flat_map(u32::to_be_bytes));
        prop_assert_eq!(&rpc::answer(&server, &call).unwrap()[4..8], &call[..4]);
        prop_assert!(path.metadata().unwrap().len() <= 1 << 20);
    }
}
