"""The mixture of experts: its kernels against PyTorch, its division among ranks, its settings."""

import logging
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mstar.config.schema import ExpertSettings
from mstar.distributed.parallel import Group, Parallel, building_for
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.layers import ExpertLayers, MixtureOfExperts, Weights
from mstar.layers.kernels import experts as kernels
from mstar.layers.moe import ops
from mstar.layers.moe.ops import NO_EXPERT, HeldExperts, Routes
from tests.layers.test_kernels import DEVICE, ON_GPU, random, there

WIDTH, INNER, EXPERTS, TOP_K = 80, 48, 6, 3
PADDING = torch.tensor([float("nan"), float("inf"), -float("inf")])[:, None]


def distinct_logits(tokens, experts):
    """No ties, also in bfloat16."""
    return torch.rand(tokens, experts).argsort(1) / 16 - 4


def assert_rows_close(actual, expected):
    error = (actual.float().cpu() - expected).norm(dim=1)
    assert (error <= (0.02 if ON_GPU else 1e-5) * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("experts", "top_k", "renormalise", "shared"),
    [(128, 8, True, 0), (130, 6, True, 2), (6, 3, False, 0), (5, 5, True, 0), (4, 1, False, 1)],
)
def test_routing_kernel(experts, top_k, renormalise, shared):
    logits, wanted = distinct_logits(5, experts), torch.tensor([True, False, True, True, False])
    for mask in (None, wanted):
        expected = ops.route(logits, top_k, renormalise, mask, shared)
        mask_there = None if mask is None else mask.to(DEVICE)
        [padded] = there(nn.functional.pad(logits, (0, 6)))
        actual = kernels.route(padded[:, :experts], top_k, renormalise, mask_there, shared)
        assert actual.experts.tolist() == expected.experts.tolist()
        torch.testing.assert_close(actual.weights.cpu(), expected.weights)


def test_rows_that_are_not_finite_get_distinct_real_experts():
    logits = PADDING.repeat(2, EXPERTS)
    logits[3:, 2] = 1.0
    for routes in (
        kernels.route(*there(logits), TOP_K, True),
        ops.route(logits, TOP_K, True),
    ):
        for chosen in routes.experts.tolist():
            assert len(set(chosen) & set(range(EXPERTS))) == TOP_K


# The token counts reach each tiling, and the last takes two passes to queue.
@pytest.mark.parametrize(
    ("tokens", "first", "count"),
    [(1, 0, 6), (9, 3, 3), (90, 0, 6), pytest.param(700, 2, 2, marks=pytest.mark.slow)],
)
def test_grouped_kernels(tokens, first, count):
    x = random(tokens, WIDTH)
    matrices = random(count, 2 * INNER, WIDTH) / 8, random(count, WIDTH, INNER) / 8
    routes = ops.route(random(tokens, EXPERTS) + torch.arange(EXPERTS), TOP_K, True)
    routes.experts[4::5], x[4::5] = NO_EXPERT, float("nan")
    expected = ops.run_experts(x, routes, HeldExperts(*matrices, first, EXPERTS))
    actual = kernels.run_experts(
        *there(x),
        Routes(*(part.to(DEVICE) for part in routes)),
        HeldExperts(*there(*matrices), first, EXPERTS),
    )
    assert expected.any()
    assert_rows_close(actual, expected)


@dataclass(frozen=True)
class LoneRank(Group):
    """One rank of a group, whose sum is its own part. The others' routes differ by `skew`."""

    skew: int = 0

    def all_reduce(self, x):
        return x

    def gather(self, x, dim=0):
        return torch.cat([x, x + self.skew], dim)


