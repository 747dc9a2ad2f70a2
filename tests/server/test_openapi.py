"""Schemathesis over the server's own OpenAPI document."""

import asyncio
from collections import Counter

import pytest
import requests
import schemathesis
from hypothesis import given
from hypothesis import strategies as st
from schemathesis.specs.openapi import checks

from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.properties import examples
from tests.support.samples import circle, encoded, recording, tone

CHECKS = [checks.content_type_conformance, checks.response_schema_conformance]
HEARD, DRAWN = {"file": recording(tone(0.3))}, {"prompt": "A cat"}
# Per family, the routes that none before it has, each with the least body that it serves.
ROUTES = {
    "smolvlm": {
        "/generate": {"text": "Hi"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
        "/v1/completions": {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi"},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [5]},
    }
    | dict.fromkeys(["/v1/models", "/v1/models/{name}", "/health", "/healthz", "/metrics"]),
    "whisper": {"/v1/audio/transcriptions": HEARD, "/v1/audio/translations": HEARD},
    "orpheus": {"/v1/audio/speech": {"input": "Hi"}, "/v1/audio/voices": None},
    "bagel": {
        "/v1/images/generations": DRAWN,
        "/v1/images/edits": DRAWN | {"image": [encoded(circle(size=(32, 32)))]},
    },
}
LENGTHS = {"smolvlm": 48, "whisper": 24, "orpheus": 48, "bagel": 512}
# A picture takes too long without these.
SMALL = {"num_timesteps": 2, "width": 32, "height": 32}


@st.composite
def cases(draw, operation, least):
    mode = draw(st.sampled_from(schemathesis.GenerationMode)) if least else "positive"
    case = draw(operation.as_strategy(generation_mode=schemathesis.GenerationMode(mode)))
    if isinstance(case.body, dict):
        # With many random fields one is always refused, and nothing would reach the model.
        if draw(st.integers(0, 3)) < 3:
            kept = draw(st.permutations(sorted(case.body.keys() - least.keys())))[:2]
            case.body = {name: case.body[name] for name in kept} | least
            if "image" in least:
                case.media_type = "multipart/form-data"
        if "images" in operation.path:
            case.body |= SMALL
        # Random weights never stop, and speech that the engine cuts breaks its stream.
        if "speech" in operation.path:
            case.body["max_output_tokens"] = 7
    return case


def statuses_of(operation, least, session):
    seen = Counter()

    @examples(20 if least else 2)
    @given(cases(operation, least))
    def ask(case):
        response = case.call(session=session, timeout=120)
        assert response.status_code < 500, response.text
        case.validate_response(response, checks=CHECKS)
        seen[response.status_code] += 1

    ask()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("family", ROUTES)
async def test_whatever_the_document_allows_or_forbids_is_answered_as_it_says(family):
    # With fetching off, a generated URL leads nowhere.
    async with (
        engine_for(family, "tiny", fetch_media=False, max_seq_len=LENGTHS[family]) as engine,
        client_of(engine) as http,
    ):
        document = (await http.get("/openapi.json")).json()
        schema = schemathesis.openapi.from_dict(document)
        schema.validate()
        schema.config.update(base_url=str(http.base_url))
        with requests.Session() as session:
            session.trust_env = False
            for path, least in ROUTES[family].items():
                [method] = document["paths"][path]
                seen = await asyncio.to_thread(statuses_of, schema[path][method], least, session)
                print(path, seen)
                assert seen[200] or not least, (path, seen)
        await wait_until_idle(engine)
    assert ("/v1/audio/speech" in document["paths"]) == (family == "orpheus")
