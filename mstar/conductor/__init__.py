"""Admission, request programs and supervision, all on one asyncio loop."""
