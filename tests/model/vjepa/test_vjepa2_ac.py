"""V-JEPA 2-AC through the engine, against a reference that recomputes its context."""

import asyncio
import math

import numpy as np
import pytest
import torch

from mstar.errors import BadRequest
from mstar.graph import Checkpoint
from mstar.integrations.kserve.service import Inference, Service
from mstar.model.vjepa2_ac.model import VJepa2AC
from mstar.model.vjepa2_ac.motion import moved
from mstar.model.vjepa2_ac.search import Search
from tests.model.vjepa.asking import (
    as_pictures,
    as_video,
    assert_matches,
    frames_of,
    tensors_from,
)
from tests.model.vjepa.reference import WorldModel, randomised
from tests.support.engines import DEVICES, engine_for, streaming, wait_until_idle

MODEL = "vjepa2_ac"
FRAMES, GOAL = frames_of(3), frames_of(1, 70, 33)
_draws = torch.Generator().manual_seed(1)
ACTIONS, STATES = torch.randn(2, 32, 7, generator=_draws)
CANDIDATES = torch.randn(70, 2, 7, generator=_draws)
CONTROLS = {"actions": ACTIONS, "states": STATES}
PLANNED = ["action", "tensor"]


def write_world(folder, **changes):
    checkpoint = Checkpoint(folder)
    VJepa2AC.write_configs(checkpoint, tiny=True)
    checkpoint.write("config.json", sizes := checkpoint.read("config.json", dict) | changes)
    reference = randomised(WorldModel(sizes))
    torch.save(reference.published(), folder / "vjepa2-ac-vitg.pt")
    return reference


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vjepa2_ac")
    return folder, write_world(folder)


@pytest.fixture(scope="module")
def reference(world):
    return world[1]


@pytest.fixture(scope="module", params=DEVICES)
async def engine(request, world):
    # Room for 90 steps: fewer than the candidates of one plan take together.
    pool = {"kv_cache": {"max_num_pages": 100}}
    async with engine_for(MODEL, world[0], device=request.param, resources=pool) as engine:
        yield engine
        await wait_until_idle(engine)


def rolled(reference, frames, horizon, *controls):
    controls = [rows[None] for rows in controls or (ACTIONS, STATES)]
    return reference.roll_out(reference.encode(frames)[None], horizon, *controls)[0]


def followed(states, actions):
    """The states, continued by the remaining actions."""
    states = list(states.double().numpy())
    for action in actions[len(states) - 1 : -1].double().numpy():
        states.append(moved(states[-1], action))
    return torch.tensor(np.array(states))


def costs_of(reference, frames, candidates):
    count, now = len(candidates), len(frames) - 1
    actions = torch.cat([ACTIONS[:now].expand(count, -1, -1), candidates], 1)
    states = torch.stack([followed(STATES[: now + 1], row) for row in actions])
    latents = reference.encode(frames).expand(count, -1, -1, -1)
    ends = reference.roll_out(latents, candidates.shape[1], actions, states)[:, -1]
    return (ends - reference.encode(GOAL)).abs().mean((1, 2))


def history(frames):
    return {"actions": ACTIONS[: len(frames) - 1], "states": STATES[: len(frames)]}


# Per case: the frames, the options, and the reply's tensors from the reference.
CASES = {
    "encoder": (FRAMES, {}, lambda r: [r.encode(FRAMES)]),
    "next frames": (
        FRAMES,
        CONTROLS,
        lambda r: list(r.predict(r.encode(FRAMES)[None], ACTIONS[None], STATES[None])),
    ),
    "rollout": (FRAMES, CONTROLS | {"rollout_horizon": 4}, lambda r: [rolled(r, FRAMES, 4)]),
    "longest": (GOAL, CONTROLS | {"rollout_horizon": 32}, lambda r: [rolled(r, GOAL, 32)]),
    "streamed": (
        FRAMES[:2],
        CONTROLS | {"rollout_horizon": 5, "stream_rollout": True},
        lambda r: list(rolled(r, FRAMES[:2], 5)),
    ),
    "states follow the actions": (
        FRAMES[:2],
        {"actions": ACTIONS, "states": STATES[:2], "rollout_horizon": 3},
        lambda r: [rolled(r, FRAMES[:2], 3, ACTIONS, followed(STATES[:2], ACTIONS))],
    ),
}


async def check(engine, reference, frames, options, expect):
    actual = await tensors_from(engine, as_video(frames), **options)
    assert_matches(engine, actual, expect(reference))


