"""Triton's entry point. The files one folder up say what is served."""

import os
import sys

# Triton starts Python in isolated mode, which ignores PYTHONPATH.
sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))

from mstar.integrations.triton.backend import TritonPythonModel  # noqa: E402

__all__ = ["TritonPythonModel"]
