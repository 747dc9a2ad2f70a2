"""openpi's protocol, spoken by its own client."""

import asyncio
import base64
import contextlib
import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from mstar import AsyncMStarClient
from mstar.errors import BadRequest
from mstar.media.raw import picture_file
from mstar.server.routes import openpi_codec
from tests.client.test_sdk import run_examples
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.robots import act, scene
from tests.test_docs import example

# The stock client opens its socket in a way that newer websockets warns of.
pytestmark = pytest.mark.filterwarnings("ignore:connect.. must be used:DeprecationWarning")

SCENE = scene(0, horizon=15)
DROID = {
    "observation/exterior_image_1_left": SCENE.cameras[0],
    "observation/wrist_image_left": SCENE.cameras[1],
    "observation/joint_position": np.array(SCENE.state[:7]),
    "observation/gripper_position": np.float64(SCENE.state[7]),
    "prompt": SCENE.task,
}


@pytest.fixture(scope="module")
async def engine():
    async with engine_for(
        "pi05", "tiny", processes=True, model_kwargs={"action_horizon": 15}
    ) as engine:
        yield engine
        await wait_until_idle(engine)


@contextlib.asynccontextmanager
async def robot_of(http, key=None):
    policy = await asyncio.to_thread(WebsocketClientPolicy, "127.0.0.1", http.base_url.port, key)
    try:
        yield SimpleNamespace(
            metadata=policy.get_server_metadata(),
            infer=lambda observation: asyncio.to_thread(policy.infer, observation),
        )
    finally:
        await asyncio.to_thread(policy._ws.close)


def socket_to(http, path="/", **options):
    return connect(f"ws://127.0.0.1:{http.base_url.port}{path}", max_size=None, **options)


@pytest.mark.parametrize("key", [None, "secret"])
async def test_the_stock_client_gets_actions(engine, key):
    expected = await act(engine, SCENE)
    async with client_of(engine, api_key=key or "") as http, robot_of(http, key) as robot:
        assert (robot.metadata["model"], robot.metadata["action_horizon"]) == ("test", 15)
        first = await robot.infer(DROID | {"noise": SCENE.noise})
        np.testing.assert_array_equal(first["actions"], expected[:, :8], strict=True)
        second = await robot.infer(DROID)
        assert abs(second["actions"] - first["actions"]).mean() > 0.3
        assert 0 < first["server_timing"]["infer_ms"] <= second["server_timing"]["prev_total_ms"]
        assert (await http.get("/healthz")).text == "OK\n"


async def test_the_key_is_checked_and_its_scheme_opens_no_other_route(engine):
    header = {"Authorization": "Api-Key secret"}
    async with client_of(engine, api_key="secret") as http:
        for key in (None, "wrong"):
            with pytest.raises(InvalidStatus, match="401"):
                await robot_of(http, key).__aenter__()
        assert (await http.get("/v1/models", headers=header)).status_code == 401
        with pytest.raises(InvalidStatus, match="401"):
            await socket_to(http, "/generate/ws", additional_headers=header)


async def test_every_route_and_the_sdk_give_the_same_actions(engine):
    expected = await act(engine, SCENE, noise=None, seed=3)
    options = {"robot_state": SCENE.state, "seed": 3}
    files = [{"data": base64.b64encode(picture_file(c)).decode()} for c in SCENE.cameras]
    large = [np.kron(camera, np.ones((8, 8, 1), np.uint8)) for camera in SCENE.cameras]
    async with client_of(engine) as http, socket_to(http, "/generate/ws") as socket:
        await socket.send(json.dumps({"text": SCENE.task, "files": files, "model_kwargs": options}))
        chunk = json.loads(await socket.recv())
        assert base64.b64decode(chunk["data"]) == expected.tobytes()
        assert (chunk["modality"], chunk["metadata"]["shape"]) == ("action", [15, 32])
        async with AsyncMStarClient(str(http.base_url)) as client, robot_of(http) as robot:
            actions = await client.act(SCENE.task, SCENE.cameras, np.array(SCENE.state), seed=3)
            np.testing.assert_array_equal(actions, expected, strict=True)
            nested = dict(zip(("base_0_rgb", "left_wrist_0_rgb"), large, strict=True))
            reply = await robot.infer(
                {"image": nested, "state": SCENE.state, "prompt": np.array(SCENE.task), "seed": 3}
            )
            resized = await client.act(SCENE.task, large, SCENE.state, seed=3)
            np.testing.assert_array_equal(reply["actions"], resized)


