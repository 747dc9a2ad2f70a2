"""The same requests through transformers' `generate`, in this process and with no server."""

import itertools
import logging
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.generation.streamers import BaseStreamer

from mstar.bench.completions import Completions
from mstar.bench.workload import Figures, medians

log = logging.getLogger(__name__)


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def put(self, value: Any) -> None:
        self.ticks.append(time.perf_counter())

    def end(self) -> None:
        # The first tick was the prompt.
        del self.ticks[0]


class Baseline:
    """Uses the server's default dtype, and random weights when the folder has none."""

    def __init__(
        self, folder: Path, workload: Completions, batched: bool, compiled: bool = True
    ) -> None:
        self._workload, self._batched = workload, batched
        on_gpu = torch.cuda.is_available()
        self._settings: dict[str, dict[str, Any]] = {"dynamic cache": {}}
        if on_gpu and compiled:
            # A static cache makes `generate` compile its step and replay it as a CUDA graph.
            self._settings["static cache, compiled"] = {"cache_implementation": "static"}
        dtype = torch.bfloat16 if on_gpu else torch.float32
        self._model: Any
        if any(folder.glob("*.safetensors")):
            self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        else:
            with torch.device("cuda" if on_gpu else "cpu"):
                config = AutoConfig.from_pretrained(folder)
                self._model = AutoModelForCausalLM.from_config(config, dtype=dtype)
            if (folder / "generation_config.json").exists():
                self._model.generation_config = GenerationConfig.from_pretrained(folder)
        self._model.to("cuda" if on_gpu else "cpu").eval()
        generation = self._model.generation_config
        generation.eos_token_id, generation.pad_token_id = None, 0

    def measure(self, concurrency: int) -> dict[str, Any]:
        """The figures of the fastest setting, and the speed of each one tried."""
        size, tried = concurrency if self._batched else 1, {}
        for name, setting in self._settings.items():
            log.info("transformers, %s, in batches of %d", name, size)
            # Each batch size gets code compiled for exactly its shapes.
            torch.compiler.reset()
            self._run(self._workload.prompts(concurrency, run=-1)[:size], size, setting)
            # Its batches do not overlap, so one round says as much as several.
            prompts = (
                self._workload.prompts(concurrency, run) for run in range(self._workload.runs)
            )
            tried[name] = medians([self._run(run[:concurrency], size, setting) for run in prompts])
        best = max(tried, key=lambda name: tried[name]["tokens_per_second"])
        speeds = {name: figures["tokens_per_second"] for name, figures in tried.items()}
        return {"setting": best, "batch_size": size, **tried[best], "tried": speeds}

    def _run(self, prompts: list[list[int]], size: int, setting: dict[str, Any]) -> Figures:
        intervals, length, started = [], self._workload.output_tokens, time.perf_counter()
        for ids in torch.tensor(prompts, device=self._model.device).split(size):
            clock = _Clock()
            output = self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=length,
                streamer=clock,
                **setting,
            )
            if output.shape[1] != ids.shape[1] + length:
                raise RuntimeError("transformers stopped before the full length")
            intervals += [after - before for before, after in itertools.pairwise(clock.ticks)]
        return {
            "tokens_per_second": len(prompts) * length / (time.perf_counter() - started),
            "between_tokens_ms": 1e3 * statistics.median(intervals),
        }
