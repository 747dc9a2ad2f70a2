import asyncio
import logging
import subprocess
import sys

from mstar.engine.inputs.budget import Budget, Reservation
from mstar.protocol import Media
from tests.support.engines import chunks_of, engine_for, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import circle, encoded
from tests.support.sockets import until


async def test_a_full_queue_answers_503_with_retry_after():
    limits = {"max_concurrent_requests": 1, "max_queued_requests": 2}
    async with engine_for("llama", "tiny", **limits) as engine, client_of(engine) as http:

        def ask():
            return http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2})

        async with streaming(engine, "Hi", ignore_eos=True):
            asking = [asyncio.create_task(ask()) for _ in range(3)]
            [refused], queued = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
        assert (refused.result().status_code, refused.result().headers["retry-after"]) == (503, "1")
        assert [response.status_code for response in await asyncio.gather(*queued)] == [200, 200]


async def test_warmups_run_before_the_first_request_and_bad_ones_are_skipped(tmp_path, caplog):
    caplog.set_level(logging.INFO, "mstar")
    (path := tmp_path / "a.png").write_bytes(encoded(circle(size=(60, 60))))
    short = {"model_kwargs": {"max_output_tokens": 1}}
    warmups = [
        {"txt": "Hi"},
        {"files": [str(tmp_path / "missing.png")]},
        {"text": "Hi", "repeat": 3000},
        {"text": "Hi", "files": [str(path), {"path": str(path), "modality": "image"}]} | short,
    ]
    async with engine_for("smolvlm", "tiny", warmup_requests=warmups) as engine:
        assert (await wait_until_idle(engine)).workers[0].largest_batch == {
            "vit_encoder": 2,
            "LLM": 1,
        }
    skipped = [message for message in caplog.messages if "skipped" in message]
    causes = ("did you mean 'text'", "missing.png", "6017 tokens")
    assert all(cause in message for cause, message in zip(causes, skipped, strict=True))


async def test_a_reservation_of_any_size_is_granted_and_leaves_room():
    budget = Budget(800)
    first, huge, small = (Reservation(budget) for _ in range(3))
    assert first.resize(350)
    waiting = asyncio.create_task(huge.wait_for(5000))
    await asyncio.sleep(0)
    assert (waiting.done(), small.resize(100)) == (False, True)
    first.release()
    await waiting
    assert (huge.size, first.resize(250), first.resize(200)) == (400, False, True)


def test_every_launch_raises_the_descriptor_limit():
    program = """
from resource import *
from mstar.launch import run_main
async def main(): print(getrlimit(RLIMIT_NOFILE)[0])
setrlimit(RLIMIT_NOFILE, (256, 1024))
run_main(main)
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"1024\n"


async def test_files_far_back_in_the_queue_are_not_decoded_yet():
    async with engine_for("tests.toys.flood:Flood", "tiny", max_concurrent_requests=2) as engine:
        asking = asyncio.gather(
            *(chunks_of(engine, Media("image", b"?"), gated=True) for _ in range(30))
        )
        await until(lambda: len(engine.model.sizes) >= 18)
        assert ((await engine.stats()).running, len(engine.model.sizes)) == (2, 18)
        engine.model.gate.set()
        assert [len(chunks) for chunks in await asking] == [1] * 30
