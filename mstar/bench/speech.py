"""Speech out: streamed utterances, timed as a player with no buffer would play them."""

import itertools
import statistics
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mstar.bench.workload import Figures, Reads, Workload, fresh_random, percentile
from mstar.errors import StartupError

_WORDS = Path(__file__).with_name("words.txt").read_text().split()


@dataclass(frozen=True)
class Playback:
    seconds: float
    first_audio: float
    underran: bool


def listen(reads: Reads) -> Playback:
    """Playback of a WAV stream starts with its first sample, and underruns when a piece is late."""
    wav = b"".join(data for _, data in reads)
    form, samples = wav.find(b"fmt "), wav.find(b"data") + 8
    if not (wav.startswith(b"RIFF") and 0 < form < samples - 24 and samples < len(wav)):
        raise StartupError(f"a reply is not a WAV file with sound in it: {wav[:60]!r}")
    [bytes_per_second] = struct.unpack_from("<I", wav, form + 16)
    totals = itertools.accumulate(len(data) for _, data in reads)
    in_hand = [
        (at, (total - samples) / bytes_per_second)
        for (at, _), total in zip(reads, totals, strict=True)
        if total > samples
    ]
    start = in_hand[0][0]
    late = (at - start > seconds for (_, seconds), (at, _) in itertools.pairwise(in_hand))
    return Playback(in_hand[-1][1], start, any(late))


@dataclass(frozen=True, kw_only=True)
class Speech(Workload):
    route = "/v1/audio/speech"

    # About ten seconds, when read aloud.
    words: int = 25
    # For a model that samples tokens. None lets each utterance end by itself.
    output_tokens: int | None = None

    def texts(self, concurrency: int, run: int) -> list[str]:
        """One sentence for each request, distinct from all others."""
        generator = fresh_random(concurrency, run)
        return [
            " ".join(generator.choices(_WORDS, k=self.words)).capitalize() + "."
            for _ in range(concurrency * self.rounds)
        ]

    def bodies(self, model: str, concurrency: int, run: int) -> list[dict[str, Any]]:
        shared = {"voice": "alloy"} | self.options | {"model": model, "response_format": "wav"}
        if self.output_tokens:
            shared |= {"ignore_eos": True, "max_output_tokens": self.output_tokens}
        return [shared | {"input": text} for text in self.texts(concurrency, run)]

    def figures(self, replies: list[Reads], seconds: float) -> Figures:
        playbacks = [listen(reads) for reads in replies]
        lengths, waits = [h.seconds for h in playbacks], [h.first_audio for h in playbacks]
        if self.output_tokens and min(lengths) < 0.99 * max(lengths):
            raise StartupError(
                f"replies of {self.output_tokens} tokens lasted from {min(lengths):.2f} to "
                f"{max(lengths):.2f} s; they should be alike"
            )
        return {
            "audio_seconds_per_second": sum(lengths) / seconds,
            "first_audio_ms": 1e3 * statistics.median(waits),
            "first_audio_p99_ms": 1e3 * percentile(waits, 0.99),
            "never_dry": statistics.mean(not h.underran for h in playbacks),
            "utterance_seconds": statistics.mean(lengths),
        }
