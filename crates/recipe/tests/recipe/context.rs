use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use warren_recipe::archive::{Destination, unpack};
use warren_recipe::{Placement, format_empty_disk, pack_context};

use crate::recorder::{Recorder, names};

#[test]
fn dockerignore_is_read_as_docker_reads_it() {
    let recorder = Recorder::new();
    for name in "a.md keep.md sub/b.md sub/c.pyc out/x out/y/keep out/z/drop v1 va".split(' ') {
        recorder.write(name, "");
    }
    recorder.write(
        ".dockerignore",
        "\u{feff}*.md\r\n!keep.md\n#va\n **/*.pyc\n/out/\n!out/*/keep\nv[0-9]\n.*",
    );
    let mut bytes = Vec::new();
    pack_context(recorder.folder.path(), &mut bytes).unwrap();
    assert_eq!(
        names(&bytes),
        ["", "keep.md", "out", "out/y", "out/y/keep", "sub", "sub/b.md", "va"]
    );
}

#[tokio::test]
async fn links_and_dots_in_a_context_never_reach_the_host() {
    let (recorder, outside) = (Recorder::new(), Recorder::new());
    let secret = outside.write("secret", "");
    symlink(outside.folder.path(), recorder.folder.path().join("link")).unwrap();
    for source in ["link/secret".into(), "link/*".into(), format!("../../..{}", secret.display())] {
        let error = recorder.build(&format!("FROM scratch\nCOPY {source} /")).await.unwrap_err();
        assert!(error.detail.contains("there is no"), "{error}");
    }
}

#[tokio::test]
async fn copy_and_add_put_files_where_docker_does() {
    let (recorder, root) = (Recorder::new(), tempfile::tempdir().unwrap());
    recorder.write("src/deep/a", "a");
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    pack_context(recorder.folder.path(), &mut packed).unwrap();
    packed.flush().unwrap();
    recorder.write("src.tgz", packed.finish().unwrap());
    let text = "FROM scratch\nENV V=a\nWORKDIR /w\nCOPY src tree\nCOPY src/deep/a tree\nADD src.tgz /added\n\
        COPY --chmod=700 s*/deep/? renamed\nCOPY <<E /text\n$V\nE";
    recorder.build(text).await.unwrap();
    let me = root.path().metadata().unwrap();
    for (placement, bytes) in &recorder.record().archives {
        let to = match placement {
            Placement::Directory { path, .. } => Destination::Directory(path),
            Placement::File { path, .. } => Destination::File(path),
            Placement::Root => panic!("scratch needs no import"),
        };
        unpack(root.path(), to, Some((me.uid(), me.gid())), &bytes[..]).unwrap();
    }
    for name in ["w/tree/deep/a", "w/tree/a", "added/src/deep/a", "w/renamed", "text"] {
        assert_eq!(fs::read_to_string(root.path().join(name)).unwrap().trim(), "a", "{name}");
    }
    assert_eq!(root.path().join("w/renamed").metadata().unwrap().mode() & 0o777, 0o700);
}

#[test]
fn the_empty_disk_is_a_sound_file_system() {
    let disk = tempfile::NamedTempFile::new().unwrap();
    format_empty_disk(disk.path()).unwrap();
    assert!(
        Command::new("/sbin/e2fsck").arg("-fn").arg(disk.path()).output().unwrap().status.success()
    );
}
