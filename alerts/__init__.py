"""Delivery of decisions, and Prometheus exposition."""
