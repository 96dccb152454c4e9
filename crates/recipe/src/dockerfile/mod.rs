//! From a Dockerfile to a recipe. Pure. An error gives its instruction's line.

mod copy;
mod flags;
mod healthcheck;
mod lines;
mod run;
mod scope;

use std::collections::BTreeMap;

use warren_model::Result;

use self::flags::Flags;
use self::lines::{Document, Instruction, at_line, first_word, shell_words};
use crate::scope::Scope;
use crate::streams::invalid;
use crate::words::{self, Escape, Variables};
use crate::{Action, Command, Recipe, Stage, Step, decode_text};

const MAX_BYTES: usize = 1 << 20;

/// `arguments` override the values of `ARG`s. The recipe ends with the stage `target`, if given.
pub fn parse_dockerfile(
    bytes: &[u8],
    arguments: &BTreeMap<String, String>,
    target: Option<&str>,
) -> Result<Recipe> {
    if bytes.len() > MAX_BYTES {
        return Err(invalid("the Dockerfile is over 1 MiB"));
    }
    let not_text = invalid("it is not UTF-8 text, or holds a NUL; save the Dockerfile as UTF-8");
    let text = decode_text(bytes).map_err(|line| at_line(line)(not_text))?.replace("\r\n", "\n");
    let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
    let escape = lines::escape(&text)?;
    let (mut scope, mut stages) = (Scope::new(arguments, target), Vec::new());
    for instruction in lines::instructions(&text, escape)? {
        let line = instruction.line;
        read(instruction, &mut stages, &mut scope, escape).map_err(at_line(line))?;
    }
    if let Some(target) = target {
        stages.truncate(scope.target(target)? + 1);
    }
    if stages.is_empty() {
        return Err(invalid("the Dockerfile has no FROM"));
    }
    Ok(Recipe { stages, scope, ..Recipe::default() })
}

/// Reads what followed an `ONBUILD`, for the Dockerfile that `scope` belongs to.
pub(crate) fn parse_trigger(text: &str, scope: &mut Scope) -> Result<Vec<Action>> {
    match <[_; 1]>::try_from(lines::instructions(text, Escape::Backslash)?) {
        Ok([Instruction { keyword, .. }]) if matches!(&keyword[..], "FROM" | "ONBUILD") => {
            Err(invalid(format!("{keyword} cannot follow ONBUILD")))
        }
        Ok([instruction]) => actions(instruction, scope, Escape::Backslash),
        Err(_) => Err(invalid("ONBUILD takes one instruction")),
    }
}

fn read(
    instruction: Instruction,
    stages: &mut Vec<Stage>,
    scope: &mut Scope,
    escape: Escape,
) -> Result<()> {
    let (line, text) = (Some(instruction.line), escape.to_backslashes(&instruction.arguments));
    match (&instruction.keyword[..], stages.last_mut()) {
        ("FROM", _) => stages.push(Stage { line, ..stage(&text, stages.len(), scope)? }),
        ("ARG", None) => drop(scope.declare(&text, true)?),
        (keyword, None) => return Err(invalid(format!("{keyword:?} comes before any FROM"))),
        (_, Some(stage)) => {
            let actions = actions(instruction, scope, escape)?.into_iter();
            stage.steps.extend(actions.map(|action| Step { line, action, force: false }));
        }
    }
    Ok(())
}

fn stage(text: &str, index: usize, scope: &mut Scope) -> Result<Stage> {
    let (flags, text) = Flags::read("FROM", text, Escape::Backslash)?;
    let platform = flags.one("platform")?.map(|word| scope.expand(word)).transpose()?;
    let (image, name) = match Vec::from_iter(words::split(text))[..] {
        [image] => (image, None),
        [image, word, name] if word.eq_ignore_ascii_case("as") => (image, Some(name)),
        _ => return Err(invalid("FROM takes an image, and optionally AS and a name")),
    };
    let from = scope.base(image)?;
    if let Some(name) = name {
        scope.name_stage(name, index);
    }
    Ok(Stage { platform, ..Stage::only(from) })
}

/// Parses any instruction within a stage.
fn actions(instruction: Instruction, scope: &mut Scope, escape: Escape) -> Result<Vec<Action>> {
    let Instruction { keyword, arguments, documents, .. } = instruction;
    let (flags, text) = Flags::read(&keyword, &arguments, escape)?;
    if text.is_empty() {
        return Err(invalid(format!("{keyword} needs an argument")));
    }
    let word = escape.to_backslashes(text);
    Ok(vec![match &keyword[..] {
        "ARG" => return scope.declare(&word, false),
        "RUN" => run::parse(command(text, &documents), &flags, scope)?,
        "COPY" | "ADD" => {
            Action::Copy(copy::parse(keyword == "ADD", text, &flags, documents, (scope, escape))?)
        }
        "ENV" => Action::Env(pairs(&word)?),
        "WORKDIR" => Action::Workdir(word),
        "USER" => Action::User(word),
        "VOLUME" => Action::Volume(
            json_list(text).unwrap_or_else(|| words::split(&word).map(String::from).collect()),
        ),
        "SHELL" => Action::Shell(
            (json_list(text).filter(|shell| !shell.is_empty()))
                .ok_or_else(|| invalid(r#"SHELL takes a list, such as ["bash", "-c"]"#))?,
        ),
        "ENTRYPOINT" => Action::Entrypoint(command(text, &documents)),
        "CMD" => Action::Cmd(command(text, &documents)),
        "HEALTHCHECK" => Action::Healthcheck(healthcheck::parse(text, &flags)?),
        "ONBUILD" => {
            let trigger = with_documents(text, &documents);
            // Parse it now too, so that its author sees any mistake. It declares nothing global.
            parse_trigger(&trigger, scope)?;
            Action::Onbuild(trigger)
        }
        // Ignored: a sandbox is paused and never sent a stop signal, and the rest are metadata.
        "EXPOSE" | "LABEL" | "MAINTAINER" | "STOPSIGNAL" => return Ok(Vec::new()),
        _ => {
            return Err(invalid(format!(
                "there is no instruction {keyword:?}; check its spelling, and that the line \
                 before it does not lack a final backslash"
            )));
        }
    }])
}

fn json_list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

fn command(text: &str, documents: &[Document]) -> Command {
    match (json_list(text), documents) {
        (Some(argv), _) => Command::Exec(argv),
        (None, [Document { content, .. }])
            if shell_words(text).len() == 1 && !text.contains('>') =>
        {
            if content.starts_with("#!") {
                Command::Script(content.clone())
            } else {
                Command::Shell(content.clone())
            }
        }
        (None, _) => Command::Shell(with_documents(text, documents)),
    }
}

fn with_documents(text: &str, documents: &[Document]) -> String {
    let bodies = documents.iter().flat_map(|it| ["\n", &it.content, &it.name]);
    [text].into_iter().chain(bodies).collect()
}

/// `A=1 B=2`, or the older `A 1`.
fn pairs(text: &str) -> Result<Variables> {
    let (name, value) = first_word(text);
    if !name.contains('=') && !value.is_empty() {
        return Ok([(name.into(), value.into())].into());
    }
    let pair = |word: &str| match word.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err(invalid(format!("{word:?} is not of the form NAME=VALUE"))),
    };
    words::split(text).map(pair).collect()
}
