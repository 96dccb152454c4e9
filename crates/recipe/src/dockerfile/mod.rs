//! From a Dockerfile to a recipe. Pure. What is not supported is refused with its line's number.

mod lines;

use std::collections::BTreeMap;

use lines::{Document, Instruction, first_word, marker, shell_words};
use warren_model::{Error, Result};

use crate::streams::invalid;
use crate::words::{self, MAX_EXPANDED_BYTES, Variables, expand, literal};
use crate::{Action, Base, Command, CopyFiles, Recipe, Source, Stage, Step};

const MAX_BYTES: usize = 1 << 20;
/// Of an image, once it is expanded.
const MAX_NAME_BYTES: usize = 512;
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// `arguments` override the values of `ARG`s. The recipe ends with the stage `target`, if given.
pub fn parse_dockerfile(
    bytes: &[u8],
    arguments: &BTreeMap<String, String>,
    target: Option<&str>,
) -> Result<Recipe> {
    if bytes.len() > MAX_BYTES {
        return Err(invalid("the Dockerfile is over 1 MiB"));
    }
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| invalid("the Dockerfile is not UTF-8 text; save it as that"))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
    let platform = [
        ("PLATFORM", &format!("linux/{ARCHITECTURE}")[..]),
        ("OS", "linux"),
        ("ARCH", ARCHITECTURE),
    ]
    .map(|(name, value)| {
        ["BUILD", "TARGET"].map(|side| (format!("{side}{name}"), value.to_owned()))
    });
    let globals = platform.into_iter().flatten().collect();
    let mut parser = Parser {
        arguments,
        globals,
        declared_bytes: 0,
        names: BTreeMap::new(),
        stages: Vec::new(),
    };
    for instruction in lines::instructions(&text)? {
        let line = instruction.line;
        parser.read(instruction).map_err(at_line(line))?;
    }
    let Parser { mut stages, names, .. } = parser;
    if let Some(target) = target {
        let last = names.get(&target.to_lowercase());
        stages.truncate(last.ok_or_else(|| invalid(format!("there is no stage {target:?}")))? + 1);
    }
    if stages.is_empty() {
        return Err(invalid("the Dockerfile has no FROM"));
    }
    Ok(Recipe { stages, ..Recipe::default() })
}

fn at_line(line: u32) -> impl Fn(Error) -> Error {
    move |error| error.code.because(format!("line {line}: {error}"))
}

struct Parser<'a> {
    arguments: &'a Variables,
    /// The `ARG`s before the first `FROM`.
    globals: Variables,
    /// The values of all `ARG`s so far. A word of two bytes can copy a large one.
    declared_bytes: usize,
    names: BTreeMap<String, usize>,
    stages: Vec<Stage>,
}

