"""What `inspection` finds out about a model. It is plain data, so reading it needs no torch."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from msgspec import Struct

from mstar.graph import Attention, Checkpoint, PagedCache, StartupError
from mstar.processing.transformers_cache import run_cached
from mstar.processing.transformers_jobs import RESULT

# The attention kernels take heads in steps of 16 channels, so others are padded with zeros.
_HEAD_ALIGNMENT, _LEAST_HEAD = 16, 32


class AttentionCall(Struct):
    """One call to the attention interface. Each has a layer of the cache."""

    module: str
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    softcap: float | None
    window: int | None
    # Its queries and keys come straight from a RoPE that our kernel can apply instead.
    fuses_rope: bool


class Replacements(Struct):
    """By path, the modules that compute what one of our layers does."""

    # In the order in which they run, with each one's style in the plan for tensor parallelism.
    linears: dict[str, str | None]
    # Their q_proj, k_proj and v_proj read the same input.
    qkv: list[str]
    gated_mlps: dict[str, Literal["silu", "gelu"]]
    # Each one's epsilon, and whether it adds 1 to its weights.
    norms: dict[str, tuple[float, bool]]
    experts: list[str]
    # Text never reaches these, such as a vision tower.
    unused: list[str]


class Architecture(Struct):
    name: str
    vocab_size: int
    max_seq_len: int
    short_context: int | None
    calls: list[AttentionCall]
    # The head's outputs x become logit_cap * tanh(x * logit_scale / logit_cap).
    logit_scale: float
    logit_cap: float | None
    # Its forward never waits for the device.
    capturable: bool
    replacements: Replacements
    # Why it cannot have tensor parallelism.
    tp_obstacle: str | None
    # Why transformers' class stands in for the checkpoint's own, although that is trusted.
    own_code_fault: str | None = None

    def attention(self) -> Attention:
        """The cache has the widest shape among the layers."""
        first, widest = self.calls[0], max(call.head_dim for call in self.calls)
        cache = PagedCache(
            name="kv_cache",
            layers=len(self.calls),
            kv_heads=max(call.kv_heads for call in self.calls),
            head_dim=max(-(-widest // _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT, _LEAST_HEAD),
            max_seq_len=self.max_seq_len,
            windows=tuple(call.window for call in self.calls),
            short_context=self.short_context,
        )
        return Attention(
            name="attn",
            heads=first.heads,
            head_dim=cache.head_dim,
            cache=cache,
            scale=first.scale,
            softcap=first.softcap,
        )


def find_architecture(checkpoint: Checkpoint) -> Architecture:
    """Inspects the model in a child process, once for each config and version of the code."""
    config, trusts = checkpoint.read("config.json", dict), checkpoint.trusts_code
    own_code = sorted(checkpoint.folder.glob("*.py")) if trusts else []
    code = [*sorted(Path(__file__).parent.glob("*.py")), *own_code]
    key = [config, trusts, version("torch")]
    key += [hashlib.sha256(path.read_bytes()).hexdigest() for path in code]
    arguments = ["mstar.model.transformers.inspection:inspect", str(checkpoint.folder), trusts]
    try:
        folder = run_cached("architectures", arguments, key)
    except OSError as error:
        cause = str(error).removeprefix(f"{StartupError.__name__}: ")
        name = f"model type {config.get('model_type')!r}"
        raise StartupError(f"cannot serve {name} through transformers: {cause}") from None
    return Checkpoint(folder).read(RESULT, Architecture)
