use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use warren_model::Code;
use warren_recipe::{Command, Config, Recipe, Start, parse_dockerfile};

use crate::recorder::{Recorder, names, parse};

#[tokio::test]
async fn a_rebuild_runs_only_what_changed() {
    let mut recorder = Recorder::new();
    let first = recorder.build("FROM base\nRUN a\nRUN b").await.unwrap();
    assert_eq!(recorder.record().calls, ["launch base", "run a", "run b"]);
    assert_eq!(recorder.build("FROM base\n\nRUN a\nRUN b").await.unwrap(), first);
    assert_eq!(recorder.record().calls, [""; 0]);
    for last in ["RUN c", "ENV A=1\nRUN c", "ARG A=2\nRUN c", "USER ada\nRUN c"] {
        recorder.build(&format!("FROM base\nRUN a\n{last}")).await.unwrap();
        assert_eq!(recorder.record().calls, ["launch c1", "run c"]);
    }
    recorder.options.force = true;
    recorder.build("FROM base\nRUN a").await.unwrap();
    recorder.options.force = false;
    recorder.build("FROM base\nRUN a\nRUN b").await.unwrap();
    assert_eq!(recorder.record().calls, ["launch c7", "run b"]);
}

#[tokio::test]
async fn a_copy_is_keyed_by_content_mode_and_names_but_not_times() {
    let recorder = Recorder::new();
    let copies = async || {
        recorder.build("FROM scratch\nCOPY src /app").await.unwrap();
        !recorder.record().calls.is_empty()
    };
    let file = recorder.write("src/a", "1");
    assert!(copies().await);
    File::open(&file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    recorder.write("unrelated", "");
    assert!(!copies().await);
    recorder.write("src/a", "2");
    assert!(copies().await);
    fs::set_permissions(&file, Permissions::from_mode(0o700)).unwrap();
    assert!(copies().await);
    fs::rename(&file, file.with_file_name("b")).unwrap();
    assert!(copies().await);
}

#[tokio::test]
async fn only_needed_stages_are_built_and_a_cached_copy_launches_none() {
    let recorder = Recorder::new();
    recorder.write("out/a.so", "");
    recorder.write("out/a.txt", "");
    let text = "FROM base AS Make\nRUN make\nFROM base\nRUN fail\nFROM scratch\nCOPY --from=make /out/*.so /lib/";
    recorder.build(text).await.unwrap();
    assert_eq!(
        recorder.record().calls,
        ["launch base", "run make", "launch c1", "pack /out", "launch empty", "unpack"]
    );
    assert_eq!(names(&recorder.record().archives[0].1), ["a.so"]);
    recorder.build(text).await.unwrap();
    assert_eq!(recorder.record().calls, [""; 0]);
}

#[tokio::test]
async fn a_failed_step_names_its_line_and_shows_the_end_of_its_output() {
    let error = Recorder::new().build("FROM base\n\nRUN fail").await.unwrap_err().detail;
    assert!(error.starts_with("line 3: RUN fail: it exited with 1\n"), "{error}");
    assert!(error.ends_with("last words") && error.len() < 3000);
}

#[tokio::test]
async fn variables_expand_as_in_docker() {
    let recorder = Recorder::new();
    let text = r#"ARG IMAGE=base G=global
        FROM $IMAGE
        ARG G
        ENV A=1 SPACED="x y" OLD=$A
        ENV B=${A}2 C='$A' D=\$A E=${NONE:-"$FROM_BASE c"} F=${A:+set} H="\"\n" I=$IMAGE$G
        ENV LEGACY two  words
        WORKDIR /srv
        WORKDIR ../$B
        RUN x"#;
    let config = recorder.build(text).await.unwrap().config;
    let found = ["SPACED", "OLD", "B", "C", "D", "E", "F", "H", "I", "LEGACY"]
        .map(|name| &config.env[name]);
    assert_eq!(found, ["x y", "", "12", "$A", "$A", "b c", "set", "\"\\n", "global", "two  words"]);
    assert!(!config.env.contains_key("G"));
    let process = &recorder.record().processes[0];
    assert_eq!((&process.env["G"][..], &process.cwd[..]), ("global", "/12"));
}

#[tokio::test]
async fn the_start_command_defaults_to_entrypoint_and_cmd() {
    let recorder = Recorder::new();
    let start = Some(Start::default());
    let recipe =
        Recipe { start, ..parse("FROM base\nCMD [\"80\"]\nENTRYPOINT [\"serve\"]").unwrap() };
    let startup = recorder.run(recipe).await.unwrap().startup.unwrap();
    assert_eq!(startup.command.argv, ["serve", "80"]);
}

#[tokio::test]
async fn a_stage_inherits_the_args_of_the_stage_that_it_starts_from() {
    let recorder = Recorder::new();
    recorder.build("FROM base AS one\nARG V=7\nFROM one\nRUN x").await.unwrap();
    assert_eq!(recorder.record().processes[0].env["V"], "7");
}

#[tokio::test]
async fn a_small_dockerfile_cannot_expand_into_much_memory() {
    let large = |keyword| {
        format!("{keyword} A={}\n{}", "x".repeat(256), format!("{keyword} A=$A$A\n").repeat(9))
    };
    let error = parse(&format!("{}FROM base\nARG{}", large("ARG"), " A".repeat(50))).unwrap_err();
    assert!(error.detail.contains("over 1 MiB"), "{error}");
    let (markers, documents) = ("<<E ".repeat(50), "$A\nE\n".repeat(50));
    let text = format!("FROM base\n{}COPY {markers} /d/\n{documents}", large("ENV"));
    let error = Recorder::new().build(&text).await.unwrap_err();
    assert!(error.detail.contains("over 1 MiB"), "{error}");
}

#[tokio::test]
async fn patterns_trim_and_replace_as_in_docker() {
    for (word, expected) in [
        ("${V#*.}", "2.3-rc*"),
        ("${V##*.}", "3-rc*"),
        ("${V%.*}", "v1.2"),
        ("${V%%.*}", "v1"),
        ("${V#?}", "1.2.3-rc*"),
        (r"${V%\*}", "v1.2.3-rc"),
        ("${V%$END}", "v1.2.3"),
        ("${V#none}", "v1.2.3-rc*"),
        ("${V/./_}", "v1_2.3-rc*"),
        ("${V//./$END}", "v1-*2-*3-rc*"),
        ("${V//-*/}", "v1.2.3"),
        (r"${DIR//\//-}", "-a-b"),
        ("${DIR##*/}", "b"),
        ("${UNSET%x}", ""),
    ] {
        let text = format!("FROM base\nENV V=v1.2.3-rc* END=-* DIR=/a/b\nENV OUT={word}");
        assert_eq!(
            Recorder::new().build(&text).await.unwrap().config.env["OUT"],
            expected,
            "{word}"
        );
    }
}

#[tokio::test]
async fn platform_arguments_choose_a_stage_and_other_platforms_stages_are_skipped() {
    let recorder = Recorder::new();
    let text = "FROM --platform=linux/s390x base AS for-s390x\nRUN fail\n\
        FROM --platform=$BUILDPLATFORM base AS for-linux\nARG TARGETVARIANT TARGETSTAGE\n\
        FROM for-$TARGETOS AS last\nRUN x\nFROM base\nRUN fail";
    let recipe = parse_dockerfile(text.as_bytes(), &Default::default(), Some("last")).unwrap();
    recorder.run(recipe).await.unwrap();
    let env = &recorder.record().processes[0].env;
    assert_eq!([&env["TARGETVARIANT"], &env["TARGETSTAGE"]], ["", "last"]);
}

#[tokio::test]
async fn a_healthcheck_is_the_ready_check_unless_one_is_given() {
    let startup = async |lines: &str, ready| {
        let start = Some(Start { ready, ..Start::default() });
        let recipe = Recipe { start, ..parse(&format!("FROM base\nCMD serve\n{lines}")).unwrap() };
        let startup = Recorder::new().run(recipe).await.unwrap().startup.unwrap();
        let ready = startup.ready.map(|mut ready| (ready.argv.pop().unwrap(), ready.timeout_s));
        (ready, startup.ready_timeout_s)
    };
    let check = "HEALTHCHECK --start-period=5m --timeout=1500ms --retries=2 CMD probe";
    assert_eq!(startup(check, None).await, (Some(("probe".into(), Some(2))), 364));
    assert_eq!(startup(&format!("{check}\nHEALTHCHECK none"), None).await, (None, 120));
    let own = Some(Command::Shell("own".into()));
    assert_eq!(startup(check, own).await, (Some(("own".into(), None)), 120));
}

#[tokio::test]
async fn onbuild_instructions_run_in_the_next_stage_only_and_may_need_other_stages() {
    let recorder = Recorder::new();
    recorder.write("out", "");
    let parent = "FROM base AS parent\nONBUILD ARG A\nONBUILD COPY --from=maker out /\n\
        onbuild RUN <<E\ntrigger\nE\n";
    assert_eq!(recorder.build(parent).await.unwrap().config.triggers.len(), 3);
    assert_eq!(recorder.record().calls, [""; 0]);

    let text =
        format!("{parent}FROM base AS maker\nRUN make\nFROM parent AS child\nFROM child\nRUN x");
    let recipe = parse_dockerfile(text.as_bytes(), &[("A".into(), "given".into())].into(), None);
    assert_eq!(recorder.run(recipe.unwrap()).await.unwrap().config.triggers, [""; 0]);
    let processes = recorder.record().processes.clone();
    assert_eq!(Vec::from_iter(processes.iter().map(|it| &it.argv[2])), ["make", "trigger\n", "x"]);
    assert_eq!(processes[1].env["A"], "given");

    let recipe = parse("FROM base AS parent\nONBUILD COPY . .\nFROM parent").unwrap();
    assert_eq!(recorder.run(recipe).await.unwrap_err().code, Code::ContextRequired);
}

/// Users' caches hold steps under these keys.
#[tokio::test]
async fn a_step_without_mounts_or_newer_flags_keeps_its_key() {
    let digest = |bytes: &[u8]| {
        format!("sha256:{}", hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes)))
    };
    let run =
        r#"[1,["base",["run",{"argv":["x"],"env":{"FROM_BASE":"b"},"user":"root","cwd":"/"}]]]"#;
    let no_files = digest(&[0; 1024]);
    let copy = format!(
        r#"[1,["ran",["copy","base",["a"],"{no_files}","/b",null,420,[false,false,false]]]]"#
    );
    let recorder = Recorder::new();
    let steps = [(run, "ran"), (&copy, "copied")];
    recorder.record().cache.extend(steps.map(|(key, id)| (digest(key.as_bytes()), id.into())));
    let built = recorder.build("FROM base\nRUN [\"x\"]\nCOPY --from=base --chmod=644 a /b").await;
    assert_eq!(built.unwrap().checkpoint, "copied");
}

#[test]
fn a_config_without_a_healthcheck_or_triggers_is_stored_without_them() {
    let stored = r#"{"env":{},"user":"root","workdir":null,"shell":["/bin/sh","-c"],"entrypoint":[],"cmd":[]}"#;
    assert_eq!(serde_json::from_str::<Config>(stored).unwrap(), Config::default());
    assert_eq!(serde_json::to_string(&Config::default()).unwrap(), stored);
}
