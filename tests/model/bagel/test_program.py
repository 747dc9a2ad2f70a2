"""What a request costs at the published sizes, read off its calls. No worker runs."""

from unittest.mock import Mock

import msgspec
import pytest
import torch

from mstar.deployment import Deployment
from mstar.engine import load_config
from mstar.graph import Checkpoint, Media, Request
from mstar.graph.request import CURRENT
from mstar.model.bagel.model import Bagel
from mstar.model.bagel.options import BagelOptions
from mstar.model.bagel.pictures import fitted_size
from mstar.transport.messages import Call
from mstar.worker.estimate import estimate_rank
from tests.conftest import ROOT
from tests.support.engines import request_for
from tests.support.samples import circle, encoded

PICTURE = Media("image", encoded(circle(size=(512, 512))))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    Bagel.write_configs(
        checkpoint := Checkpoint(tmp_path_factory.mktemp("sizes"), True), tiny=False
    )
    deployment = Deployment(load_config(ROOT / "configs/bagel_single_gpu.yaml"), checkpoint)
    deployment.model.capacity["kv_cache"] = 32768
    return deployment


def test_the_published_sizes_have_as_many_weights_as_they_should(deployment):
    weights = estimate_rank(deployment, 0, on_gpu=False, dtype=torch.bfloat16).weights
    assert round(sum(weights.values()) / 2e9, 1) == 14.7
    assert round(weights["vae_decoder"] / 2e6, 1) == 49.5


@pytest.mark.parametrize(
    ("parts", "options", "loops"),
    [
        (["Hi"], {}, [(41, 2, 4098), (8, 1, 4098)]),
        (["Hi"], {"temperature": None}, [(41, 2, 4098), (8, 1, 4098)]),
        (["Hi"], {"cfg_img_scale": 2}, [(41, 2, 4098), (8, 1, 4098)]),
        (["Hi"], {"cfg_text_scale": 1, "width": 512}, [(49, 1, 2050)]),
        ([PICTURE, "Hi"], {}, [(49, 3, 1026)]),
        ([PICTURE, "Hi"], {"cfg_img_scale": 1}, [(49, 2, 1026)]),
        (["Hi", PICTURE], {}, [(49, 2, 1026)]),
        (["Hi", PICTURE], {"cfg_img_scale": 1}, [(49, 1, 1026)]),
    ],
)
async def test_a_step_runs_only_the_sequences_that_count(deployment, parts, options, loops):
    """Each loop is given as its steps, its sequences and the tokens in each."""
    model, link = deployment.model, Mock(rank_of=lambda *_: 0, is_placed=lambda _: False)
    parsed = msgspec.convert(options, BagelOptions)
    prompt = model.prepare(request_for(*parts, outputs=["image"], **options), parsed)
    CURRENT.set(request := Request(link, parsed, ["image"], model.resources, ()))
    await model.run(request, prompt)
    calls = [op for op in request._take_operations()[0] if isinstance(op, Call) and op.loop]
    assert [(c.loop.limit, len(c.segments), c.segments[0].length) for c in calls] == loops


@pytest.mark.parametrize(
    ("size", "fitted"),
    [
        ((100, 100), (512, 512)),
        ((4032, 3024), (1024, 768)),
        ((650, 530), (656, 528)),
        ((300, 1200), (256, 1024)),
        ((60_000, 1), (1024, 16)),
    ],
)
def test_a_picture_is_fitted_between_the_limits(size, fitted):
    assert fitted_size(size, 512, 1024, 16) == fitted