async def check_candidates(engine, reference, frames, candidates):
    options = history(frames) | {"mpc": True, "candidates": candidates, "outputs": PLANNED}
    plan, costs = await tensors_from(engine, as_video(frames), *as_pictures(GOAL), **options)
    on_cpu = engine.config.device == "cpu"
    expected = costs_of(reference, frames, candidates)
    torch.testing.assert_close(costs, expected, rtol=0, atol=1e-5 if on_cpu else 0.01)
    assert torch.equal(plan, candidates[costs.argmin()])


@pytest.mark.parametrize("case", CASES)
async def test_it_matches_the_reference(engine, reference, case):
    await check(engine, reference, *CASES[case])


@pytest.mark.parametrize("frames", [1, 3])
async def test_candidates_cost_what_the_reference_says(engine, reference, frames):
    await check_candidates(engine, reference, FRAMES[:frames], CANDIDATES)
    assert (await wait_until_idle(engine)).workers[0].largest_batch["ac_predictor_mpc"] > 1


async def test_more_candidates_than_pages_take_turns(world, reference):
    pool = {"kv_cache": {"max_num_pages": 20}}
    async with engine_for(MODEL, world[0], resources=pool) as engine:
        await check_candidates(engine, reference, FRAMES, CANDIDATES)
        await wait_until_idle(engine)


async def test_a_mixed_batch_matches_the_reference(engine, reference):
    await asyncio.gather(
        *(check(engine, reference, *case) for case in CASES.values()),
        check_candidates(engine, reference, FRAMES[:2], CANDIDATES[:3, :1]),
        check_candidates(engine, reference, FRAMES[:1], CANDIDATES[3:9]),
    )
    assert (await engine.stats()).workers[0].largest_batch["rollout_predictor"] > 1


async def test_a_plan_goes_in_and_out_as_typed_tensors(engine, reference):
    tensors = history(FRAMES) | {"video_pixels": FRAMES, "image_pixels": GOAL}
    inputs = {name: tensor.numpy() for name, tensor in tensors.items()}
    inputs["candidates"] = CANDIDATES[:4].numpy()
    inputs["output_modalities"] = np.array([b"action", b"tensor"], object)
    [outputs] = [o async for o, _ in Service(engine).answer(Inference(inputs, {"mpc": True}))]
    [costs], [plan] = outputs["tensor_output"], outputs["action_output"]
    assert_matches(engine, torch.tensor(costs), costs_of(reference, FRAMES, CANDIDATES[:4]))
    assert (plan.dtype, plan.tolist()) == (np.float32, CANDIDATES[costs.argmin()].tolist())


async def test_a_search_is_seeded_and_scores_as_the_reference_does(engine, reference):
    search = {"samples": 12, "elites": 3, "rounds": 3, "max_move": 1.0}

    async def plan(seed, *goal, **options):
        options |= history(FRAMES[:2]) | {"mpc": search, "seed": seed, "outputs": PLANNED}
        return await tensors_from(engine, *as_pictures(FRAMES[:2]), *goal, **options)

    async def score(candidates):
        return costs_of(reference, FRAMES[:2], torch.tensor(candidates).float()).numpy()

    [[hidden]] = await tensors_from(engine, *as_pictures(GOAL))
    first, other = await plan(5, *as_pictures(GOAL)), await plan(6, goal_hidden=hidden)
    assert not torch.equal(first[0], other[0])
    if engine.config.device == "cpu":
        for seed, actual in ((5, first), (6, other)):
            expected = await Search(**search).run(score, 2, seed)
            assert_matches(engine, actual, [torch.tensor(part).float() for part in expected])


async def test_a_search_finds_the_cheapest_moves_within_its_limits():
    wanted = np.array([[0.02, -0.03, 0.4, 0, 0, 0, 0.5], [-0.01, 0, 0.01, 0, 0, 0, 0.1]])

    async def score(candidates):
        return abs((candidates - wanted) * [*[10] * 6, 1]).sum((1, 2))

    plan, lowest = await Search().run(score, 2, seed=-3)
    reachable = [[0.02, -0.03, 0.05, 0, 0, 0, 0.5], [-0.01, 0, 0.01, 0, 0, 0, 0]]
    np.testing.assert_allclose(plan, reachable, atol=0.005)
    assert (len(lowest), lowest[-1] < lowest[0]) == (10, True)


QUARTER = math.pi / 2


