"""`make test-install`: the real SmolLM2, quantized by each scheme's own tools.

With `pytest -s`, it prints the perplexities that docs/guides/quantization.md lists.
"""

import os
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
from transformers import AutoModelForCausalLM

from benchmarks.fp8_error import spread_windows
from tests.conftest import ROOT
from tests.install.quantize_smollm import WRITERS
from tests.support.checkpoints import SMOLLM, real_reference
from tests.support.engines import engine_for
from tests.support.perplexity import perplexity_of, prompt_logprobs

pytestmark = pytest.mark.timeout(3600)

# Their pins on torch and transformers exclude each other, so they are installed without those.
TOOLS = """
    llmcompressor==0.15.0 autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0
    accelerate auto-round datasets defuser device-smi dill logbar multiprocess nvidia-ml-py pandas
    py-cpuinfo pyarrow pypcre python-dateutil threadpoolctl tokenicer torchao xxhash
"""


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """MSTAR_TEST_QUANTIZERS may name a folder that has them already."""
    if not (folder := os.environ.get("MSTAR_TEST_QUANTIZERS")):
        folder = tmp_path_factory.mktemp("tools")
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder]
        subprocess.run([*install, *TOOLS.split()], check=True)
    return os.environ | {"PYTHONPATH": f"{ROOT}:{folder}"}


async def score(weights, name):
    """Gives the first window and its log-probabilities."""
    windows = spread_windows(SMOLLM, "\n".join(topics.values()), 8)
    async with engine_for("llama", weights, max_batch_tokens=windows.shape[1]) as engine:
        logprobs = [await prompt_logprobs(engine, ids) for ids in windows]
    print(f"\n{name}: a perplexity of {perplexity_of(windows, logprobs):.2f}")
    return windows[0], logprobs[0]


def distance(weights, ids, logprobs):
    logits = real_reference(AutoModelForCausalLM, weights)(ids[None]).logits[0]
    return (logits.log_softmax(1) - logprobs).abs().max().item()


async def test_the_original_gives_the_logits_of_transformers():
    assert distance(SMOLLM, *await score(SMOLLM, "unquantized")) < 2e-3


@pytest.fixture(params=WRITERS)
def folder(request, tools, tmp_path):
    command = [sys.executable, "-m", "tests.install.quantize_smollm", tmp_path, request.param]
    subprocess.run(command, env=tools, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
    yield tmp_path / request.param
    shutil.rmtree(tmp_path)


async def test_it_gives_the_logits_of_the_tools_own_dequantization(folder):
    error = distance(folder / "plain", *await score(folder / "quantized", folder.name))
    print(f"{folder.name}: log-probabilities differ by at most {error:.1e}")
    assert error < 2e-3
