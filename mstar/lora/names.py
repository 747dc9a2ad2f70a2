"""Finds the model's layer for each module that an adapter names.

PEFT names a module by its path in the Python model that was trained. That path differs from the
checkpoint's keys by the model's class and by the version of transformers.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from mstar.errors import StartupError

# [outputs, inputs]. An embedding's inputs are its tokens.
Shape = tuple[int, int]
# A model's layers, by their names in its checkpoint. None is for one that takes no adapters.
Layers = Mapping[str, Shape | None]

# PEFT's own wrapper, and those of torch.compile, DDP, FSDP and activation checkpointing.
_TRAINING_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.)*(base_model\.model\.)?"
    r"|(?<=\.)_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\."
)
# Levels of a path that come and go with the class.
_OPTIONAL_LEVELS = {
    "model", "language_model", "text_model", "vision_model", "transformer", "gpt_neox", "thinker",
    "embed_action_time",
}  # fmt: skip
# What transformers calls the parts that the models' makers name otherwise.
_RENAMED = {
    "embed_out": "lm_head",
    "audio_tower.proj": "multi_modal_projector.linear_",
    "paligemma_with_expert.paligemma": "vlm",
    "paligemma_with_expert.gemma_expert": "dit",
}


def without_wrappers(key: str) -> str:
    return _TRAINING_WRAPPERS.sub("", key)


def short_name(name: str) -> str:
    """What the spellings of one module's path have in common."""
    short = ".".join(level for level in name.split(".") if level not in _OPTIONAL_LEVELS)
    for old, new in _RENAMED.items():
        short = short.replace(old, new)
    return short


def match_layers(modules: Mapping[str, Shape], layers: Layers) -> dict[str, str]:
    """Per module of the adapter, its name among `layers`.

    An adapter may have been made for one part of the model, such as its talker. All its paths
    then lack that part's name, and it must fit no other part.
    """
    by_short = _by_short_name(layers)

    def under(root: str) -> dict[str, list[str]]:
        return {
            module: [module]
            if module in layers and not root
            else by_short.get(root + short_name(module), [])
            for module in modules
        }

    def faults(found: dict[str, list[str]]) -> list[str]:
        described = (_find_fault(m, modules[m], names, layers) for m, names in found.items())
        return list(filter(None, described))

    roots = {root: under(root) for root in ["", *_roots(modules, by_short)]}
    fitting = [root for root, found in roots.items() if not faults(found)]
    if not fitting:
        nearest = min(roots.values(), key=lambda found: sum(not names for names in found.values()))
        first, *others = faults(nearest)
        more = f" (and {len(others)} more of its modules do not fit)" if others else ""
        raise StartupError(first + more)
    if fitting[0] and fitting[1:]:
        parts = " and ".join(repr(root[:-1]) for root in fitting)
        raise StartupError(f"it fits the parts {parts} alike; save it from the whole model")
    matched = {module: name for module, [name] in roots[fitting[0]].items()}
    if len(set(matched.values())) < len(matched):
        raise StartupError("it has tensors for the same layer under two names")
    return matched


def find_candidates(
    modules: Collection[tuple[str, Shape]], layers: Mapping[str, Shape]
) -> set[str]:
    """Those of some of the model's layers that `match_layers` might choose."""
    wanted = {(short_name(module), shape) for module, shape in modules}
    return {
        name
        for name, shape in layers.items()
        if any((ending, shape) in wanted for ending in _endings(short_name(name)))
    }


def join_layers(known: Layers, more: Layers) -> dict[str, Shape | None]:
    """A matrix that two nodes load must take adapters in both."""
    return {**known, **{name: known.get(name, own) and own for name, own in more.items()}}


def _by_short_name(names: Collection[str]) -> dict[str, list[str]]:
    by_short = defaultdict(list)
    for name in names:
        by_short[short_name(name)].append(name)
    return by_short


def _endings(name: str) -> list[str]:
    levels = name.split(".")
    return [".".join(levels[start:]) for start in range(len(levels))]


def _roots(modules: Collection[str], names: Collection[str]) -> list[str]:
    first = short_name(min(modules))
    return sorted(name.removesuffix(first) for name in names if name.endswith(f".{first}"))


def _find_fault(module: str, shape: Shape, names: list[str], layers: Layers) -> str | None:
    if not names:
        return f"it targets {module}, which is no layer of this model"
    if names[1:]:
        return f"its {module} could be {' or '.join(names)}"
    if (own := layers[names[0]]) is None:
        return f"it targets {module}, on which LoRA is not supported; merge it into the base"
    if own != shape:
        return f"its {module} has the shape {list(shape)}, but this model's has {list(own)}"
    return None
