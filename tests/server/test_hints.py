"""Hints are followed where the model can, and otherwise named and counted."""

import json

import pytest
from websockets.asyncio.client import connect

from mstar.engine import Telemetry
from tests.support.engines import engine_for
from tests.support.http import client_of
from tests.support.metrics import Scrape
from tests.support.samples import recording, tone

HEADER = "x-mstar-ignored"


@pytest.mark.parametrize(("toy", "follows"), [("Speaker", False), ("Actor", True)])
async def test_instructions_for_speech(toy, follows):
    started = engine_for(f"tests.toys.speaker:{toy}", "tiny", telemetry=Telemetry(metrics=True))
    async with started as engine, client_of(engine) as http:
        asked = {"input": "Hi", "response_format": "pcm"}
        plain = await http.post("/v1/audio/speech", json=asked)
        hinted = await http.post("/v1/audio/speech", json=asked | {"instructions": "Softly"})
        counted = Scrape.of(engine).by("ignored_hints_total", "field")
    assert (hinted.status_code, hinted.content != plain.content) == (200, follows)
    assert hinted.headers.get(HEADER) == (None if follows else "instructions")
    assert counted == ({} if follows else {"instructions": 1})


@pytest.mark.slow
async def test_hints_for_a_recogniser(monkeypatch):
    started = engine_for("whisper", "tiny", telemetry=Telemetry(metrics=True))
    async with started as engine, client_of(engine) as http:
        seen, prepare = [], engine.model.prepare
        monkeypatch.setattr(engine.model, "prepare", lambda *a: seen.append(a[0]) or prepare(*a))
        for fields, prompt, language, ignored in [
            ({"keywords[]": ["2024", "Oslo"], "prompt": "Hi."}, "Hi. 2024, Oslo", None, None),
            ({"languages[]": ["en"]}, "", "en", None),
            ({"languages[]": ["en", "de"]}, "", None, "languages"),
            ({"languages[]": ["tlh"]}, "", None, "languages"),
            ({"languages[]": ["de"], "language": "en"}, "", "en", "languages"),
            ({"chunking_strategy[type]": "server_vad"}, "", None, "chunking_strategy"),
        ]:
            form = {"data": fields | {"max_tokens": 2}, "files": {"file": recording(tone(0.3))}}
            reply = await http.post("/v1/audio/transcriptions", **form)
            assert (reply.status_code, reply.headers.get(HEADER)) == (200, ignored), reply.text
            assert (seen[-1].text, seen[-1].options.get("language")) == (prompt, language)

        url = str(http.base_url.copy_with(scheme="ws", path="/v1/realtime"))
        session = {"audio": {"input": {"noise_reduction": {"type": "far_field"}}}}
        async with connect(url, proxy=None) as socket:
            assert "ignored" not in json.loads(await socket.recv())
            for changes in (session, {"tracing": "auto"}):
                await socket.send(json.dumps({"type": "session.update", "session": changes}))
                event = json.loads(await socket.recv())
                assert event["ignored"] == ["noise_reduction"]
                assert event["session"]["audio"]["input"]["noise_reduction"] is None
        assert Scrape.of(engine)("ignored_hints_total", field="noise_reduction") == 1
