"""The keys of a config file."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, defstruct, field

from mstar.config.strict import convert_settings
from mstar.config.yaml_file import MAX_BYTES, read_yaml
from mstar.errors import ConfigError

Positive = Annotated[int, Meta(ge=1, le=2**62)]
Index = Annotated[int, Meta(ge=0, le=2**62)]
LoRARank = Annotated[int, Meta(ge=1, le=1024)]
_Ranks = Annotated[int, Meta(ge=1, le=256)]
# None means that it was not set.
Switch = bool | Annotated[int, Meta(ge=0, lt=2**31)] | None

DEFAULT_ALLREDUCE_KB = 512
# Before a checkpoint in `weights`, it asks for that architecture with random weights.
RANDOM_PREFIX = "random:"


class ExpertSettings(Struct, frozen=True):
    parallel: Literal["tp", "ep"] = "tp"
    ep_group: Literal["tp"] = "tp"
    debug_check_routing: bool = False
    log_expert_load_every: Index = 0
    mask_padding: bool = False

    def __post_init__(self) -> None:
        if self.parallel != "ep" and (self.debug_check_routing or self.log_expert_load_every):
            raise ValueError("debug_check_routing and log_expert_load_every need 'parallel: ep'")


class NodeGroup(Struct):
    node_names: Annotated[list[str], Meta(min_length=1)]
    ranks: Annotated[list[Index], Meta(min_length=1)]
    graph_walks: Annotated[list[str], Meta(min_length=1)] | None = None
    tp_size: Positive = 1
    sp_size: Positive = 1
    ep_config: ExpertSettings | None = None
    quantization: Literal["fp8"] | None = None


# The specification's tuning switches that change nothing, each under what the engine always does.
INERT_SWITCHES = {
    "plans one step ahead": ("tp_async_sched", "pre_plan"),
    "mixes a token node's walks in one step": ("speculation_mixes_walks",),
    "keeps sampled tokens on the device": ("device_loopback",),
    "keeps sampler state in device slots": ("sampler_ingraph_scatter", "sampler_slots"),
    "computes RoPE inside the decode graph": ("ingraph_decode_rope",),
    "allocates pages step by step unless a sequence reserves its length": ("kv_chain_lazy_steps",),
    "reuses decode plans and stages them in pinned memory": ("kv_plan_cache", "kv_pinned_indptrs"),
    "decodes in CUDA graphs with its own attention kernel": ("decode_tensor_cores",),
}
_INERT_KNOBS = [
    (name, Switch, None)
    for name in itertools.chain(*INERT_SWITCHES.values())
    if name not in ("tp_async_sched", "speculation_mixes_walks", "decode_tensor_cores")
]


class Knobs(defstruct("InertKnobs", _INERT_KNOBS, frozen=True)):  # type: ignore[misc]
    gc_gen0_threshold: Switch = None
    # YAML reads a bare `off` as false.
    step_thread_core: Literal["off", "auto"] | Switch = "off"

    def __post_init__(self) -> None:
        if self.step_thread_core is True:
            raise ValueError("set step_thread_core to off, auto or a CPU number")


class StreamSettings(Struct):
    # None asks for no limit, and leaving it out keeps the model's.
    max_items: Positive | UnsetType | None = UNSET


class VllmArgs(Struct, frozen=True, omit_defaults=True):
    """What vLLM's flags ask for. Which nodes and caches they mean depends on the model."""

    max_model_len: Positive | None = None
    tensor_parallel_size: _Ranks | None = None
    data_parallel_size: _Ranks | None = None
    enable_expert_parallel: bool = False
    quantization: Literal["fp8", "awq", "gptq", "compressed-tensors"] | None = None
    enable_prefix_caching: bool | None = None
    block_size: Positive | None = None


