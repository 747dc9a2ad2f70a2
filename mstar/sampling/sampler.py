"""Batched, seeded sampling.

The token with the largest score + Gumbel noise wins, among those that top-k, top-p and min-p keep.
The noise is a hash of (seed, position, token), so batch, placement and device cannot change it.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mstar.layers.module import LogitsProcessor
from mstar.layers.staging import to_device
from mstar.sampling import metadata
from mstar.transport.messages import Sampling

_WORD = 0xFFFFFFFF


class Sampler:
    """Holds each running call's state in a slot. Slot number `slots` is for padding rows."""

    def __init__(
        self,
        vocab_size: int,
        slots: int,
        masks: Mapping[str, Collection[int]],
        device: torch.device,
    ) -> None:
        self.device, self.padding_slot = device, slots
        self._vocab_size = vocab_size
        self.mask_numbers = {name: number for number, name in enumerate([None, *masks])}
        self._banned = torch.zeros(len(masks) + 1, vocab_size, dtype=torch.int8, device=device)
        for name, tokens in masks.items():
            self._banned[self.mask_numbers[name], list(tokens)] = 1
        self.seen = torch.empty(slots + 1, vocab_size, dtype=torch.int16, device=device)
        self._metadata = np.stack([metadata.describe(Sampling(), slots, 0, 0)] * (slots + 1))
        # Every token id, then each slot's latest token: one gather serves both kinds of input.
        self._lookup = torch.arange(vocab_size + slots + 1, dtype=torch.int32, device=device)
        self._latest = self._lookup[vocab_size:].zero_()

    def start(
        self, slot: int, sampling: Sampling, seed: int, prompt: list[int], generated: list[int]
    ) -> None:
        mask = self.mask_numbers[sampling.mask]
        self._metadata[slot] = metadata.describe(sampling, slot, seed, mask)
        if sampling.is_penalised:
            seen = np.zeros(self._vocab_size, np.int16)
            seen[prompt] = 1
            np.add.at(seen, generated, 2)
            self.seen[slot] = to_device(torch.from_numpy(seen), self.device)

    def latest_token_id(self, slot: int) -> int:
        """What to give `look_up` for the token that `slot` sampled last."""
        return self._vocab_size + slot

    def look_up(self, ids: Tensor) -> Tensor:
        return self._lookup.index_select(0, ids)

    def describe(self, slots: list[int], positions: list[int]) -> np.ndarray:
        """The `rows` for `sample`, still on the host."""
        rows = self._metadata[slots]
        rows[:, metadata.POSITION] = positions
        return rows

    def sample(
        self, logits: Tensor, rows: Tensor, processors: Sequence[LogitsProcessor] = ()
    ) -> Tensor:
        """Int32 [2, rows]: each token, and whether its logits were finite. On a GPU it never syncs.

        A token is valid either way, since its next step may be under way before the host looks.
        """
        slots = rows[:, metadata.SLOT].long() if processors else rows
        for processor in processors:
            logits = processor.restrict(logits, slots)
        if logits.is_cuda:
            from mstar.sampling import kernels

            sampled = kernels.sample(logits, rows, self._banned, self.seen, self._latest)
        else:
            sampled = sample_on_host(logits, rows, self._banned, self.seen, self._latest)
        for processor in processors:
            processor.advance(slots, sampled[0])
        return sampled


def sample_on_host(
    logits: Tensor, rows: Tensor, banned: Tensor, seen: Tensor, latest: Tensor
) -> Tensor:
    floats = rows.view(torch.float32)
    slots = rows[:, metadata.SLOT]
    scores = logits.float().nan_to_num(-metadata.MAX_SCORE)
    if len(penalised := rows[:, metadata.PENALISED].nonzero()[:, 0]):
        scores[penalised] = _penalise(scores[penalised], seen[slots[penalised]], floats[penalised])
    temperature = floats[:, metadata.TEMPERATURE, None]
    scores /= torch.where(temperature > 0, temperature, 1)
    scores.clamp_(-metadata.MAX_SCORE, metadata.MAX_SCORE)
    if rows[:, metadata.MASK].any():
        scores.masked_fill_(banned[rows[:, metadata.MASK]].bool(), -torch.inf)
    if len(random := temperature[:, 0].nonzero()[:, 0]):
        kept = _truncate(scores[random], rows[random], floats[random])
        scores[random] = kept + _gumbel(rows[random], scores.shape[1])
    tokens = scores.argmax(dim=1).int()
    latest[slots] = tokens
    counted = slots[penalised], tokens[penalised]
    seen[counted] += 2 * (seen[counted] < metadata.MAX_SEEN).short()
    return torch.stack([tokens, (logits.amax(1) < torch.inf).int()])


def _penalise(scores: Tensor, seen: Tensor, floats: Tensor) -> Tensor:
    repetition = floats[:, metadata.REPETITION, None]
    penalised = torch.where(scores > 0, scores / repetition, scores * repetition)
    generated = seen >> 1
    return (
        torch.where(seen > 0, penalised, scores)
        - floats[:, metadata.PRESENCE, None] * (generated > 0)
        - floats[:, metadata.FREQUENCY, None] * generated
    )


def _truncate(scores: Tensor, rows: Tensor, floats: Tensor) -> Tensor:
    """Top-k, then top-p over what top-k kept, then min-p. Equal scores stay or go together."""
    floor = scores.amax(1, keepdim=True) + floats[:, metadata.LOG_MIN_P, None]
    top_k, top_p = rows[:, metadata.TOP_K, None].long(), floats[:, metadata.TOP_P, None]
    if top_k.any() or (top_p < 1).any():
        size = scores.shape[1]
        # numpy's vectorised sort is many times faster than PyTorch's here.
        ranked = torch.from_numpy(np.sort(scores.numpy(), axis=1)).flip(1)
        kth = ranked.gather(1, torch.where(top_k > 0, top_k, size).clamp(max=size) - 1)
        shares = ranked.masked_fill(ranked < kth, -torch.inf).softmax(1)
        within = (shares.cumsum(1) - shares < top_p) | (top_p >= 1)
        last_within = ranked.gather(1, within.sum(1, keepdim=True) - 1)
        floor = floor.maximum(kth).maximum(last_within)
    return scores.masked_fill(scores < floor, -torch.inf)


def _hash(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * np.uint32(metadata.HASH_FIRST)
    x = (x ^ (x >> 15)) * np.uint32(metadata.HASH_SECOND)
    return x ^ (x >> 16)


def _gumbel(rows: Tensor, vocab_size: int) -> Tensor:
    words = rows.numpy().view(np.uint32)[:, :, None]
    inner = _hash(words[:, metadata.KEY_LOW] ^ _hash(words[:, metadata.POSITION]))
    outer = _hash(words[:, metadata.KEY_HIGH] + inner)
    bits = _hash(_hash(np.arange(vocab_size, dtype=np.uint32) ^ inner) + outer)
    uniform = ((torch.from_numpy(bits.astype(np.float32)) + 0.5) / (_WORD + 1)).clamp(
        max=1 - 2**-24
    )
    return -(-torch.log1p(-uniform)).log()
