"""Seeded traffic and faults against real server processes; see docs/guides/operations.md."""
