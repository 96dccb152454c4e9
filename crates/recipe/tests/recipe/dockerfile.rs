use warren_recipe::{Action, Command};

use crate::recorder::{Recorder, parse};

#[test]
fn dockerfiles_as_people_save_them_give_the_same_recipe() {
    let clean = "FROM base AS a\nRUN one \\\n\n  two\nCOPY <<end /f\n# text\nend\n";
    for variant in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        clean.to_lowercase(),
        clean.replace("\\\n\n", "\\ \n  # why \\\n"),
        clean.trim_end().into(),
    ] {
        assert_eq!(parse(&variant).unwrap(), parse(clean).unwrap(), "{variant:?}");
    }
    for end in 0..clean.find("base").unwrap() {
        assert!(parse(&clean[..end]).is_err());
    }
}

#[tokio::test]
async fn a_mistake_or_what_cannot_be_done_is_refused_with_its_line_and_a_way_round() {
    for (line, advice) in [
        ("FORM x", "spelling"),
        ("RUN", "needs an argument"),
        ("RUN <<END", "a last line"),
        ("RUN --mount=type=cache x", "needs a target"),
        ("RUN --mount=type=volume,target=/a x", "bind, cache"),
        ("RUN --mount=type=cache,target=/a,szie=1 x", "no option \"szie\""),
        ("RUN --mount=type=cache,target=/a,uid=ada x", "a number"),
        ("RUN --mount=type=tmpfs,target=/a,size=lots x", "64m"),
        ("RUN --mount=target=/ x", "cannot be /"),
        ("RUN --mount=type=ssh,required=true x", "HTTPS"),
        ("RUN --device=example.com/gpu=all,required x", "leave out `required`"),
        ("RUN --network=bridge x", "default, none, host"),
        ("COPY --lnk a b", "--link"),
        ("COPY --link=maybe a b", "true or false"),
        ("COPY --chmod=rwx a b", "u=rwX"),
        ("COPY a", "a destination"),
        ("COPY https://example.com/a /", "use ADD"),
        ("ADD git@example.com:a/b.git /", "https://"),
        ("ADD --checksum=sha256:00 a /", "a URL"),
        ("ADD --checksum=md5:00 https://example.com/a /", "sha256"),
        ("HEALTHCHECK curl", "CMD"),
        ("HEALTHCHECK --interval=5 CMD x", "1m30s"),
        ("ONBUILD ONBUILD RUN x", "cannot follow"),
        ("ONBUILD FROM x", "cannot follow"),
        ("ENV A=\0", "NUL"),
        ("ENV A", "NAME=VALUE"),
        ("ENV A=${B:0:2}", "##"),
        ("SHELL bash", "a list"),
        ("FROM --platform=linux/s390x x", "$BUILDPLATFORM"),
        ("FROM a b", "AS"),
    ] {
        let text = format!("FROM base\n# comment\n{line}");
        let error = Recorder::new().build(&text).await.unwrap_err().detail;
        assert!(error.starts_with("line 3: ") && error.contains(advice), "{line}: {error}");
    }
}

#[test]
fn what_means_nothing_in_a_sandbox_changes_nothing() {
    let plain = parse("FROM base\nRUN x\nCOPY a b").unwrap();
    let decorated = "FROM base\nRUN --security=insecure --network=default --device=example.com/a x\n\
        COPY --link a b\nMAINTAINER A <a@example.com>\nSTOPSIGNAL 9\nEXPOSE 80\nLABEL a=b";
    assert_eq!(parse(decorated).unwrap(), plain);
}

#[test]
fn no_beginning_of_a_dockerfile_makes_the_parser_panic() {
    let text = "# escape=`\nARG é=${é/é/é}\nFROM --platform=é é\nONBUILD RUN --mount='dst=é,\"ro\"' <<é\né\n\
        ADD --unpack --exclude=\"é `\"\" é é\nHEALTHCHECK --timeout=1s CMD é";
    text.char_indices().for_each(|(end, _)| drop(parse(&text[..end])));
    assert_eq!(parse(text).unwrap().stages[0].steps.len(), 3);
}

#[tokio::test]
async fn a_backtick_can_be_the_escape_character() {
    let text = "# syntax=x\n#Escape = `\nFROM base\nENV A=c:\\ B=`$A` b `\n C=\"`\"\\`d\"\nRUN a\\\nRUN b `\n`c`;";
    let recorder = Recorder::new();
    let env = recorder.build(text).await.unwrap().config.env;
    assert_eq!([&env["A"], &env["B"], &env["C"]], ["c:\\", "$A b", "\"\\`d"]);
    assert_eq!(recorder.record().calls[1..], ["run a\\", "run b `c`;"]);
}

#[test]
fn here_documents_reach_the_shell() {
    let shell = |text: &str| Command::Shell(text.into());
    for (text, command) in [
        ("<<-E\n\ta\n\tE", shell("a\n")),
        ("cat <<'A' >a && cat <<B\n1\nA\n2\nB", shell("cat <<'A' >a && cat <<B\n1\nA\n2\nB")),
        ("echo 'a <<E' <<<x", shell("echo 'a <<E' <<<x")),
        ("cat << E >a\n1\nE", shell("cat << E >a\n1\nE")),
        ("cat <<E>a\n1\nE", shell("cat <<E>a\n1\nE")),
        ("echo $((1 <<2)) $(( a << b ))", shell("echo $((1 <<2)) $(( a << b ))")),
        ("<<E\n#!/bin/awk\nE", Command::Script("#!/bin/awk\n".into())),
    ] {
        let recipe = parse(&format!("FROM base\nRUN {text}")).unwrap();
        assert_eq!(recipe.stages[0].steps[0].action, Action::run(command, None));
    }
}
