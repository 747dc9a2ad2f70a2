"""transformers' model as a token module. A step's tokens pass through it as one sequence."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.distributed.parallel import Group, current_parallel
from mstar.graph import Attention, Checkpoint
from mstar.layers import (
    Batch,
    PagedAttention,
    Rotation,
    TokenModule,
    Weights,
    allow_lora,
    mixes_adapters,
)
from mstar.model.transformers import interface
from mstar.model.transformers.architecture import Architecture, AttentionCall
from mstar.model.transformers.loading import CheckpointConverter
from mstar.model.transformers.replacing import Replacer
from mstar.model.transformers.rotary import tabulate_rotaries
from mstar.model.transformers.skeleton import build_skeleton, materialize, use_attention


class Network(TokenModule):
    def __init__(self, checkpoint: Checkpoint, found: Architecture, weights: Weights) -> None:
        super().__init__()
        self._found, self._declared = found, found.attention()
        self._group, self._dtype = current_parallel().tensor, weights.dtype
        trusts_code = checkpoint.trusts_code and found.own_code_fault is None
        self.model = model = build_skeleton(checkpoint.folder, trusts_code, weights.dtype)
        _keep_in_float32(model, weights.dtype)
        has_files = weights.device.type != "meta" and not checkpoint.random
        converter = CheckpointConverter(model, found.replacements, checkpoint, has_files)
        replacer = Replacer(model, found)
        self._project = replacer.replace_head(converter.is_tied(weights)).project
        replacer.replace_layers()
        if weights.device.type != "meta":
            materialize(model, lambda _, like: torch.empty(like.shape, dtype=like.dtype))
            tabulate_rotaries(model, found.max_seq_len)
        converter.load_buffers_too()
        weights.load(model, convert=converter)
        _allow_lora_on(model.get_input_embeddings())
        use_attention(model, interface.IMPLEMENTATION)
        interface.intercept_rope(model)

    @mixes_adapters
    def forward(self, batch: Batch) -> Tensor:
        attention = batch.attention("attn")
        step = _Step(attention, self._found.calls, self._declared, self._group, self._dtype)
        inputs = {"input_ids": batch.tokens, "position_ids": attention.positions[0]}
        return interface.run_to_head(self.model, step, **inputs).to(self._dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, scale, cap = self._project(hidden), self._found.logit_scale, self._found.logit_cap
        if cap:
            return (logits.float() * (scale / cap)).tanh_().mul_(cap)
        return logits if scale == 1 else logits * scale


def _allow_lora_on(embedding: Any) -> None:
    """Any other subclass may do more than scale what it looks up."""
    if type(embedding) is nn.Embedding:
        allow_lora(embedding)
    elif type(embedding).__name__.endswith("ScaledWordEmbedding"):
        scale = torch.as_tensor(embedding.embed_scale, dtype=embedding.weight.dtype)
        allow_lora(embedding, scale=1.0 if scale.is_meta else float(scale))


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """As `from_pretrained` does, for the likes of a router's bias."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    patterns += model._keep_in_fp32_modules or () if dtype == torch.float16 else ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(p, name) for p in patterns):
            tensor.data = tensor.data.float()


class _Step:
    """The `Handler` of one forward."""

    def __init__(
        self,
        attention: PagedAttention,
        calls: list[AttentionCall],
        declared: Attention,
        group: Group,
        dtype: torch.dtype,
    ) -> None:
        self._attention, self._calls, self._declared = attention, calls, declared
        self._group, self._dtype, self._layer = group, dtype, 0
        self._rotations: dict[Tensor, Rotation] = {}
        self._rotation: Rotation | None = None

    def rotate(self, rope: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Leaves the rotation to the kernel that writes the cache, where it can."""
        if not self._calls[self._layer].fuses_rope:
            return rope(*arguments, **options)
        q, k, cos, sin = arguments
        if cos not in self._rotations:
            self._rotations[cos] = interface.as_rotation(cos, sin)
        self._rotation = self._rotations[cos]
        return q, k

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        call, declared, width = self._calls[self._layer], self._declared, v.shape[2]
        assert declared.cache
        assert declared.scale
        # A plan may leave every rank with all the heads, but each has only its own in its cache.
        has_all_heads = self._group.size > 1 and q.shape[1] == call.heads
        q = self._fit(q, call.heads, declared.heads)
        k, v = (self._fit(x, call.kv_heads, declared.cache.kv_heads) for x in (k, v))
        if call.scale != declared.scale:
            q = q * (call.scale / declared.scale)
        out = self._attention(self._layer, q, k, v, self._rotation).view(q.shape)[..., :width]
        self._layer, self._rotation = self._layer + 1, None
        return self._group.gather(out, dim=1) if has_all_heads else out.contiguous()

    def _fit(self, x: Tensor, heads: int, cached_heads: int) -> Tensor:
        """This rank's part of a layer's `heads`, in the shape that the cache has."""
        if self._group.size > 1 and x.shape[1] == heads:
            own = self._group.partition(heads, "heads")
            x = x[:, own.start : own.stop]
        if (copies := len(self._group.partition(cached_heads, "heads")) // x.shape[1]) > 1:
            x = x.repeat_interleave(copies, dim=1)
        if padding := self._declared.head_dim - x.shape[2]:
            x = F.pad(x, (0, padding))
        return x.to(self._dtype)
