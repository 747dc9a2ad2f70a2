"""Gives a checkpoint's tensors the names and layouts that transformers would give them."""

import contextlib
import copy
import re
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from transformers import core_model_loading as transforms
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from mstar.graph import Checkpoint
from mstar.layers import Weights
from mstar.layers.loading.files import find_weight_files, open_all
from mstar.model.transformers.architecture import Replacements
from mstar.model.transformers.skeleton import path_of

# Older versions of transformers saved masks and positions. Draft heads (MTP) are not part of it.
_LEFT_OVER = r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.position_ids$|(^|\.)mtp[._]"


class CheckpointConverter:
    """Make it before any module is replaced, and pass it to `Weights.load` as `convert`."""

    def __init__(self, model: Any, found: Replacements, checkpoint: Checkpoint, read: bool) -> None:
        self._model, self._experts = model, set(found.experts)
        self._state = model.state_dict(keep_vars=True)
        mapping = get_model_conversion_mapping(model)
        self._renamings = [m for m in mapping if isinstance(m, transforms.WeightRenaming)]
        self._converters = [m for m in mapping if isinstance(m, transforms.WeightConverter)]
        self._transposed = {
            f"{path}.weight" for path in found.linears if type(model.get_submodule(path)) is Conv1D
        }
        with open_all(find_weight_files(checkpoint) if read else []) as tensors:
            keys = list(tensors)
        self._unused = tuple(f"{path}." for path in found.unused)
        # By stored key: the name that it fills, and the pattern of any converter on the way.
        self._targets = {key: self._resolve(key) for key in keys}
        self._key_of = {name: key for key, (name, _) in self._targets.items()}
        converts = any(pattern for _, pattern in self._targets.values())
        # A conversion may look up the shapes of modules that are replaced by then.
        self._original = copy.deepcopy(model) if converts else None
        self._ignored = self._find_ignored()
        self._aliases = self._find_aliases()

    def is_tied(self, weights: Weights) -> bool:
        """Whether the head is the embedding. If so, only the embedding is loaded."""
        modules = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        if getattr(modules[0], "weight", None) is not modules[1].weight:
            return False
        embedding, head = (f"{path_of(self._model, module)}.weight" for module in modules)
        stored = [self._key_of.get(name, name) for name in (embedding, head)]
        if is_tied := weights.tie(*stored):
            self._ignored.add(head)
        return is_tied

    def load_buffers_too(self) -> None:
        """`Weights` fills only parameters. A buffer that is not stored keeps its first value."""
        for name, buffer in list(self._model.named_buffers()):
            if name in self._state and name in self._key_of:
                path, _, own = name.rpartition(".")
                parameter = nn.Parameter(buffer, requires_grad=False)
                setattr(self._model.get_submodule(path), own, parameter)

    def __call__(self, stored: dict[str, Any]) -> dict[str, Any]:
        tensors = {}
        converting: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for key, tensor in stored.items():
            name, pattern = self._targets[key]
            if pattern and name not in self._ignored:
                converting[name][key] = tensor
                continue
            for target in {name, *self._aliases.get(name, ())} - self._ignored:
                tensors[target] = tensor[...].T if target in self._transposed else tensor
        for name, sources in converting.items():
            tensors |= self._convert(name, sources)
        return tensors

    def _resolve(self, key: str) -> tuple[str, str | None]:
        """A quantized layer's tensors go where its weight would."""
        stem, _, suffix = key.rpartition(".")
        name, pattern = self._rename(key)
        if (
            name not in self._state
            and (as_weight := self._rename(f"{stem}.weight"))[0] in self._state
        ):
            name, pattern = as_weight
            if not pattern:
                return name.removesuffix("weight") + suffix, None
        parent, _, matrix = name.rpartition(".")
        if parent in self._experts and pattern and (expert := re.search(r"\.(\d+)\.\w+$", stem)):
            # Ours are loaded one by one, where transformers would stack them.
            is_up = self._converter_of(pattern).source_patterns.index(pattern)
            part = matrix if matrix == "down_proj" else "up_proj" if is_up else "gate_proj"
            return f"{parent}.{expert[1]}.{part}.{suffix}", None
        return name, pattern if name in self._state else None

    def _rename(self, key: str) -> tuple[str, str | None]:
        shared = self._model.base_model_prefix, self._state
        renamed = transforms.rename_source_key(key, self._renamings, self._converters, *shared)
        return (key, None) if key in self._state and renamed[0] not in self._state else renamed

    def _converter_of(self, pattern: str | None) -> Any:
        return next(c for c in reversed(self._converters) if pattern in c.source_patterns)

    def _convert(self, name: str, sources: dict[str, Any]) -> dict[str, Tensor]:
        """Runs one of transformers' own conversions, such as the split of a fused matrix."""
        keys = sorted(sources, key=transforms.dot_natural_key)
        converter = copy.deepcopy(self._converter_of(self._targets[keys[0]][1]))
        for key in keys:
            converter.add_tensor(name, key, self._targets[key][1], lambda k=key: sources[k][...])
        made = converter.convert(name, model=self._original, config=self._model.config)
        return {target: x[0] if isinstance(x, list) else x for target, x in made.items()}

    def _find_ignored(self) -> set[str]:
        model, buffers = self._model, dict(self._model.named_buffers())
        patterns = [_LEFT_OVER, *(model._keys_to_ignore_on_load_unexpected or ())]
        config = model.config.get_text_config()
        with contextlib.suppress(AttributeError, TypeError):
            drafting = range(config.num_nextn_predict_layers)
            patterns += [rf"\.layers\.{config.num_hidden_layers + n}\." for n in drafting]
        left_over = re.compile("|".join(patterns))
        return {
            name
            for name in self._key_of
            if name.startswith(self._unused)
            or (name not in self._state and (name in buffers or left_over.search(name)))
        }

    def _find_aliases(self) -> dict[str, list[str]]:
        """A parameter that several modules share is stored once."""
        names: defaultdict[Tensor, list[str]] = defaultdict(list)
        for path, module in self._model.named_modules():
            for name, parameter in module.named_parameters(path, recurse=False):
                names[parameter] += [name] * (not name.startswith(self._unused))
        return {
            name: [other for other in shared if other not in self._key_of]
            for shared in names.values()
            for name in shared
        }