async def test_the_documented_examples_run(engine, tmp_path, capsys):
    async with client_of(engine) as http:
        assert await run_examples(str(http.base_url), tmp_path, "Robots") == "(15, 32) float32\n"
        code = example("reference/models/pi05.md", "python")
        code = code.replace('"localhost", 8000', f'"127.0.0.1", {http.base_url.port}')
        await asyncio.to_thread(exec, f"{code}policy._ws.close()", {})
    assert capsys.readouterr().out == "(15, 8)\n"


async def test_a_refusal_names_its_cause_and_leaves_the_socket_open(engine):
    async with client_of(engine) as http, robot_of(http) as robot, socket_to(http) as socket:
        for wrong, cause in [
            ({"observation/joint_position": np.full(7, np.nan)}, "400: robot_state .* finite"),
            ({"noise": np.zeros((10**9, 0))}, "400: 'noise' may hold"),
            ({"seed": "one"}, "400: seed"),
        ]:
            with pytest.raises(RuntimeError, match=cause):
                await robot.infer(DROID | wrong)
        assert (await robot.infer(DROID))["actions"].shape == (15, 8)
        await socket.recv()
        for frame in ("{}", b"\xc1", msgpack_numpy.packb(DROID | {"action_dim": 2})):
            await socket.send(frame)
        assert ["msgpack map" in await socket.recv() for _ in range(2)] == [True, True]
        assert msgpack_numpy.unpackb(await socket.recv())["actions"].shape == (15, 2)


async def test_a_fault_in_the_policy_is_answered(engine, monkeypatch):
    monkeypatch.setattr(engine.model, "read_observation", lambda entries: entries["absent"])
    async with client_of(engine) as http, socket_to(http) as socket, asyncio.timeout(30):
        await socket.recv()
        await socket.send(msgpack_numpy.packb(DROID))
        assert await socket.recv() == "500: reading the observation failed: KeyError('absent')"


async def test_a_stuck_model_delays_no_handshake_and_a_robot_that_leaves_aborts(engine):
    [worker] = engine.worker_pids.values()
    async with client_of(engine) as http:
        os.kill(worker, signal.SIGSTOP)
        try:
            async with socket_to(http) as leaving, asyncio.timeout(30):
                await leaving.send(msgpack_numpy.packb(DROID))
                while not any(engine._open.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                async with robot_of(http) as robot:
                    assert robot.metadata["image_size"] == 56
                assert (await http.get("/healthz")).is_success
                await leaving.close()
                while engine._open:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        finally:
            os.kill(worker, signal.SIGCONT)
        await wait_until_idle(engine)


async def test_a_model_that_is_no_policy_answers_404(engine, monkeypatch):
    monkeypatch.setattr(engine, "model", object())
    async with client_of(engine) as http:
        with pytest.raises(InvalidStatus, match="404"):
            await robot_of(http).__aenter__()


def array(**changes):
    fields = {"__ndarray__": True, "data": bytes(8), "dtype": "<f4", "shape": [2]} | changes
    return {"x": {name.encode(): value for name, value in fields.items()}}


@pytest.mark.parametrize(
    "message",
    [
        [1],
        {1: 2},
        {"a": {"b": {"c": {"d": {"e": 1}}}}},
        {str(n): n for n in range(2000)},
        {"x": {b"__ndarray__": True}},
        array(dtype="|O"),
        array(dtype="<f4,<f4"),
        array(dtype="<U0"),
        array(dtype=7),
        array(shape=[3]),
        array(shape=[2**63, 2**63]),
        array(shape="2"),
        array(data="text"),
        array(dtype="<U1", data=b"\xff" * 4, shape=[]),
        array(dtype="<U1", data=b"\xff" * 4, shape=[1]),
    ],
    ids=lambda message: f"{message!r:.90}"[-40:],
)
def test_a_malformed_message_is_a_bad_request(message):
    with pytest.raises(BadRequest):
        openpi_codec.decode(msgpack_numpy.packb(message))
