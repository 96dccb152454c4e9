//! Compares two guests' files by content, as a list of paths or as a patch.

mod differences;
mod exclusions;
mod patch;
mod side;

use std::time::Duration;

use warren_model::{Code, Diff, Result, limits};

use self::differences::{Difference, Differences};
pub use self::exclusions::Exclusions;
pub use self::patch::Binaries;
use super::{Guest, Target};

/// These two limits end a walk that a hostile guest would make endless.
const TIME_LIMIT: Duration = Duration::from_secs(15 * 60);
const TEXT_LIMIT_BYTES: usize = 32 << 20;

pub struct Comparison {
    pub before: Guest,
    pub after: Guest,
    pub root: Target,
    pub exclusions: Exclusions,
}

impl Comparison {
    pub async fn paths(self) -> Result<Diff> {
        within_limit(async {
            let mut differences = self.start().await?;
            let (mut diff, mut entries, mut bytes) = (Diff::default(), 0, 0);
            while let Some(difference) = differences.next().await? {
                if entries == limits::DIFF_ENTRIES || bytes > TEXT_LIMIT_BYTES {
                    return Ok(Diff { truncated: true, ..diff });
                }
                let (list, path) = match difference {
                    Difference::Added(new) => (&mut diff.added, new.path),
                    Difference::Changed(_, new) => (&mut diff.changed, new.path),
                    Difference::Removed(old) => (&mut diff.removed, old.path),
                };
                entries += 1;
                bytes += path.len();
                list.push(path);
            }
            Ok(diff)
        })
        .await
    }

    /// A patch that `git apply` takes, with paths relative to the root.
    pub async fn patch(self, binaries: Binaries) -> Result<Vec<u8>> {
        within_limit(async { patch::write(self.start().await?, binaries).await }).await
    }

    async fn start(self) -> Result<Differences> {
        Differences::start(self.before, self.after, &self.root, self.exclusions).await
    }
}

async fn within_limit<T>(comparing: impl Future<Output = Result<T>>) -> Result<T> {
    let too_long = |_| {
        Code::GuestUnresponsive.because("comparing the files took too long; narrow it with `path`")
    };
    tokio::time::timeout(TIME_LIMIT, comparing).await.map_err(too_long)?
}
