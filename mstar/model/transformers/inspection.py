"""Decides whether a model can be served, and how, by running it on made-up weights.

The engine packs the tokens of many requests into one sequence, in chunks. That is right only if
tokens affect each other through attention alone, and if that attention is one that we compute.
Both are checked here against the model's plain forward, in float32 and before any download.
"""

import math
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
from torch import Tensor

from mstar.graph import Checkpoint, StartupError
from mstar.model.transformers import interface, stand_ins, tracing
from mstar.model.transformers.architecture import Architecture
from mstar.model.transformers.interface import ReachedHead, run_to_head
from mstar.model.transformers.matching import CallLog, find_replacements, find_tp_obstacle
from mstar.model.transformers.rotary import tabulate_rotaries
from mstar.model.transformers.skeleton import build_skeleton, has_built_in_twin, use_attention
from mstar.model.transformers.stand_ins import gives

_TOKENS, _FIRST_TOKEN = 13, 10
# Rounding grows from layer to layer.
_TOLERANCE = 1e-3
_DEFAULT_LENGTH = 2048
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


@torch.inference_mode(False)
@torch.no_grad()
def inspect(folder: str, trusts_code: bool) -> Any:
    """An `Architecture` as JSON."""
    try:
        found = _inspect(folder, trusts_code)
    # Many checkpoints still ship the code that they needed before transformers had their model.
    except Exception as fault:
        if not (trusts_code and has_built_in_twin(Path(folder))):
            raise
        found = _inspect(folder, trusts_code=False)
        found.own_code_fault = str(fault)
    return msgspec.to_builtins(found)


def _inspect(folder: str, trusts_code: bool) -> Architecture:
    model = build_skeleton(Path(folder), trusts_code, torch.float32)
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    _check_config(model, config)
    # This refuses what no family could load.
    Checkpoint(Path(folder)).config(dict)
    if not (shape := stand_ins.linear_shape(head)):
        raise StartupError("its head is not one linear layer")
    vocab_size, length = shape[1], getattr(config, "max_position_embeddings", 0) or _DEFAULT_LENGTH
    stand_ins.fill(model)
    short_context = tabulate_rotaries(model, length)
    interface.intercept_rope(model)
    head.forward = _stop

    positions = torch.arange(min(_TOKENS, length))
    ids = (_FIRST_TOKEN + positions) % vocab_size
    use_attention(model, tracing.IMPLEMENTATION)
    tracer, log = tracing.Tracer(model, length), CallLog(model)
    hidden = run_to_head(model, tracer, input_ids=ids, position_ids=positions)
    log.stop()
    _check_calls(tracer)
    use_attention(model, "eager")
    if not gives(lambda: run_to_head(model, None, input_ids=ids), hidden, _TOLERANCE):
        raise StartupError(
            "its own forward does not give the result of causal attention over positions from 0"
        )
    logit_scale, logit_cap = _fit_logits(model, ids[:1], vocab_size)
    use_attention(model, interface.IMPLEMENTATION)
    if not (replayer := _replay(model, tracer, ids, hidden)):
        for call in tracer.calls:
            call.fuses_rope = False
        replayer = _replay(model, tracer, ids, hidden)
    if not replayer or _counts_positions(model, tracer, ids, length):
        raise StartupError(
            "its tokens affect each other outside attention, or it does not follow position_ids"
        )
    # On a GPU, an index past the end of a table would take the worker down.
    last = {"input_ids": torch.tensor([vocab_size - 1]), "position_ids": torch.tensor([length - 1])}
    run_to_head(model, tracing.Replayer(tracer, positions[:1]), **last)

    found = find_replacements(model, log, len(ids), tracer.calls[0].module)
    return Architecture(
        name=type(model).__name__,
        vocab_size=vocab_size,
        max_seq_len=length,
        short_context=short_context,
        calls=tracer.calls,
        logit_scale=logit_scale,
        logit_cap=logit_cap,
        capturable=not replayer.synchronizes,
        replacements=found,
        tp_obstacle=find_tp_obstacle(model, found),
    )


def _stop(hidden: Tensor) -> NoReturn:
    raise ReachedHead(hidden)


def _check_config(model: Any, config: Any) -> None:
    """The runs would refuse most of these too, but could not name the cause."""
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise StartupError(f"it has layers of type {', '.join(sorted(others))}")
    if getattr(model, "_is_stateful", False):
        raise StartupError("it has recurrent state")
    if getattr(config, "alibi", False) or hasattr(model.base_model, "build_alibi_tensor"):
        raise StartupError("it uses ALiBi")


def _check_calls(tracer: tracing.Tracer) -> None:
    if not (calls := tracer.calls):
        raise StartupError("it does not use transformers' attention interface")
    most = max(call.kv_heads for call in calls)
    if len({(c.heads, c.softcap) for c in calls}) > 1 or any(most % c.kv_heads for c in calls):
        raise StartupError("its layers differ in their numbers of heads or in their soft caps")


def _replay(
    model: Any, tracer: tracing.Tracer, ids: Tensor, hidden: Tensor
) -> tracing.Replayer | None:
    """Runs some tokens out of order. None unless each then does what it did in the sequence."""
    tokens = torch.arange(len(ids)).flip(0)[::2]
    inputs = {"input_ids": ids[tokens], "position_ids": tokens}
    replayer = tracing.Replayer(tracer, tokens)

    def run() -> Tensor:
        with replayer, tracing.HostTensors() as host_tensors:
            result = run_to_head(model, replayer, **inputs)
        replayer.synchronizes |= host_tensors.were_made
        return result

    is_same = gives(run, hidden[tokens], _TOLERANCE) and replayer.saw_the_same(_TOLERANCE)
    return replayer if is_same else None


def _counts_positions(model: Any, tracer: tracing.Tracer, ids: Tensor, length: int) -> bool:
    """Some scale attention by a token's index, which changes nothing until that is large."""
    tokens = torch.arange(len(ids))
    replayer = tracing.Replayer(tracer, tokens)
    try:
        with tracing.LateInStep(len(ids), length - len(ids)):
            run_to_head(model, replayer, input_ids=ids, position_ids=tokens)
    except (IndexError, RuntimeError):
        # The count is an index into the step's own tokens.
        return False
    return not replayer.saw_the_same(_TOLERANCE)


def _fit_logits(model: Any, ids: Tensor, vocab_size: int) -> tuple[float, float | None]:
    """The scale and the soft cap that the model applies after its head."""
    head = model.get_output_embeddings()

    def after_head(outputs: Tensor) -> Tensor:
        head.forward = lambda _: outputs.expand(1, 1, vocab_size).clone()
        try:
            return model(input_ids=ids[None], use_cache=False).logits[0, 0]
        finally:
            head.forward = _stop

    small, large = 2.0**-20, 2.0**40
    ramp = torch.linspace(-100, 100, vocab_size)
    ramp[:2] = torch.tensor([small, large])
    logits = after_head(ramp)
    scale, top = float(logits[0]) / small, float(logits[1])
    scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale
    cap = top if top < scale * large / 2 else None
    expected = cap * (ramp * scale / cap).tanh() if cap else ramp * scale
    if not gives(logits[2:].clone, expected[2:]):
        raise StartupError("it changes its logits by more than a scale and a soft cap")
    return scale, cap
