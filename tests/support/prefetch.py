"""Downloads the real checkpoints, which a test would otherwise wait for with its core idle."""

import contextlib

from huggingface_hub.utils import disable_progress_bars

from mstar.engine.download import fetch
from mstar.errors import StartupError
from tests.model.kokoro.checkpoints import EXPORT
from tests.support.checkpoints import SMOLLM, SMOLVLM, WHISPER

if __name__ == "__main__":
    disable_progress_bars()
    for source, extra in (
        (SMOLLM, ()),
        (SMOLVLM, ()),
        (WHISPER, ()),
        (EXPORT, ["onnx/model.onnx"]),
    ):
        # The tests that need it will say what went wrong.
        with contextlib.suppress(StartupError):
            fetch(source, None, extra=extra)
