"""The tuning switches: their environment variables, and what to say about those with no effect."""

import os
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from mstar.config.schema import DEFAULT_ALLREDUCE_KB, INERT_SWITCHES, EngineConfig, Knobs
from mstar.config.strict import check_known, convert
from mstar.errors import ConfigError

_WORDS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


def with_environment(config: EngineConfig) -> EngineConfig:
    """A copy in which each variable that is set has replaced the file's value."""
    knobs = asdict(config.knobs)
    for name in knobs:
        variable = f"MSTAR_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            knobs[name] = _parse(text)
            try:
                convert({name: knobs[name]}, Knobs, ConfigError)
            except ConfigError:
                words = "off, auto or a CPU" if name == "step_thread_core" else "true, false or a"
                raise ConfigError(f"{variable} is {text!r}; set it to {words} number") from None
    nodes = config.tp_async_sched
    if text := os.environ.get("MSTAR_TP_ASYNC_SCHED", "").strip():
        value = _parse(text)
        nodes = bool(value) if value in (0, 1) else [name.strip() for name in text.split(",")]
    level = _compile_level() if config.compile_level is None else config.compile_level
    return replace(config, knobs=Knobs(**knobs), tp_async_sched=nodes, compile_level=level)


def _compile_level() -> int:
    text = os.environ.get("MSTAR_COMPILE_LEVEL", "").strip() or "1"
    if text not in ("0", "1", "2"):
        raise ConfigError(f"MSTAR_COMPILE_LEVEL is {text!r}; set it to 0, 1 or 2")
    return int(text)


def _parse(text: str) -> Any:
    return int(text) if text.isdecimal() else _WORDS.get(text.lower(), text.lower())


def check_switches(config: EngineConfig, token_walks: Mapping[str, Collection[str]]) -> None:
    """The names that switches are given must be those of nodes, and of their token walks."""
    for node in config.tp_async_sched if isinstance(config.tp_async_sched, list) else ():
        check_known("node", node, token_walks, "tp_async_sched")
    at = "speculation_mixes_walks"
    for node, walks in config.speculation_mixes_walks.items():
        check_known("node", node, token_walks, at)
        if not token_walks[node]:
            raise ConfigError(f"node {node!r} has no walks that share a step; remove it", at)
        for walk in walks if isinstance(walks, dict) else ():
            check_known("token walk", walk, token_walks[node], f"{at}.{node}")


def describe_inert(config: EngineConfig, on_gpu: bool) -> list[str]:
    """A line for each kind of setting that was given but changes nothing."""
    values = ChainMap(asdict(config), asdict(config.knobs), *config.resources.values())
    clauses = [
        f"{behavior} ({', '.join(given)})"
        for behavior, names in INERT_SWITCHES.items()
        if (given := [name for name in names if values.get(name) not in (None, {})])
    ]
    lines = [f"these switches change nothing, as mstar always {'; '.join(clauses)}"] * bool(clauses)
    if config.tp_allreduce == "nccl":
        if config.tp_allreduce_max_kb != DEFAULT_ALLREDUCE_KB:
            lines.append("tp_allreduce_max_kb changes nothing while tp_allreduce is nccl")
    elif all(group.tp_size * group.sp_size == 1 for group in config.node_groups):
        lines.append("tp_allreduce changes nothing, as no node group sets tp_size or sp_size")
    if config.gpu_memory_fraction and not on_gpu:
        lines.append("gpu_memory_fraction changes nothing on a CPU")
    if config.compile_level in (0, 2) and not (on_gpu and config.cuda_graphs):
        lines.append(f"-O{config.compile_level} changes nothing without CUDA graphs")
    return lines
