"""Prometheus metrics and OpenTelemetry spans, for HTTP requests and for model calls."""
