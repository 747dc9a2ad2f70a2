"""Which tokens may come next when Whisper writes timestamps. It runs inside the captured step.

A segment is a timestamp, text and a timestamp, and time never runs backwards.
"""

import torch
from torch import Tensor

from mstar.model.whisper.config import GenerationConfig

# Where a row is: writing no timestamps, after a segment's first, in its text, or after its second.
_UNTIMED, _OPENED, _IN_TEXT, _CLOSED = range(4)


class TimestampRules:
    def __init__(
        self, tokens: GenerationConfig, vocab_size: int, slots: int, device: torch.device
    ) -> None:
        self._end, self._first = tokens.eos_token_id, tokens.first_timestamp
        self._timestamps = torch.arange(self._first, vocab_size, device=device)
        self._suppressed = torch.zeros(self._first, dtype=torch.bool, device=device)
        self._suppressed[[*(tokens.suppress_tokens or ()), tokens.no_timestamps_token_id]] = True
        self._phase = torch.zeros(slots, dtype=torch.int32, device=device)
        self._latest = torch.zeros(slots, dtype=torch.int32, device=device)

    def start(self, slot: int, mask: str | None, generated: list[int]) -> None:
        self._phase[slot].fill_(_OPENED if mask == "timed" else _UNTIMED)
        if mask == "timed":
            self._latest[slot].fill_(generated[0])

    def restrict(self, logits: Tensor, slots: Tensor) -> Tensor:
        end, first = self._end, self._first
        text, controls, times = logits[:, :end], logits[:, end:first], logits[:, first:]
        phase, latest = self._phase[slots, None], self._latest[slots, None]
        closed = phase == _CLOSED
        # A segment may begin where the last one ended, but may not be empty.
        too_early = self._timestamps < latest + ~closed
        times.masked_fill_((phase == _OPENED) | (too_early & (phase != _UNTIMED)), -torch.inf)
        text.masked_fill_(self._suppressed[:end], -torch.inf)
        best_text = text.amax(1, keepdim=True).masked_fill(closed, -torch.inf)
        best_control = controls.masked_fill(self._suppressed[end:], -torch.inf).amax(1, True)
        # Neighbouring times share their probability, so they compete with the rest as one.
        time_wins = times.float().logsumexp(1, keepdim=True) > best_text.maximum(best_control)
        time_wins &= phase != _UNTIMED
        text.masked_fill_(closed | time_wins, -torch.inf)
        controls.masked_fill_(time_wins, -torch.inf)
        return logits

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        phase, is_time = self._phase[slots], tokens >= self._first
        following = torch.where(is_time, torch.where(phase == _IN_TEXT, _CLOSED, _OPENED), _IN_TEXT)
        self._phase[slots] = torch.where(phase == _UNTIMED, phase, following.int())
        self._latest[slots] = torch.where(is_time, tokens, self._latest[slots])
