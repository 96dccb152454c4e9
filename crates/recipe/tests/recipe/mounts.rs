use warren_protocol::MountSource::{Staged, Tmpfs};
use warren_recipe::Network;

use crate::recorder::Recorder;

#[tokio::test]
async fn the_options_of_mounts_reach_the_guest_with_their_variables_expanded() {
    let recorder = Recorder::new();
    let text = r#"FROM base
        ARG SIZE=1.5k
        WORKDIR /w
        RUN --mount=ro --mount="type=tmpfs,target=/a b,size=$SIZE" --mount=dst=/c,rw x"#;
    recorder.build(text).await.unwrap();
    let mounts = recorder.record().mounts.clone();
    assert_eq!(
        Vec::from_iter(mounts.iter().map(|it| (&it.target[..], it.source.clone(), it.read_only))),
        [
            ("/w", Staged("0".into()), true),
            ("/a b", Tmpfs { bytes: Some(1536) }, false),
            ("/c", Staged("2".into()), false)
        ]
    );
    assert!(recorder.record().calls.ends_with(&["mount", "run x", "unmount"].map(String::from)));
}

#[tokio::test]
async fn a_step_runs_again_when_what_it_binds_has_changed() {
    let recorder = Recorder::new();
    let runs = async |made: &str| {
        let mounts = "--mount=source=a,target=/a --mount=from=one,source=b,target=/b";
        let text = format!("FROM base AS one\nRUN {made}\nFROM base\nRUN {mounts} x");
        recorder.build(&text).await.unwrap();
        recorder.record().calls.contains(&"run x".into())
    };
    recorder.write("a", "1");
    recorder.write("b", "1");
    assert!(runs("make").await);
    recorder.write("unrelated", "");
    assert!(!runs("make").await);
    recorder.write("a", "2");
    assert!(runs("make").await);
    assert!(runs("make again").await);
}

#[tokio::test]
async fn a_secret_is_a_placeholder_for_one_step_and_no_part_of_its_key() {
    let mut recorder = Recorder::new();
    let text = "FROM base\nRUN --mount=type=secret,id=key,env=KEY,required x\nRUN y";
    let error = recorder.build(text).await.unwrap_err().detail;
    assert!(error.starts_with("line 2") && error.contains("--secret NAME@HOST"), "{error}");

    recorder.options.placeholders.insert("key".into(), "placeholder".into());
    let built = recorder.build(text).await.unwrap();
    let processes = recorder.record().processes.clone();
    assert_eq!(processes[0].env["KEY"], "placeholder");
    assert!(!processes[1].env.contains_key("KEY") && !built.config.env.contains_key("KEY"));
    assert_eq!(recorder.record().mounts, []);

    recorder.options.placeholders.insert("key".into(), "another".into());
    assert_eq!(recorder.build(text).await.unwrap(), built);
}

#[tokio::test]
async fn a_step_without_network_shares_its_sandbox_with_no_other() {
    let recorder = Recorder::new();
    recorder.build("FROM base\nRUN a\nRUN --network=none b").await.unwrap();
    assert_eq!(recorder.record().calls, ["launch base", "run a", "launch c1", "run b"]);
    assert_eq!(recorder.record().network, Some(Network::None));
    recorder.build("FROM base\nRUN --network=none b\nRUN --network=host c").await.unwrap();
    assert_eq!(recorder.record().calls, ["launch base", "run b", "launch c3", "run c"]);
    assert_eq!(recorder.record().network, Some(Network::Allowed));
}
