import asyncio
import logging

from tests.support.engines import engine_for, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import circle, encoded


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
