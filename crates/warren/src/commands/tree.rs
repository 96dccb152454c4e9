//! Lays a sandbox's checkpoints out as a tree, oldest first.
//!
//! The line that leads to the present stays at the left, and each branch is indented under the
//! checkpoint that it left, so a long history needs no more width than a short one.

use std::collections::{HashMap, HashSet};

use warren_model::{Checkpoint, CheckpointId};

/// Each checkpoint, after the lines that are drawn before it. `checkpoints` is newest first. `None`
/// stands for the present, which comes from `current`.
pub(super) fn rows<'a>(
    checkpoints: &'a [Checkpoint],
    current: Option<&'a CheckpointId>,
) -> Vec<(String, Option<&'a Checkpoint>)> {
    let by_id: HashMap<_, _> = checkpoints.iter().map(|it| (&it.id, it)).collect();
    let listed = |id: Option<&'a CheckpointId>| id.filter(|id| by_id.contains_key(id));
    let parent = |id: &&CheckpointId| listed(by_id[id].parent_id.as_ref());
    let main_line = std::iter::successors(listed(current), parent).take(checkpoints.len());
    let main_line: HashSet<_> = main_line.collect();

    // Each list ends with the child that carries its parent's line on.
    let mut children = HashMap::<_, Vec<_>>::new();
    for checkpoint in checkpoints.iter().rev() {
        children.entry(listed(checkpoint.parent_id.as_ref())).or_default().push(Some(checkpoint));
    }
    children.entry(listed(current)).or_default().push(None);
    for siblings in children.values_mut() {
        siblings.sort_by_key(|child| child.is_none_or(|it| main_line.contains(&it.id)));
    }

    let (mut rows, mut pending, mut above) = (Vec::new(), Vec::new(), (None, 0));
    loop {
        let siblings = children.remove(&above.0).unwrap_or_default();
        for (place, child) in siblings.into_iter().rev().enumerate() {
            pending.push((child, above.1, place > 0));
        }
        let Some((child, depth, branches)) = pending.pop() else { return rows };
        rows.push(("│ ".repeat(depth) + if branches { "├─" } else { "" }, child));
        above = (child.map(|it| &it.id), depth + usize::from(branches));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_hang_under_their_parent_and_the_present_ends_the_main_line() {
        let parents = [("e", "c"), ("d", "c"), ("c", "a"), ("b", "a"), ("a", "gone")];
        let checkpoints = parents.map(|(id, parent)| {
            let checkpoint = serde_json::json!({
                "id": id, "parent_id": parent, "sandbox_id": "", "automatic": true, "cause": "step",
                "has_memory": true, "stored_bytes": 0, "created_at": "2026-01-01T00:00:00Z",
            });
            serde_json::from_value::<Checkpoint>(checkpoint).unwrap()
        });
        let current = "b".into();
        let drawn = rows(&checkpoints, Some(&current));
        let drawn =
            drawn.iter().map(|(lines, it)| format!("{lines}{}", it.map_or("now", |it| &it.id)));
        assert_eq!(Vec::from_iter(drawn), ["a", "├─c", "│ ├─d", "│ e", "b", "now"]);
    }
}
