import pytest

from mstar.errors import BadRequest
from mstar.protocol import Media
from tests.config.test_layouts import deploy
from tests.support.engines import request_for
from tests.support.samples import circle, encoded, recording, tone


def prepare(scratch, family, resources, *files):
    scratch.mkdir()
    model = deploy(scratch, family, resources=resources).model
    model.capacity["kv_cache"] = 4096
    return model, model.prepare(request_for(*files, "Hello"), model.options_type())


@pytest.mark.parametrize("unit", ["segments", "tokens"])
def test_pictures_are_counted_together_up_to_the_limit(tmp_path, unit):
    picture = Media("image", encoded(circle()))
    model, prompt = prepare(tmp_path / "free", "smolvlm", {}, picture)
    needed = len(prompt.tiles) * (model.config.patches_per_side**2 if unit == "tokens" else 1)
    limits = {"vit_attn": {f"max_{unit}_per_request": needed}}
    assert prepare(tmp_path / "one", "smolvlm", limits, picture)[1].ids == prompt.ids
    with pytest.raises(BadRequest, match=f"{2 * needed} {unit} .*_per_request is {needed};"):
        prepare(tmp_path / "two", "smolvlm", limits, picture, picture)


def test_a_recording_counts_as_a_whole_window(tmp_path):
    limits = {"encoder_attn": {"max_tokens_per_request": 1499}}
    with pytest.raises(BadRequest, match="1500 tokens of 'encoder_attn'"):
        prepare(tmp_path / "model", "whisper", limits, Media("audio", recording(tone())))
