import numpy as np
import pytest

from mstar.errors import BadRequest, ConfigError
from mstar.protocol import Media
from tests.support.checkpoints import WIDTH
from tests.support.engines import chunks_of, engine_for, request_for, wait_until_idle
from tests.support.samples import recording

LISTENER = "tests.toys.listener:Listener"


def frames(count, padding=0):
    data = recording(np.zeros(count * WIDTH, np.float32), subtype="FLOAT")
    # Bare bytes would pass for the rest of an interrupted recording.
    body = data[8:] + b"JUNK" + padding.to_bytes(4, "little") + bytes(padding)
    return Media("audio", b"RIFF" + len(body).to_bytes(4, "little") + body)


@pytest.fixture(scope="module")
async def engine(tiny_llama):
    limits = {"max_call_input_mb": 0.1, "client_streams": {"audio_in": {"max_items": 5}}}
    async with engine_for(LISTENER, tiny_llama[0], **limits) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.mark.parametrize(
    ("part", "cause"), [(frames(3), "max_items"), (frames(1, 60_000), "max_call_input_mb")]
)
async def test_input_past_a_limit_ends_the_call(engine, part, cause):
    call = await engine.open_call(request_for(part))
    with pytest.raises(BadRequest, match=cause):
        await call.append(part)
    with pytest.raises(BadRequest, match=cause):
        _ = [chunk async for chunk in call.chunks()]
    with pytest.raises(BadRequest, match=cause):
        await engine.open_call(request_for(part, part))


async def test_the_bytes_of_a_one_shot_request_are_not_counted(engine):
    assert (await chunks_of(engine, frames(5, 200_000)))[-1].finish_reason == "stop"


@pytest.mark.parametrize(
    ("streams", "cause"),
    [
        ({"audio": {}}, "did you mean 'audio_in'"),
        ({"audio_in": {"max_item": 5}}, "max_item"),
        ({"audio_in": {"max_items": 1001}}, "at most 1000"),
        ({"audio_in": {"max_items": None}}, "at most 1000"),
    ],
)
async def test_a_config_cannot_loosen_the_models_limit(tiny_llama, streams, cause):
    with pytest.raises(ConfigError, match=cause):
        await engine_for(LISTENER, tiny_llama[0], client_streams=streams).start()
