//! Images from real tools and a real registry, against what umoci makes of them.

use std::fs;
use std::io::{BufRead, BufReader, Write, stderr};
use std::path::Path;
use std::process::{Command, Stdio};

use warren_recipe::Credentials;
use warren_recipe::archive::{Destination, unpack};

use crate::recorder::Recorder;

fn helper(action: &str, folder: &Path) -> Command {
    let mut command = Command::new("python3");
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests"));
    command.args(["-Bm", "images", action]).arg(folder);
    command
}

fn describe(root: &Path) -> Vec<String> {
    let output = helper("describe", root).output().unwrap();
    assert!(output.status.success());
    output.stdout.lines().map(Result::unwrap).collect()
}

fn assert_imported(recorder: &Recorder, expected: &[String]) {
    let root = tempfile::tempdir().unwrap();
    unpack(root.path(), Destination::Directory("/"), None, &recorder.record().archives[0].1[..])
        .unwrap();
    let found = describe(root.path());
    let only =
        |a: &[String], b: &[String]| Vec::from_iter(a.iter().filter(|it| !b.contains(it)).cloned());
    assert_eq!((only(&found, expected), only(expected, &found)), (vec![], vec![]));
}

#[tokio::test]
async fn every_source_gives_the_tree_that_umoci_gives() {
    let skip =
        |reason: &str| writeln!(stderr(), "SKIPPED the comparison with umoci: {reason}").unwrap();
    if !rustix::process::geteuid().is_root() {
        return skip("it needs root");
    }
    let folder = tempfile::tempdir().unwrap();
    let mut server = helper("serve", folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    match line.split_once(' ').unwrap() {
        ("missing", _) => skip(&line),
        (public, private) => check_sources(folder.path(), public, private).await,
    }
    assert!(server.wait().unwrap().success());
}

async fn check_sources(folder: &Path, public: &str, private: &str) {
    let expected = describe(&folder.join("umoci/rootfs"));
    assert!(expected.iter().any(|line| line.contains("security.capability")));
    for archive in ["docker.tar", "zstd.tar"] {
        let recorder = Recorder::new();
        recorder.import(&folder.join(archive)).await.unwrap();
        assert_imported(&recorder, &expected);
    }
    let zstd = fs::read(folder.join("zstd.tar")).unwrap();
    assert!(zstd.windows(8).any(|bytes| bytes == b"tar+zstd"));

    let mut recorder = Recorder::new();
    let nasty = format!("FROM {private}/test/nasty");
    assert!(recorder.build(&nasty).await.unwrap_err().detail.contains("401"));
    let login = Credentials { username: "ada".into(), password: "correct-horse".into() };
    recorder.options.credentials.insert(private.into(), login);
    recorder.build(&nasty).await.unwrap();
    assert_imported(&recorder, &expected);
    recorder.import(&folder.join("docker.tar")).await.unwrap();
    assert_eq!(recorder.record().calls, [""; 0]);

    let config = recorder.build(&format!("FROM {public}/test/multi")).await.unwrap().config;
    assert_eq!(
        (&config.env["GREETING"][..], &config.user[..], config.workdir),
        ("hello", "app", Some("/srv".into()))
    );
    let error = recorder.build(&format!("FROM {public}/test/foreign")).await.unwrap_err();
    assert!(error.detail.contains("it is for linux/s390x"), "{error}");

    let good = fs::read(folder.join("docker.tar")).unwrap();
    let mut damaged = good.clone();
    damaged[good.len() / 2] ^= 1;
    for (bytes, limit, cause) in [
        (&damaged[..], 1 << 30, "wrong digest"),
        (&good[..good.len() / 2], 1 << 30, "cut off"),
        (&zstd[..], 2 << 20, "expands past the disk's 2 MiB"),
    ] {
        let mut recorder = Recorder::new();
        recorder.options.disk_bytes = limit;
        let error = recorder.import(&recorder.write("image.tar", bytes)).await.unwrap_err();
        assert!(error.detail.contains(cause), "{error}");
        assert_eq!(recorder.record().calls, [""; 0]);
    }
}
