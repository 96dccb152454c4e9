//! The paths that a comparison leaves out.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use warren_model::{Code, Result, limits};

pub struct Exclusions {
    absolute: GlobSet,
    relative: GlobSet,
}

impl Exclusions {
    /// A pattern with no slash matches a name at any depth. One that starts with a slash matches an
    /// absolute path, and any other a path from the root. A folder takes all that is in it.
    pub fn new(patterns: &[String]) -> Result<Self> {
        let invalid = |error| Code::InvalidRequest.because(format!("in `exclude`: {error}"));
        let (mut absolute, mut relative) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        for pattern in patterns {
            limits::check_path("exclude", pattern)?;
            let (set, glob) = match pattern.trim_end_matches('/') {
                glob if pattern.starts_with('/') => (&mut absolute, glob.into()),
                glob if glob.contains('/') => (&mut relative, glob.trim_start_matches("./").into()),
                name => (&mut relative, format!("**/{name}")),
            };
            for glob in [format!("{glob}/**"), glob] {
                set.add(GlobBuilder::new(&glob).literal_separator(true).build().map_err(invalid)?);
            }
        }
        let (absolute, relative) = (absolute.build(), relative.build());
        Ok(Self { absolute: absolute.map_err(invalid)?, relative: relative.map_err(invalid)? })
    }

    pub(super) fn cover(&self, absolute: &Path, relative: &Path) -> bool {
        self.absolute.is_match(absolute) || self.relative.is_match(relative)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_at_any_depth_and_a_path_in_one_place() {
        let covers = |pattern: &str, path: &str| {
            let exclusions = Exclusions::new(&[pattern.into()]).unwrap();
            exclusions.cover(&Path::new("/work").join(path), Path::new(path))
        };
        for pattern in [".git", ".git/", "*.log", "app/.git", "./app", "/work/app", "app/*"] {
            assert!(covers(pattern, "app/.git/a.log"), "{pattern}");
        }
        for pattern in ["git", ".git/a.log", "/app", "work", "app/*.log"] {
            assert!(!covers(pattern, "app/.git/a.log"), "{pattern}");
        }
        assert!(Exclusions::new(&["[".into()]).is_err());
    }
}
