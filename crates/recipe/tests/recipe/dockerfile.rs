use warren_recipe::{Action, Command};

use crate::recorder::parse;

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

#[test]
fn what_is_not_supported_is_refused_with_its_line() {
    let lines = "VOLUME /a;HEALTHCHECK NONE;FORM x;RUN --mount=type=cache x;COPY --link a b;COPY a;RUN;\
        ADD https://example.com/a /;RUN <<END;ENV A;SHELL bash;FROM --platform=linux/s390x x;FROM a b";
    for line in lines.split(';') {
        let error = parse(&format!("FROM base\n# comment\n{line}")).unwrap_err();
        assert!(error.detail.starts_with("line 3: "), "{line}: {error}");
    }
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
        assert_eq!(recipe.stages[0].steps[0].action, Action::Run { command, user: None });
    }
}