@pytest.mark.parametrize(
    ("angles", "turn", "expected"),
    [
        ([0.3, -0.2, 0.5], [0, 0, 0.1], [0.3, -0.2, 0.6]),
        # After a quarter turn about z, the hand's x axis is the fixed y axis.
        ([0, 0, QUARTER], [0, 0.2, 0], [0.2, 0, QUARTER]),
        ([0, 0, QUARTER], [0.2, 0, 0], [0, -0.2, QUARTER]),
        ([0.4, QUARTER, 0], [0, 0, 0.1], [0.3, QUARTER, 0]),
    ],
)
def test_a_pose_moves_by_adding_and_composing(angles, turn, expected):
    pose = moved(np.array([1, 2, 3, *angles, 0.9]), np.array([0.5, 0, -1, *turn, 0.3]))
    np.testing.assert_allclose(pose, [1.5, 2, 2, *expected, 1], atol=1e-9)


async def test_an_abort_frees_everything(engine):
    controls = {name: rows.tolist() for name, rows in CONTROLS.items()}
    planning = asyncio.ensure_future(
        tensors_from(engine, *as_pictures(FRAMES[:2]), **history(GOAL), mpc=True, outputs=PLANNED)
    )
    options = controls | {"rollout_horizon": 32, "stream_rollout": True}
    async with streaming(engine, as_video(GOAL), **options):
        assert planning.cancel()
    await wait_until_idle(engine, 30)


PLAN = history(FRAMES) | {"mpc": True, "outputs": PLANNED, "goal_hidden": torch.zeros(16, 48)}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"actions": ACTIONS}, "states needs at least 3 rows"),
        (CONTROLS | {"actions": ACTIONS[:4], "rollout_horizon": 3}, "actions needs at least 5"),
        (CONTROLS | {"rollout_horizon": 31}, "33 steps, and the limit is 32"),
        (CONTROLS | {"actions": ACTIONS[:, :6]}, "rows of 7 numbers"),
        (CONTROLS | {"states": [[0] * 7, [0] * 7, [0]]}, "differ in length"),
        (CONTROLS | {"states": STATES * math.nan}, "between -1000 and 1000"),
        (CONTROLS | {"extrinsics": ACTIONS[:, :6]}, "extrinsics has no effect"),
        (CONTROLS | {"skip_predictor": True}, "actions has no effect"),
        (CONTROLS | {"candidates": CANDIDATES}, "without mpc"),
        (CONTROLS | {"outputs": ["action"]}, "needs mpc"),
        ({"rollout_horizon": 2}, "without actions"),
        ({"num_frames": 33}, "32 frames at most"),
        (PLAN | {"goal_hidden": None}, "needs a goal"),
        (PLAN | {"goal_hidden": torch.zeros(15, 48)}, "16 rows"),
        (PLAN | {"outputs": None}, "modality 'action'"),
        (PLAN | {"actions": ACTIONS}, "actions needs 2 rows"),
        (PLAN | {"candidates": []}, "rows of 7"),
        (PLAN | {"candidates": CANDIDATES, "mpc": {}}, "mpc must be true"),
        (PLAN | {"mpc": {"samples": 4}}, "10 elites"),
        (PLAN | {"mpc": {"sample": 4}}, "did you mean 'samples'"),
        (PLAN | {"stream_rollout": True}, "with mpc"),
    ],
)
async def test_bad_options_are_refused(engine, options, cause):
    with pytest.raises(BadRequest, match=cause):
        await tensors_from(engine, as_video(FRAMES), **options)


async def test_captured_steps_with_extrinsics_match_across_two_ranks(tmp_path):
    reference, cameras = write_world(tmp_path, use_extrinsics=True), ACTIONS[:3, 1:] * 2
    layout = ["video_encoder rollout_predictor", "predictor ac_predictor_mpc mpc_scorer"]
    model, options = "tests.toys.captured_world:Captured", CONTROLS | {"extrinsics": cameras}

    async def roll(frames, horizon):
        actual = await tensors_from(engine, as_video(frames), **options, rollout_horizon=horizon)
        expected = rolled(reference, frames, horizon, ACTIONS, STATES, cameras[[0, 1, *[2] * 30]])
        assert_matches(engine, actual, [expected])

    async with engine_for(model, tmp_path, layout) as engine:
        await roll(FRAMES, 2)
        worker = (await engine.stats()).workers[0]
        assert worker.captured_steps == 1 + 4
        await asyncio.gather(*(roll(FRAMES[:count], 8 - count) for count in (1, 2, 3)))
        [predicted] = await tensors_from(engine, as_video(FRAMES), **options)
        assert_matches(
            engine, predicted[-1], rolled(reference, FRAMES, 1, ACTIONS, STATES, cameras)[0]
        )
        await wait_until_idle(engine)
