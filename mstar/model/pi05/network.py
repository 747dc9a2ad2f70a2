"""The two Gemmas: one caches the observation, and the action expert attends to that cache."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    Capture,
    Embedding,
    FusedLinear,
    GemmaRMSNorm,
    Linear,
    NodeModule,
    RMSNorm,
    Rotary,
    Rotation,
    allow_lora,
    mixes_adapters,
)
from mstar.layers.ops import geglu, rotate_and_store
from mstar.model.pi05 import flow
from mstar.model.pi05.config import MAX_CAMERAS, GemmaConfig, Pi05Config

_CAPTURED_CHUNKS = (1, 2, 3, 4, 6, 8, 12, 16)
# A lone observation is padded to a multiple of this many tokens.
_STEP = 32


class Modulation(nn.Module):
    """Gives a norm its scale and shift, and the branch after it a gate, from the flow's time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width, dtype=torch.float32)


class Block(nn.Module):
    def __init__(self, config: GemmaConfig, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        width, head, inner = config.hidden_size, config.head_dim, config.intermediate_size
        queries = config.num_attention_heads * head
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        parts = {"self_attn.q_proj": queries, "self_attn.k_proj": head, "self_attn.v_proj": head}
        self.qkv = FusedLinear(width, parts)
        self.o_proj = Linear(queries, width)
        self.gate_and_up = FusedLinear(width, {"mlp.gate_proj": inner, "mlp.up_proj": inner})
        self.down_proj = Linear(inner, width)


class Prefix(nn.Module):
    def __init__(self, config: GemmaConfig, norm: type[RMSNorm]) -> None:
        super().__init__()
        self._head_dim = config.head_dim
        self._rotary = Rotary(config.head_dim, config.rope_parameters)
        self.layers = nn.ModuleList(
            Block(config, lambda: norm(config.hidden_size, config.rms_norm_eps))
            for _ in range(config.num_hidden_layers)
        )

    def forward(self, batch: Batch, x: Tensor) -> None:
        attention = batch.attention("attn")
        self._run_layers(x, attention.positions, attention)

    def alone(self, batch: Batch, x: Tensor, length: Tensor) -> Tensor:
        """The cache of one padded row. With no attention to plan, this is a single graph."""
        places = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
        cache = x.new_empty(1, len(self.layers), 2, len(places), 1, self._head_dim)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
            keys, values = cache[0, layer]
            q = rotate_and_store(q, k, v, rotation, None, keys, values, places)
            return flow.attend_to_shared_keys(q, keys[None, :, 0], values[None, :, 0], length)

        self._run_layers(x[0], places[None], attend)
        return cache

    def _run_layers(self, x: Tensor, positions: Tensor, attention: Callable[..., Tensor]) -> None:
        rotation, residual = self._rotary(positions), None
        for index, layer in enumerate(_blocks(self.layers)):
            x, residual = layer.input_layernorm(x, residual)
            q, k, v = layer.qkv.heads(x, self._head_dim)
            attended = attention(index, q, k, v, rotation)
            # Of the last layer, only the keys and values are ever read.
            if index < len(self.layers) - 1:
                x, residual = layer.post_attention_layernorm(layer.o_proj(attended), residual)
                x = layer.down_proj(geglu(layer.gate_and_up(x)))


class Expert(nn.Module):
    """The actions and the residual stream stay in float32."""

    def __init__(self, config: Pi05Config) -> None:
        super().__init__()
        gemma, width = config.expert, config.expert.hidden_size
        self._config, self._dtype = config, torch.get_default_dtype()
        self._rotary = Rotary(gemma.head_dim, gemma.rope_parameters)
        self.layers = nn.ModuleList(
            Block(gemma, lambda: Modulation(width)) for _ in range(gemma.num_hidden_layers)
        )
        self.norm = Modulation(width)
        self.time_mlp_in = nn.Linear(width, width, dtype=torch.float32)
        self.time_mlp_out = nn.Linear(width, width, dtype=torch.float32)
        self.action_in_proj = nn.Linear(config.max_action_dim, width, dtype=torch.float32)
        self.action_out_proj = nn.Linear(width, config.max_action_dim, dtype=torch.float32)
        allow_lora(self.action_in_proj, self.action_out_proj)

    @torch.no_grad()
    def tabulate_times(self) -> None:
        """Every flow visits the same times, so a table replaces the layers that read the time."""
        config, steps = self._config, self._config.num_inference_steps
        times = 1 - torch.arange(steps, dtype=torch.float64) / steps
        shares = torch.linspace(0, 1, config.expert.hidden_size // 2, dtype=torch.float64)
        periods = config.min_period * (config.max_period / config.min_period) ** shares
        angles = 2 * math.pi * times[:, None] / periods
        time = torch.cat((angles.sin(), angles.cos()), 1).float()
        time = F.silu(self.time_mlp_out(F.silu(self.time_mlp_in(time))))
        norms = [part for part in self.modules() if isinstance(part, Modulation)]
        # [steps, norms, scale and shift and gate, width]
        self._table = torch.stack([norm.dense(time) for norm in norms], 1).unflatten(2, (3, -1))
        self._table[:, :, 0] += 1
        for norm in norms:
            del norm.dense
        del self.time_mlp_in, self.time_mlp_out

    @mixes_adapters
    def forward(self, batch: Batch, noise: Tensor, cache: Tensor, lengths: Tensor) -> Tensor:
        """Euler steps from `noise`. Each puts its keys after the prefix in the rows' `cache`."""
        rows, horizon, _ = noise.shape
        positions = lengths[:, None] + torch.arange(horizon, device=noise.device)
        rotation = self._rotary(positions.view(1, -1))
        row_starts = torch.arange(rows, device=noise.device)[:, None] * cache.shape[1:4].numel()
        slots, key_counts = (row_starts + positions).view(-1), lengths + horizon
        actions = noise.flatten(0, 1)
        for modulations in self._table:
            velocity = self._velocity(actions, modulations, rotation, cache, slots, key_counts)
            actions = actions.add(velocity, alpha=-1 / len(self._table))
        return actions.view_as(noise)

    def _velocity(
        self,
        actions: Tensor,
        modulations: Tensor,
        rotation: Rotation,
        cache: Tensor,
        slots: Tensor,
        key_counts: Tensor,
    ) -> Tensor:
        gemma, flat, width = self._config.expert, cache.flatten(0, 3), cache.shape[3]
        residual, upcoming = self.action_in_proj(actions), iter(modulations)
        gate: Tensor | None = None

        def add_and_norm(branch: Tensor | None, dtype: torch.dtype = self._dtype) -> Tensor:
            nonlocal residual, gate
            scale, shift, next_gate = next(upcoming)
            x, residual = flow.gated_add_norm(
                residual, branch, gate, scale, shift, gemma.rms_norm_eps, dtype
            )
            gate = next_gate
            return x

        branch = None
        for index, layer in enumerate(_blocks(self.layers)):
            keys, values = flat[2 * index * width :], flat[(2 * index + 1) * width :]
            q = flow.project_and_store(
                add_and_norm(branch), layer.qkv, rotation, keys, values, slots
            )
            keys, values = cache[:, index, :, :, 0].unbind(1)
            attended = flow.attend_to_shared_keys(q, keys, values, key_counts)
            x = add_and_norm(flow.project_in_parts(attended, layer.o_proj))
            branch = flow.project_in_parts(
                flow.project_geglu(x, layer.gate_and_up), layer.down_proj
            )
        return self.action_out_proj(add_and_norm(branch, torch.float32))


class Gemmas(NodeModule):
    def __init__(self, config: Pi05Config, norm: type[RMSNorm] = GemmaRMSNorm) -> None:
        super().__init__()
        self._config = config
        self._cache_width = config.max_prefix + config.chunk_size
        self.words = Embedding(config.language.vocab_size, config.language.hidden_size)
        self.prefix, self.expert = Prefix(config.language, norm), Expert(config)

    def captures(self) -> list[Capture]:
        config, gemma = self._config, self._config.language
        seen, most_text = config.tokens_per_camera, config.tokenizer_max_length
        alone = {
            -(-(cameras * seen + text) // _STEP) * _STEP
            for cameras in range(1, MAX_CAMERAS + 1)
            for text in range(1, most_text + 1)
        }
        # More tokens than two observations have keep the GPU busy with no graph, and no padding.
        pairs = range(2 * (seen + _STEP), 4 * seen + most_text, 2 * _STEP)
        chunk = (
            torch.zeros(config.chunk_size, config.max_action_dim, dtype=torch.float32),
            torch.zeros(gemma.num_hidden_layers, 2, self._cache_width, 1, gemma.head_dim),
            torch.zeros((), dtype=torch.int32),
        )
        token, one = torch.zeros(gemma.hidden_size), torch.ones((), dtype=torch.int32)
        return [
            *(Capture(self.prefix.alone, (token.repeat(n, 1), one), sizes=(1,)) for n in alone),
            Capture(self.prefix, (token,), ("kv_cache",), packed=True, sizes=tuple(pairs)),
            Capture(self.expert, chunk, sizes=_CAPTURED_CHUNKS),
        ]

    def prefill(self, batch: Batch) -> None:
        words = self.words(torch.cat(batch["ids"])) * self._config.language.hidden_size**0.5
        rows = zip(batch["pictures"], words.split(list(map(len, batch["ids"]))), strict=True)
        x = torch.cat([part for row in rows for part in row])
        if len(batch) > 1:
            batch.replay(self.prefix, x)
            return
        padded, length = F.pad(x, (0, 0, 0, -len(x) % _STEP)), torch.tensor([len(x)]).int()
        cache = batch.replay(self.prefix.alone, padded[None], length)
        batch.write_cache("kv_cache", cache[0, :, :, : len(x)])

    @mixes_adapters
    def action_gen(self, batch: Batch) -> Tensor:
        noise = batch.noise(self._config.chunk_size, self._config.max_action_dim)
        for row, given in enumerate(batch["noise"]):
            if given is not None:
                noise[row] = given
        return batch.replay(self.expert, noise, *batch.read_cache("kv_cache", self._cache_width))


def _blocks(layers: nn.ModuleList) -> list[Block]:
    return [layer for layer in layers if isinstance(layer, Block)]
