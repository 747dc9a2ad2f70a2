"""Triton's entry point. mstar.yaml, one folder up, says what is served."""

from mstar.integrations.triton.backend import TritonPythonModel

__all__ = ["TritonPythonModel"]
