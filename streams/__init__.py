"""Event formats, files, Kafka and Redis."""
