"""Downloads the real checkpoints, and fills the cache of loaded configs and tokenizers.

A test would wait for a download with its core idle. A server that misses the cache starts a process
for each file, and each of those imports transformers. Here that happens once for all.
"""

import contextlib
import tempfile
from pathlib import Path

import transformers.configuration_utils  # noqa: F401
from huggingface_hub.utils import disable_progress_bars

from mstar.engine.download import fetch
from mstar.errors import StartupError
from mstar.registry import families
from tests.model.kokoro.checkpoints import EXPORT
from tests.support.checkpoints import SMOLLM, SMOLVLM, WHISPER
from tests.support.models import model_in, tiny_model

if __name__ == "__main__":
    disable_progress_bars()
    # The tests that need one of these will say what went wrong.
    with contextlib.suppress(StartupError):
        fetch(EXPORT, None, extra=["onnx/model.onnx"])
    for family, source in (("llama", SMOLLM), ("smolvlm", SMOLVLM), ("whisper", WHISPER)):
        with contextlib.suppress(StartupError):
            model_in(family, fetch(source, None).folder)
    for family in families():
        with contextlib.suppress(StartupError), tempfile.TemporaryDirectory() as folder:
            tiny_model(family, Path(folder))
