"""The containment suite, which scripts/containment runs. docs/security.md describes it."""