# Its `dict` holds the file that it came from, which is no key and is not sent to workers.
class EngineConfig(Struct, kw_only=True, dict=True):
    model: str
    weights: str | None = None
    # A branch, tag or commit of `weights`.
    revision: str | None = None
    # A Jinja file, or the template itself.
    chat_template: str | None = None
    trust_remote_code: bool = False
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    max_seq_len: Positive | None = None
    max_concurrent_requests: Positive = 512
    max_queued_requests: Index = 4096
    max_batch_tokens: Positive | None = None
    cuda_graphs: bool = True
    run_ahead: bool = True
    # None takes MSTAR_COMPILE_LEVEL, else 1.
    compile_level: Literal[0, 1, 2] | None = None
    gpu_memory_fraction: Annotated[float, Meta(gt=0, le=1)] | None = None
    mps: bool = False
    dist_timeout_s: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    heartbeat_timeout_s: Annotated[float, Meta(ge=0.1, le=1e9)] = 30
    step_timeout_s: Annotated[float, Meta(ge=0.1, le=1e9)] = 600
    tp_allreduce: Literal["nccl", "symm_oneshot", "symm_multimem", "flashinfer"] = "nccl"
    tp_allreduce_max_kb: Annotated[int, Meta(ge=1, le=65536)] = DEFAULT_ALLREDUCE_KB
    tp_async_sched: bool | list[str] | None = None
    speculation_mixes_walks: dict[str, bool | dict[str, bool]] = field(default_factory=dict)
    knobs: Knobs = field(default_factory=Knobs)
    node_groups: list[NodeGroup] = field(default_factory=list)
    vllm_args: VllmArgs = field(default_factory=VllmArgs)
    rank_devices: dict[Index, Index] = field(default_factory=dict)
    resources: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By name, each adapter's folder or Hugging Face id.
    lora_modules: dict[str, str] = field(default_factory=dict)
    # The engine works these two out from the adapters where they are None.
    max_loras: Annotated[int, Meta(ge=1, le=1024)] | None = None
    max_lora_rank: LoRARank | None = None
    allow_runtime_lora: bool = False
    handoff_mb: Annotated[int, Meta(ge=1, lt=2**20)] = 2048
    max_call_input_mb: Annotated[float, Meta(gt=0, le=2**30)] = 512
    upload_memory_mb: Annotated[float, Meta(ge=1, le=2**30)] = 1024
    client_streams: dict[str, StreamSettings] = field(default_factory=dict)
    ws_per_message_deflate: bool = True
    fetch_media: bool = True
    # Each is "host" or "host:port". Media URLs may lead to these although they are not public.
    private_media_hosts: list[str] = field(default_factory=list)
    # Checked one by one as they run, since a bad one is only skipped.
    warmup_requests: list[Any] = field(default_factory=list)
    model_kwargs: dict[str, Any] = field(default_factory=dict)

    def device_of(self, rank: int) -> int:
        return self.rank_devices.get(rank, rank)


class CacheSettings(Struct):
    max_num_pages: Positive | None = None
    page_size: Positive = 16
    max_seq_len: Positive | None = None
    cpu_offload_pages: Index = 0
    prefix_cache: bool = True
    prefix_cache_salt: str = ""
    # Safe in any layout: the leader alone owns the pages, and a rank that misses a step exits.
    prefix_cache_tp: bool = True

    def keeps_prefixes(self, ranks: int) -> bool:
        return self.prefix_cache and (ranks == 1 or self.prefix_cache_tp)


class SlotSettings(Struct):
    max_num_slots: Positive | None = None


class AttentionSettings(Struct):
    backend: Literal["auto", "flashinfer", "triton", "dense"] = "auto"
    flashinfer_backend: Literal["fa2", "fa3"] = "fa2"
    # Only for attention over a cache.
    decode_tensor_cores: bool = True
    # Only for attention without one.
    max_segments_per_request: Positive | None = None
    max_tokens_per_request: Positive | None = None


def parse_config(data: Any) -> EngineConfig:
    """Check a mapping with the keys of a config file."""
    if not isinstance(data, dict):
        raise ConfigError("a config is a mapping with at least the key 'model'")
    if "kv_cache" in data:
        raise ConfigError("move the top-level 'kv_cache' block under 'resources'", key="kv_cache")
    return convert_settings(data, EngineConfig)


def load_config(path: str | Path) -> EngineConfig:
    """Read and check a YAML config file."""
    try:
        with Path(path).open("rb") as file:
            data, source = read_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    try:
        config = parse_config(data)
    except ConfigError as error:
        raise source.locate(error) or ConfigError(f"{path}: {error}") from None
    vars(config)["source"] = source
    return config


@contextlib.contextmanager
def locating_faults(config: EngineConfig) -> Iterator[None]:
    """For the checks that need the model. If the config came from a file, they name the line."""
    try:
        yield
    except ConfigError as error:
        if (source := vars(config).get("source")) and (located := source.locate(error)):
            raise located from None
        raise
