"""Local servers for tests, benchmarks and development."""
