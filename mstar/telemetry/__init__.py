"""Logs, metrics, request profiles and OpenTelemetry spans."""
