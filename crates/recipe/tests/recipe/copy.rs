use warren_recipe::ImportTarget;

use crate::recorder::{Recorder, names};

/// What the last step of `COPY ...` sent, from a context with `files`.
async fn copied(files: &str, instruction: &str) -> (ImportTarget, Vec<String>) {
    let recorder = Recorder::new();
    files.split(' ').for_each(|name| drop(recorder.write(name, "")));
    recorder.build(&format!("FROM scratch\n{instruction}")).await.unwrap();
    let (placement, archive) = recorder.record().archives.pop().unwrap();
    (placement, names(&archive))
}

#[tokio::test]
async fn a_wildcard_may_match_nothing_but_a_plain_name_must_exist() {
    assert_eq!(copied("a.json", "COPY a.json b.lock* none/* ./").await.1, ["a.json"]);
    let recorder = Recorder::new();
    recorder.build("FROM scratch\nCOPY none* /").await.unwrap();
    assert!(recorder.record().archives.is_empty());
    let error = recorder.build("FROM scratch\nCOPY none* absent /").await.unwrap_err();
    assert!(error.detail.contains("there is no \"absent\""), "{error}");
}

#[tokio::test]
async fn parents_and_exclude_choose_the_names_that_are_copied() {
    let files = "x/a.txt x/y/b.txt x/y/c.md top.txt top.md";
    for (instruction, expected) in [
        ("--parents ./x/a.txt top.md", "x/a.txt top.md"),
        ("--parents x/./y/*.txt", "y/b.txt"),
        ("--parents */./y/*.txt", "y/b.txt"),
        ("--parents x/**/*.txt", "x/a.txt x/y/b.txt"),
        ("--parents x/**", "x/a.txt x/y x/y/b.txt x/y/c.md"),
        ("--parents=false x/y/b.txt top.md", "b.txt top.md"),
        ("--parents --from=base /x/y", "x/y x/y/b.txt x/y/c.md"),
        ("--exclude=*.txt top*", "top.md"),
        ("--exclude=*.txt --exclude='**/*.md' x", "y y/b.txt"),
        ("--exclude=y --exclude=!y/c.md x", "a.txt y/c.md"),
    ] {
        let (placement, names) = copied(files, &format!("COPY {instruction} /d/")).await;
        assert_eq!(names.join(" "), expected, "{instruction}");
        assert_eq!(placement, ImportTarget::Directory { path: "/d".into(), owner: None });
    }
}

#[tokio::test]
async fn the_flags_of_a_copy_from_a_stage_are_in_its_key() {
    let recorder = Recorder::new();
    recorder.write("x/a", "");
    for flag in ["", "--parents", "--exclude=b", "--chmod=+x", "--chmod=-x"] {
        recorder.build(&format!("FROM scratch\nCOPY --from=base {flag} x /d/")).await.unwrap();
        assert!(!recorder.record().calls.is_empty(), "{flag}");
    }
}

#[tokio::test]
async fn a_download_is_checked_and_is_repeated_only_without_a_checksum() {
    const URL: &str = "https://example.com/a%20b.tar?c=$d";
    let recorder = Recorder::new();
    recorder.write("inner/member", "");
    let mut archive = Vec::new();
    warren_recipe::pack_context(&recorder.folder.path().join("inner"), None, &mut archive).unwrap();
    recorder.write("download-0", &archive);
    let sum = hex::encode(ring::digest::digest(&ring::digest::SHA256, &archive));
    let add = async |flags: &str| -> warren_model::Result<_> {
        recorder.build(&format!("FROM scratch\nARG U='{URL}'\nADD {flags} $U /d/")).await?;
        let mut record = recorder.record();
        let sent = record.archives.pop().map(|(_, archive)| names(&archive).join(" "));
        Ok((record.processes.pop().and_then(|mut it| it.argv.pop()), sent))
    };
    let (url, pinned) = (Some(URL.to_owned()), format!("--checksum=sha256:{sum}"));
    assert_eq!(add("").await.unwrap(), (url.clone(), Some("a b.tar".into())));
    assert_eq!(add("").await.unwrap(), (url.clone(), None));
    assert_eq!(add(&pinned).await.unwrap(), (url.clone(), Some("a b.tar".into())));
    assert_eq!(add(&pinned).await.unwrap(), (None, None));
    assert_eq!(add(&format!("{pinned} --unpack")).await.unwrap(), (url, Some(" member".into())));
    let error = add(&format!("--checksum=sha256:{}", "0".repeat(64))).await.unwrap_err();
    assert!(error.detail.contains(&format!("wrong digest: sha256:{sum}")), "{error}");

    recorder.build("FROM scratch\nADD --unpack=false download-0 /d/").await.unwrap();
    assert_eq!(names(&recorder.record().archives.pop().unwrap().1), ["download-0"]);
}

#[tokio::test]
async fn an_empty_owner_or_mode_is_none() {
    let (placement, _) = copied("a", "ARG NONE\nCOPY --chown=$NONE --chmod=$NONE a /d/").await;
    assert_eq!(placement, ImportTarget::Directory { path: "/d".into(), owner: None });
}

#[tokio::test]
async fn a_name_that_two_stages_have_means_the_later() {
    let stages = "FROM scratch AS s\nCOPY a /\nFROM scratch AS s\nCOPY b /\nFROM s";
    assert_eq!(copied("a b", stages).await.1, ["b"]);
}
