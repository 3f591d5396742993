"""Faults injected into a running deployment, and the checks of what it made of them. See docs/guarantees.md."""
