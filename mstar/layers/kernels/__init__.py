"""Triton kernels. Each module loads at its first use, since a CPU host may have no Triton."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("experts", "fp8", "fused", "gemm", "lora"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
