"""Samples a frame of several codes a row, in the order that the node's module asks for them."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mstar.graph import FrameNode, Sampling
from mstar.kv_cache.hashing import first_code
from mstar.layers.module import FrameModule
from mstar.layers.staging import to_device, to_host
from mstar.sampling import metadata
from mstar.sampling.base import Collect, SampledRows, StepSampler, non_finite, positions_of
from mstar.sampling.sampler import Sampler
from mstar.scheduler.output import NewRequestData, RowOutput, ScheduledRequest

# The increment and the multipliers of the SplitMix64 generator, as signed integers.
_GAMMA, _MIXERS = -0x61C8864680B583EB, (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


class FrameSampler(StepSampler):
    """A position's `ids` are its codes, its condition, and -1 or the slot that has its codes."""

    def __init__(self, node: FrameNode, module: FrameModule, sampler: Sampler) -> None:
        self.padding = [(0,) * (node.codes + 1)]
        self._module, self._sampler, self._codes = module, sampler, node.codes
        slots = sampler.padding_slot + 1
        self._latest = torch.zeros(slots, node.codes, dtype=torch.int32, device=sampler.device)
        self._residual = sampler.describe([sampler.padding_slot] * slots, [0] * slots)
        # Per slot, the mask of a loop's opening, and how many steps that lasts.
        self._openings = np.zeros((slots, 2), np.int32)

    def start(self, row: ScheduledRequest, start: NewRequestData) -> None:
        assert start.sampling
        sampling, sampler, first = start.sampling, self._sampler, start.tokens[0]
        sampler.start(row.slot, sampling, start.seed, [], [first_code(first)])
        given = sampling.residual or sampling
        plain = {name: getattr(given, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        residual = Sampling(**plain)
        self._residual[row.slot] = metadata.describe(residual, sampler.padding_slot, start.seed, 0)
        self._openings[row.slot] = (
            sampler.mask_numbers[sampling.opening_mask],
            sampling.opening_steps,
        )
        self._latest[row.slot] = to_device(torch.tensor(first, dtype=torch.int32), sampler.device)

    def describe(self, rows: list[ScheduledRequest]) -> list[np.ndarray]:
        """A step has only prompts or only loops, and either may be padded."""
        slots, positions = [row.slot for row in rows], np.array(positions_of(rows)) * self._codes
        if rows[0].slot < 0:
            given: list[Any] = [frame for row in rows for frame in row.tokens or ()]
            frames = np.fromiter(chain.from_iterable(given), np.int32).reshape(len(given), -1)
            ids = np.pad(frames, ((0, 0), (0, 1)), constant_values=-1)
        else:
            ids = np.zeros((len(rows), self._codes + 2), np.int32)
            ids[:, -2], ids[:, -1] = [row.condition for row in rows], slots
        described = self._residual[slots, None].repeat(self._codes, axis=1)
        described[:, 0] = self._sampler.describe(slots, [0] * len(rows))
        described[:, :, metadata.POSITION] = positions[:, None] + np.arange(self._codes)
        masks, lengths = self._openings[slots].T
        opens = lengths > [row.step for row in rows]
        described[opens, 0, metadata.MASK] = masks[opens]
        return [ids, described]

    def look_up(self, ids: Tensor) -> Tensor:
        codes, condition, slots = ids.split([self._codes, 1, 1], dim=1)
        return torch.cat([codes.where(slots < 0, self._latest[slots[:, 0]]), condition], dim=1)

    def sample(self, hidden: Tensor, previous: Tensor, metadata: Tensor) -> Tensor:
        code_sampler = _CodeSampler(self._sampler, metadata.transpose(0, 1).contiguous())
        codes = self._module.sample_frame(hidden, previous, code_sampler).int()
        self._latest[code_sampler.slots] = codes
        return torch.cat([codes.T, torch.stack(code_sampler.are_finite).amin(0, keepdim=True)])

    def finish(self, step: SampledRows) -> Collect:
        on_host = to_host(step.sampled)
        return lambda: [
            RowOutput(tuple(codes), codes) if is_finite else non_finite()
            for *codes, is_finite in on_host.T[: len(step.rows)].tolist()
        ]


class _CodeSampler:
    """A `CodeSampler`. `rows` has the metadata of each of the frame's codes."""

    def __init__(self, sampler: Sampler, rows: Tensor) -> None:
        self._sampler, self._rows = sampler, rows
        self.slots = rows[0, :, metadata.SLOT]
        self.are_finite: list[Tensor] = []

    def __call__(self, logits: Tensor, unpenalised: Tensor | None = None) -> Tensor:
        if unpenalised is not None:
            self._sampler.seen.index_fill_(1, unpenalised, 0)
        codes, is_finite = self._sampler.sample(logits, self._rows[len(self.are_finite)])
        self.are_finite.append(is_finite)
        return codes

    def noise(self, size: int) -> Tensor:
        words = self._rows[0].long()[:, :, None]
        key = (words[:, metadata.KEY_HIGH] << 32) + words[:, metadata.KEY_LOW]
        counter = words[:, metadata.POSITION] * size + torch.arange(size, device=words.device)
        x = key + counter * _GAMMA
        for mixer in _MIXERS:
            x = (x ^ (x >> 32) & 0xFFFFFFFF) * mixer
        uniform = ((x >> 41) + (2**22 + 0.5)) / 2**23
        return torch.special.ndtri(uniform)
