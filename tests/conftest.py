import ctypes
import gc
import os
from pathlib import Path

import pytest

from mstar.engine.workers import supervisor
from tests.support.forks import ForkedWorker


def _has_gpu():
    """Tests in a namespace start pytest anew, and most of them need no torch there."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


HAS_GPU = _has_gpu()
ROOT = Path(__file__).parents[1]
# Workers import the toy models from here.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ.pop("MSTAR_API_KEY", None)
# With torch and transformers imported, a full collection takes half a second.
gc.set_threshold(50_000)
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    supervisor.spawn = ForkedWorker


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A checkpoint's folder, and the transformers model that saved it."""
    from tests.support.checkpoints import write_tiny_decoder

    folder = tmp_path_factory.mktemp("llama")
    return folder, write_tiny_decoder(folder, "llama")


@pytest.fixture(scope="session")
def clips():
    """Recorded sentences, each with its transcript."""
    folder = Path(os.environ.get("MSTAR_TEST_SPEECH", ROOT.parent / "shared" / "data" / "speech"))
    if not folder.is_dir():
        pytest.skip("no recorded speech; set MSTAR_TEST_SPEECH to a folder of .wav and .txt pairs")
    return [(path, path.with_suffix(".txt").read_text()) for path in sorted(folder.glob("*.wav"))]
