use std::os::unix::fs::symlink;

use warren_recipe::pack_context;

use crate::recorder::{Recorder, names};

#[test]
fn dockerignore_is_read_as_docker_reads_it() {
    let recorder = Recorder::new();
    for name in
        "a.md keep.md sub/b.md sub/c.pyc out/x out/y/keep out/z/drop v1 va sub/a.env".split(' ')
    {
        recorder.write(name, "");
    }
    recorder.write(
        ".dockerignore",
        "\u{feff}*.md\r\n!keep.md\n#va\n **/*.pyc\n/out/\n!out/*/keep\nv[0-9]\n.*\n**.env",
    );
    let mut bytes = Vec::new();
    pack_context(recorder.folder.path(), None, &mut bytes).unwrap();
    assert_eq!(
        names(&bytes),
        ["", "keep.md", "out", "out/y", "out/y/keep", "sub", "sub/b.md", "va"]
    );
}

#[test]
fn a_dockerfiles_own_ignore_file_takes_the_place_of_the_folders() {
    let recorder = Recorder::new();
    recorder.write("context/a", "");
    recorder.write("context/b", "");
    recorder.write("context/.dockerignore", "a\n.*");
    recorder.write("app.Dockerfile.dockerignore", "b\n.*");
    for (dockerfile, kept) in [("app.Dockerfile", "a"), ("Dockerfile", "b")] {
        let (folder, mut bytes) = (recorder.folder.path(), Vec::new());
        pack_context(&folder.join("context"), Some(&folder.join(dockerfile)), &mut bytes).unwrap();
        assert_eq!(names(&bytes), ["", kept]);
    }
}

#[tokio::test]
async fn links_and_dots_in_a_context_never_reach_the_host() {
    let (recorder, outside) = (Recorder::new(), Recorder::new());
    let secret = outside.write("secret", "");
    symlink(outside.folder.path(), recorder.folder.path().join("link")).unwrap();
    for source in ["link/secret".into(), format!("../../..{}", secret.display())] {
        let error = recorder.build(&format!("FROM scratch\nCOPY {source} /")).await.unwrap_err();
        assert!(error.detail.contains("there is no"), "{error}");
    }
    recorder.build("FROM scratch\nCOPY link/* /").await.unwrap();
    assert!(recorder.record().archives.is_empty());
}
