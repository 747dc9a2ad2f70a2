"""Speech in: clips of fixed length, each with a transcript of fixed length."""

import io
import json
import statistics
from dataclasses import dataclass

import aiohttp
import numpy as np
import soundfile

from mstar.bench.workload import Figures, Reads, Workload, fresh_random, percentile
from mstar.errors import StartupError

SAMPLE_RATE = 16_000


@dataclass(frozen=True, kw_only=True)
class Transcription(Workload):
    route = "/v1/audio/transcriptions"

    clip_seconds: float = 30
    output_tokens: int = 100

    def clips(self, concurrency: int, run: int) -> np.ndarray:
        """Int16 noise, [clips, samples]. No clip comes twice."""
        generator = np.random.default_rng(fresh_random(concurrency, run).getrandbits(64))
        shape = (concurrency * self.rounds, round(self.clip_seconds * SAMPLE_RATE))
        return generator.integers(-3000, 3000, shape, np.int16)

    def bodies(self, model: str, concurrency: int, run: int) -> list[aiohttp.FormData]:
        fixed = {"model": model, "ignore_eos": True, "max_output_tokens": self.output_tokens}
        fields = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in ({"language": "en"} | self.options | fixed).items()
            if value is not None
        }
        forms = []
        for clip in self.clips(concurrency, run):
            file, form = io.BytesIO(), aiohttp.FormData(fields)
            soundfile.write(file, clip, SAMPLE_RATE, format="WAV")
            form.add_field("file", file.getvalue(), filename="clip.wav", content_type="audio/wav")
            forms.append(form)
        return forms

    def figures(self, replies: list[Reads], seconds: float) -> Figures:
        for reads in replies:
            self._check(b"".join(data for _, data in reads))
        waits = [reads[-1][0] for reads in replies]
        return {
            "times_real_time": len(replies) * self.clip_seconds / seconds,
            "reply_ms": 1e3 * statistics.median(waits),
            "reply_p99_ms": 1e3 * percentile(waits, 0.99),
        }

    def _check(self, body: bytes) -> None:
        try:
            tokens = json.loads(body)["usage"]["output_tokens"]
        except (ValueError, LookupError, TypeError):
            raise StartupError(f"a reply has no count of its tokens: {body[:200]!r}") from None
        if tokens != self.output_tokens:
            raise StartupError(f"a reply had {tokens} tokens, not {self.output_tokens}")