def build(tensor=None, sizes=(WIDTH, INNER, EXPERTS, TOP_K), device="cpu", **settings):
    """A layer with random weights, and the `ExpertLayers` of its module."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    weights = Weights(Checkpoint(None, random=True), torch.device(device), dtype)
    parallel = Parallel(tensor or Group(), experts=ExpertSettings(**settings))
    with weights.as_default(), building_for(parallel):
        module = weights.load(nn.ModuleDict({"mlp": MixtureOfExperts(*sizes, renormalise=True)}))
        return module["mlp"], ExpertLayers(module)


def attention_with(real_tokens):
    return SimpleNamespace(real_tokens=real_tokens, sequence=Group())


@pytest.mark.parametrize(("mode", "held"), [("tp", (6, WIDTH, 16)), ("ep", (2, WIDTH, 48))])
def test_the_ranks_hold_parts_that_sum_to_the_whole(mode, held):
    x = torch.randn(11, WIDTH)
    parts = [build(LoneRank(rank, 3), parallel=mode, ep_group="tp")[0] for rank in range(3)]
    assert {part.down.shape for part in parts} == {held}
    torch.testing.assert_close(sum(part(x) for part in parts), build()[0](x))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_shared_expert_adds_its_gated_output(tmp_path, ranks):
    gate, up, down = torch.randn(3, 2 * INNER, WIDTH) / 8
    saved = {"gate_proj": gate, "up_proj": up, "down_proj": down.T.contiguous()}
    saved = {f"mlp.shared_expert.{name}.weight": matrix.clone() for name, matrix in saved.items()}
    switch = saved["mlp.shared_expert_gate.weight"] = torch.randn(1, WIDTH) / 8
    plain = nn.ModuleDict({"mlp": MixtureOfExperts(WIDTH, INNER, EXPERTS, TOP_K)})
    for name, shard in [*plain.mlp.shards("mlp"), *plain.mlp.gate.shards("mlp.gate")]:
        saved[name] = shard.target.normal_(0, 1 / 8).clone()
    save_file(saved, tmp_path / "model.safetensors")
    x, parts = torch.randn(11, WIDTH), []
    for rank in range(ranks):
        weights = Weights(Checkpoint(tmp_path), torch.device("cpu"), torch.float32)
        with building_for(Parallel(LoneRank(rank, ranks))):
            layer = MixtureOfExperts(WIDTH, INNER, EXPERTS, TOP_K, shared=2 * INNER)
        parts.append(weights.load(nn.ModuleDict({"mlp": layer})).mlp(x))
    added = (x @ switch.T).sigmoid() * (nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down
    torch.testing.assert_close(sum(parts), plain.mlp(x) + added)


@pytest.mark.parametrize(
    ("mode", "ranks", "message"),
    [
        ("ep", 4, "6 experts .* 4 ranks; choose a tp_size that divides 6, or set 'parallel: tp'"),
        ("ep", 12, "6 experts .* 12 ranks"),
        ("tp", 5, "48 channels per expert .* 5 ranks"),
    ],
)
def test_an_uneven_division_is_refused(mode, ranks, message):
    with pytest.raises(StartupError, match=message):
        build(LoneRank(0, ranks), parallel=mode)


def test_debug_check_routing_catches_ranks_that_disagree():
    x = torch.randn(4, WIDTH)
    unchecked, _ = build(LoneRank(0, 2, skew=1), parallel="ep")
    agreeing, _ = build(LoneRank(0, 2), parallel="ep", debug_check_routing=True)
    assert torch.equal(agreeing(x), unchecked(x))
    disagreeing, layers = build(LoneRank(0, 2, skew=1), parallel="ep", debug_check_routing=True)
    with pytest.raises(RuntimeError, match="routed a token to different experts"):
        disagreeing(x)
    # Padding may hold anything.
    layers.before_forward(attention_with(torch.zeros(4, dtype=torch.bool)))
    assert torch.equal(disagreeing(x), unchecked(x))


@pytest.mark.parametrize("mode", ["tp", "ep"])
@pytest.mark.parametrize("masked", [False, True])
def test_mask_padding_skips_only_the_padding(mode, masked):
    layer, layers = build(parallel=mode, mask_padding=masked)
    x = torch.cat([torch.randn(4, WIDTH), PADDING.expand(3, WIDTH)])
    expected = layer(x[:4])
    layers.before_forward(attention_with(torch.arange(7) < 4))
    out = layer(x)
    torch.testing.assert_close(out[:4], expected)
    assert (out[4:] == 0).all() if masked else out[4:].isnan().all()


def test_the_load_of_real_tokens_is_logged_every_few_steps(caplog):
    caplog.set_level(logging.INFO, "mstar")
    layer, layers = build(LoneRank(0, 2), parallel="ep", log_expert_load_every=2)
    x = torch.randn(1, WIDTH).expand(7, WIDTH)
    chosen = layer.gate(x)[0].topk(TOP_K).indices
    for _ in range(5):
        layers.before_forward(attention_with(torch.arange(7) < 5))
        layer(x)
        layers.after_step()
    by_rank = [10 * int((chosen // 3 == rank).sum()) for rank in range(2)]
    spread = f"per rank {by_rank}, max/mean {max(by_rank) / 15:.2f}"
    report = (
        f"Expert load in the last 2 steps: {spread}\n"
        f"  mlp: {spread}, busiest expert {int(chosen.min())} with 10"
    )
    assert caplog.messages == [report] * 2


@pytest.mark.gpu
@torch.inference_mode()
def test_a_published_size_layer_replays_in_a_graph():
    width, experts, top_k = 2048, 128, 8
    settings = {"parallel": "ep", "debug_check_routing": True, "log_expert_load_every": 1}
    for tokens, masked in [(1, False), (48, True), (512, False), (2048, True)]:
        layer, layers = build(
            LoneRank(1, 2), (width, 768, experts, top_k), "cuda", mask_padding=masked, **settings
        )
        # The router reads its logits off the input, so that no rounding can change a route.
        layer.gate.weight.copy_(torch.eye(experts, width))
        x = torch.zeros(tokens, width, dtype=torch.bfloat16, device="cuda")
        real = torch.zeros(tokens, dtype=torch.bool, device="cuda")
        layers.before_forward(attention_with(real))
        layer(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer(x)
        held = HeldExperts(layer.gate_up.cpu().float(), layer.down.cpu().float(), 64, experts)
        for count in (tokens, (tokens + 1) // 2):
            rows = torch.cat([distinct_logits(count, experts), random(count, width - experts)], 1)
            x.fill_(float("nan"))[:count].copy_(rows)
            real.copy_(torch.arange(tokens) < count)
            layer.load.zero_()
            graph.replay()
            routes = ops.route(rows[:, :experts], top_k, True)
            assert_rows_close(out[:count], ops.run_experts(rows, routes, held))
            assert torch.equal(
                layer.load.cpu(), routes.experts.flatten().bincount(minlength=experts)
            )
            assert not (masked and out[count:].any())
