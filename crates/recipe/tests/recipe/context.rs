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
