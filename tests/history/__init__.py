"""Steps, undo, diffs, bisect and promote."""
