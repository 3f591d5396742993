"""Local Kafka and Redis servers for tests, benchmarks and development."""