impl Parser<'_> {
    fn read(
        &mut self,
        Instruction { line, keyword, arguments, documents }: Instruction,
    ) -> Result<()> {
        let known: &[_] = match &keyword[..] {
            "FROM" => &["platform"],
            "COPY" => &["from", "chown", "chmod"],
            "ADD" => &["chown", "chmod"],
            _ => &[],
        };
        let (flags, rest) = flags(&keyword, &arguments, known)?;
        let actions = match &keyword[..] {
            "FROM" => return self.start_stage(line, rest, flags.get("platform").copied()),
            "ARG" => self.declare(rest)?,
            "RUN" => vec![Action::Run { command: command(rest, documents), user: None }],
            "COPY" | "ADD" => {
                vec![Action::Copy(self.copy(rest, &flags, documents, keyword == "ADD")?)]
            }
            "ENV" => vec![Action::Env(pairs(rest)?)],
            "WORKDIR" => vec![Action::Workdir(rest.into())],
            "USER" => vec![Action::User(rest.into())],
            "SHELL" => {
                let shell = json_list(rest).filter(|shell| !shell.is_empty());
                vec![Action::Shell(
                    shell
                        .ok_or_else(|| invalid(r#"SHELL takes a list, such as ["bash", "-c"]"#))?,
                )]
            }
            "ENTRYPOINT" => vec![Action::Entrypoint(command(rest, documents))],
            "CMD" => vec![Action::Cmd(command(rest, documents))],
            "EXPOSE" | "LABEL" => Vec::new(),
            _ => return Err(invalid(format!("the instruction {keyword:?} is not supported"))),
        };
        match self.stages.last_mut() {
            _ if rest.is_empty() => return Err(invalid(format!("{keyword} needs an argument"))),
            Some(stage) => {
                stage.steps.extend(actions.into_iter().map(|action| Step {
                    line: Some(line),
                    action,
                    force: false,
                }));
            }
            None if keyword == "ARG" => {}
            None => return Err(invalid(format!("{keyword} comes before any FROM"))),
        }
        Ok(())
    }

    fn start_stage(&mut self, line: u32, text: &str, platform: Option<&str>) -> Result<()> {
        if let Some(platform) = platform.map(|word| expand(word, &self.globals)).transpose()?
            && !platform.split('/').take(2).eq(["linux", ARCHITECTURE])
        {
            return Err(invalid(format!(
                "cannot build for {platform}, only for linux/{ARCHITECTURE}"
            )));
        }
        let (image, name) = match words::split(text)[..] {
            [image] => (image, None),
            [image, word, name] if word.eq_ignore_ascii_case("as") => (image, Some(name)),
            _ => return Err(invalid("FROM takes an image, and optionally AS and a name")),
        };
        let from = self.base(image)?;
        if let Some(name) = name
            && self.names.insert(name.to_lowercase(), self.stages.len()).is_some()
        {
            return Err(invalid(format!("two stages are named {name:?}")));
        }
        self.stages.push(Stage { line: Some(line), from, steps: Vec::new() });
        Ok(())
    }

    fn base(&self, word: &str) -> Result<Base> {
        let name = expand(word, &self.globals)?;
        Ok(match self.names.get(&name.to_lowercase()) {
            Some(&stage) => Base::Stage(stage),
            None if name == "scratch" => Base::Scratch,
            None if name.is_empty() => return Err(invalid(format!("{word} is empty"))),
            None if name.len() > MAX_NAME_BYTES => return Err(invalid("the name is too long")),
            None => Base::Name(name),
        })
    }

    fn declare(&mut self, text: &str) -> Result<Vec<Action>> {
        let mut actions = Vec::new();
        for word in words::split(text) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it)));
            let value = (self.arguments.get(name).map(|value| literal(value)))
                .or(default.map(String::from))
                .or_else(|| self.globals.get(name).map(|value| literal(value)));
            let Some(value) = value else { continue };
            if self.stages.is_empty() {
                let value = expand(&value, &self.globals)?;
                self.declared_bytes += value.len();
                self.globals.insert(name.into(), value);
            } else {
                self.declared_bytes += value.len();
                actions.push(Action::Arg { name: name.into(), value });
            }
            if self.declared_bytes > MAX_EXPANDED_BYTES {
                return Err(invalid("the values of the ARGs are over 1 MiB in all"));
            }
        }
        Ok(actions)
    }

    fn copy(
        &self,
        text: &str,
        flags: &BTreeMap<&str, &str>,
        documents: Vec<Document>,
        extract: bool,
    ) -> Result<CopyFiles> {
        let mut paths = json_list(text).unwrap_or_else(|| shell_words(text));
        let destination = paths.pop().filter(|last| !paths.is_empty() && marker(last).is_none());
        let destination =
            destination.ok_or_else(|| invalid("it needs a source and a destination"))?;
        let mut documents = documents.into_iter();
        let source = |path: String| match marker(&path).and_then(|_| documents.next()) {
            Some(Document { name, content, expand }) => Ok(Source::Text { name, content, expand }),
            None if path.contains("://") || path.starts_with("git@") => {
                Err(invalid("a URL is not supported as a source; fetch it with RUN"))
            }
            None => Ok(Source::Path(path)),
        };
        let from = flags
            .get("from")
            .map(|from| from.parse().map(Base::Stage).or_else(|_| self.base(from)));
        Ok(CopyFiles {
            sources: paths.into_iter().map(source).collect::<Result<_>>()?,
            destination,
            from: from.transpose()?,
            context: None,
            owner: flags.get("chown").map(|&owner| owner.into()),
            mode: flags.get("chmod").map(|&mode| mode.into()),
            extract,
        })
    }
}

fn flags<'a>(
    keyword: &str,
    mut text: &'a str,
    known: &[&str],
) -> Result<(BTreeMap<&'a str, &'a str>, &'a str)> {
    let mut flags = BTreeMap::new();
    while let Some(rest) = text.strip_prefix("--") {
        let (flag, rest) = first_word(rest);
        let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
        if !known.contains(&name) {
            return Err(invalid(format!("{keyword} --{name} is not supported")));
        }
        if value.is_empty() || flags.insert(name, value).is_some() {
            return Err(invalid(format!("--{name} takes one value, after a =")));
        }
        text = rest;
    }
    Ok((flags, text))
}

fn json_list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

fn command(text: &str, documents: Vec<Document>) -> Command {
    match (json_list(text), &documents[..]) {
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
        (None, _) => {
            let bodies = documents.iter().flat_map(|it| ["\n", &it.content, &it.name]);
            Command::Shell([text].into_iter().chain(bodies).collect())
        }
    }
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
    words::split(text).into_iter().map(pair).collect()
}
