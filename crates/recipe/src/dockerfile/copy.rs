//! `COPY` and `ADD`.

use warren_model::Result;

use super::flags::Flags;
use super::lines::{Document, marker, shell_words};
use super::{Scope, json_list};
use crate::recipe::is_url;
use crate::streams::invalid;
use crate::words::Escape;
use crate::{CopyFiles, Source};

pub(super) fn parse(
    is_add: bool,
    text: &str,
    flags: &Flags<'_>,
    documents: Vec<Document>,
    (scope, escape): (&Scope, Escape),
) -> Result<CopyFiles> {
    let mut paths = match json_list(text) {
        Some(paths) => paths.iter().map(|path| escape.to_backslashes(path)).collect(),
        None => shell_words(&escape.to_backslashes(text)),
    };
    let destination = paths.pop().filter(|last| !paths.is_empty() && marker(last).is_none());
    let destination = destination.ok_or_else(|| invalid("it needs a source and a destination"))?;
    let mut documents = documents.into_iter();
    let source = |path: String| match marker(&path).and_then(|_| documents.next()) {
        Some(Document { name, content, expand }) => Ok(Source::Text { name, content, expand }),
        None if !is_add && is_url(&path) => Err(invalid("COPY takes no URL; use ADD")),
        None => Ok(Source::Path(path)),
    };
    // `--link` is validated and ignored: it only changes how Docker stores the layer.
    flags.switch("link")?;
    let word = |name| flags.one(name).map(|word| word.map(String::from));
    Ok(CopyFiles {
        sources: paths.into_iter().map(source).collect::<Result<_>>()?,
        destination,
        from: flags.one("from")?.map(|from| scope.origin(from)).transpose()?,
        context: None,
        owner: word("chown")?,
        mode: word("chmod")?,
        extract: is_add,
        unpack: flags.switch("unpack")?,
        checksum: word("checksum")?,
        keep_git_dir: flags.switch("keep-git-dir")?.unwrap_or(false),
        parents: flags.switch("parents")?.unwrap_or(false),
        exclude: flags.all("exclude")?.into_iter().map(String::from).collect(),
    })
}
