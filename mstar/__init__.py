"""mstar: a serving engine for composite multimodal models."""

import importlib
from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """The SDK loads on first use, so that workers do not pay for it."""
    if name in ("MStarClient", "AsyncMStarClient"):
        return getattr(importlib.import_module("mstar.client"), name)
    raise AttributeError(f"module 'mstar' has no attribute {name!r}")
