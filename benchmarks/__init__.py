"""Speed, measured beside peers. See docs/performance.md."""
