"""The life of one call on a worker: admitted, stepped, and ended."""

import math
from dataclasses import dataclass
from typing import Any

from msgspec import msgpack

from mstar.errors import BadRequest, RequestError
from mstar.graph.handles import Window
from mstar.graph.request import SPLICE_INPUT
from mstar.kv_cache.hashing import Token, TokenHistory, first_code
from mstar.protocol import URGENT_PLACES, TokenLogprobs
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.output import NewRequestData, RowOutput, ScheduledRequest
from mstar.scheduler.state import CallTask, SequenceTask
from mstar.transport import messages as wire


@dataclass(frozen=True)
class NodeLimits:
    max_batch: int
    # The rest is for autoregressive nodes. `slots` is the most rows in a step.
    slots: int = 0
    vocab_size: int = 0
    max_prefill_tokens: int | None = None
    draft_tokens: int = 0
    samples_frames: bool = False
    # The most LoRA adapters in a step, and the module's methods whose steps may have several.
    max_loras: int = 0
    mixes_adapters: frozenset[str] = frozenset()

    @property
    def sampler_slots(self) -> int:
        """The rows of the sampler's tables. A call that pauses for an urgent one keeps its row."""
        return self.slots and self.slots + URGENT_PLACES


def admit(task: CallTask, limits: NodeLimits) -> None:
    """Fill in the values that the call waited for, and work out how many steps it may take."""
    call, values = task.call, task.values
    task.admitted = True
    if task.recomputes:
        return
    awaited = [values[value].data for value in call.token_values()]
    given: list[Any] = call.tokens
    task.tokens = [values[-t].data if t < 0 else t for t in given] if awaited else given
    for token in awaited:
        if not isinstance(token, int) or not 0 <= token < limits.vocab_size:
            raise RequestError(f"node {call.node!r} was given {token!r:.40} as a token")
    task.inputs = call.inputs | {
        name: [values[i].data for i in ids] if isinstance(ids, list) else values[ids].data
        for name, ids in call.refs.items()
    }
    if call.loop:
        task.limit = math.inf if call.loop.limit is None else call.loop.limit
        task.latest = task.tokens[0] if task.tokens else task.inputs.get("carry")
        can_stop_early = bool(task.tokens) or "carry" in task.inputs
        task.stateful_loop = can_stop_early and not all(
            s.manager.can_roll_back for s in task.sequences
        )
        task.speculates = bool(limits.draft_tokens) and _can_speculate(task)
    for table, use in zip(task.sequences, call.segments, strict=True):
        room = table.manager.max_length - table.length
        if call.loop and use.commit and use.length:
            task.limit = min(task.limit, room // use.length)
        elif use.length > room:
            raise BadRequest(
                f"{table.length + use.length} tokens do not fit in {use.resource!r}, "
                f"which holds {table.manager.max_length} per sequence"
            )
    if embeddings := task.inputs.get(SPLICE_INPUT):
        ids = (token if isinstance(token, int) else token[-1] for token in task.tokens)
        tokens = enumerate(ids, task.sequences[0].length)
        task.places = [place for place, token in tokens if token == call.placeholder]
        if (supplied := sum(map(_token_count, embeddings))) != len(task.places):
            raise RequestError(f"{len(task.places)} placeholders, but {supplied} embeddings")
    _extend_history(task)
    is_short = task.history and call.loop and not task.history.shift
    if is_short and (short_context := task.sequences[0].manager.short_context):
        task.outgrows_at = short_context - task.sequences[0].length


def _can_speculate(task: CallTask) -> bool:
    """Drafts are checked all at once, so no sample may depend on the tokens of the same step."""
    sampling = task.call.sampling
    if not sampling or sampling.is_penalised or sampling.grammar or sampling.logprobs is not None:
        return False
    if sampling.is_biased:
        return False
    use = task.call.segments[0]
    return use.commit and use.offsets is None and not (task.stateful_loop or task.reader)


def _token_count(embedding: Any) -> int:
    return math.prod(getattr(embedding, "shape", (0, 0))[:-1])


def _extend_history(task: CallTask) -> None:
    call = task.call
    if not call.segments:
        return
    table, use = task.sequences[0], call.segments[0]
    inputs = {name: value for name, value in task.inputs.items() if name != SPLICE_INPUT}
    plain = (
        task.tokens
        and _state_is_in_step(task)
        and use.commit
        and (not inputs if use.causal else _is_a_block(call, inputs))
        and (use.advance == use.length if use.offsets is None else not call.loop)
        and (task.reader is None or isinstance(task.tokens[0], tuple))
    )
    if not (plain and table.history and table.history.node in (None, call.node)):
        return
    history = task.history = table.history if call.loop else table.history.copy()
    history.node, history.cache_salt = call.node, task.request.cache_salt
    if adapter := task.request.adapter:
        history.adapter, history.adapter_digest = adapter.name, adapter.digest
    history.has_state |= len(call.segments) > 1
    history.shareable &= call.reuses_prefixes and not (task.places and call.splice_keys is None)
    if call.loop:
        return
    if not use.causal:
        content = msgpack.encode([task.tokens, call.splice_keys, use.offsets, inputs])
        history.enclose(use.length, use.advance, inputs, content)
    if use.offsets is not None:
        history.place(use.offsets, use.advance)
    history.tokens += task.tokens
    if task.places:
        history.places += task.places
        history.embeddings += task.inputs[SPLICE_INPUT]
        for key, embedding in zip(call.splice_keys or (), task.inputs[SPLICE_INPUT], strict=False):
            history.mark(key, _token_count(embedding))
    task.block_hashes = history.block_hashes(table.manager.prefix_salt, table.manager.page_size)


def _is_a_block(call: wire.Call, inputs: dict[str, Any]) -> bool:
    """Whether a call with full attention can be named by its content, and made again."""
    is_simple = all(isinstance(value, int | float | str) for value in inputs.values())
    return is_simple and len(call.segments) == 1 and not call.loop


def _state_is_in_step(task: CallTask) -> bool:
    """Whether all it has besides its cache is a recurrent state that has read the same tokens."""
    cache, *others = task.sequences
    return len(others) <= 1 and all(s.manager.follows_from(s, cache.length) for s in others)


def can_step(task: CallTask) -> bool:
    if task.blockers or task.launched >= task.limit or (task.reader and not task.reader.has_window):
        return False
    if task.launched == task.outgrows_at:
        return False
    if task.speculates and task.launched > task.collected:
        # Only the device knows yet how far the row has advanced.
        return False
    # A step too many can be rolled back in a cache but not in a slot, unless nobody reads it after.
    if task.stateful_loop and task.launched > task.collected:
        return all(
            len(table.queue) > 1
            and isinstance(following := table.queue[1], SequenceTask)
            and isinstance(following.operation, wire.FreeSequence)
            for table in task.sequences
            if not table.manager.can_roll_back
        )
    return True


def next_row(task: CallTask, token_budget: int) -> ScheduledRequest:
    """Schedule one step, or one chunk of a prefill. The task's sequences must have room."""
    call, cursor = task.call, task.cursor
    start = None
    if not task.started:
        task.started = True
        start = NewRequestData(
            call.seed,
            task.inputs,
            task.tokens,
            task.places,
            call.sampling,
            call.history,
            is_loop=call.loop is not None,
            speculates=task.speculates,
        )
    tokens: list[Token] | None = None
    final, steps = True, 1 + len(task.drafts)
    if task.tokens and not task.launched:
        chunked = call.segments[0].causal and not call.loop
        tokens = task.tokens[cursor : cursor + token_budget if chunked else None]
        task.cursor += len(tokens)
        final = task.cursor == len(task.tokens)
    else:
        cursor, tokens = 0, [task.latest, *task.drafts] if task.speculates else None
    spans = []
    for table, use in zip(task.sequences, call.segments, strict=True):
        skipped, length = (cursor, len(tokens)) if tokens and use.length else (0, use.length)
        span = table.manager.span(table, skipped, length)
        if use.offsets is not None:
            span.position = table.position
            span.offsets = [axis[skipped : skipped + length] for axis in use.offsets]
        spans.append(span)
        if final and use.commit:
            table.manager.advance(table, use.length * steps, use.advance * steps)
            if use.length and not task.history:
                table.history = None
    window = task.reader.take() if task.reader else None
    row = ScheduledRequest(task.id, task.slot, task.launched, spans, tokens, final, window, start)
    row.adapter = task.adapter
    if call.loop and isinstance(task.latest, tuple) and call.sampling:
        row.condition = _next_condition(task, call.loop, window)
    task.launched += final * steps
    return row


def _next_condition(task: CallTask, loop: wire.Loop, window: Window | None) -> int:
    if window and window.fresh:
        item = window.items[0]
        return first_code(item) if isinstance(item, int | list | tuple) else wire.NO_TOKEN
    after_feed = task.launched - (task.reader.taken if task.reader else 0)
    return loop.conditions[min(after_feed, len(loop.conditions) - 1)]


def record_result(
    dataflow: Dataflow, task: CallTask, row: ScheduledRequest, result: RowOutput
) -> None:
    if result.accepted is None:
        _record_step(dataflow, task, row, result)
        return
    _roll_back(task, 1 + len(task.drafts) - len(result.accepted))
    task.drafts = (result.drafts or [])[: max(0, int(task.limit) - task.launched - 1)]
    for token in result.accepted:
        if not task.retired:
            _record_step(dataflow, task, row, RowOutput(token, token))


def _record_step(
    dataflow: Dataflow, task: CallTask, row: ScheduledRequest, result: RowOutput
) -> None:
    call = task.call
    task.collected += 1
    if task.history and call.loop:
        if isinstance(task.latest, tuple):
            _remember_frame(task.history, task.latest, row)
        else:
            task.history.tokens.append(task.latest)
    task.latest = result.value
    if _end_at_stop_token(dataflow, task, result.logprobs):
        return
    if result.item is not None or not call.loop:
        dataflow.emit(task, [result.item], [result.logprobs] if result.logprobs else None)
    if not call.loop:
        _finish(dataflow, task, None)
    elif result.done:
        _finish(dataflow, task, wire.End("stop"))
    elif task.launched == task.collected:
        finish_if_exhausted(dataflow, task)


def _remember_frame(history: TokenHistory, codes: tuple[int, ...], row: ScheduledRequest) -> None:
    if row.window and row.window.fresh and row.condition == wire.NO_TOKEN:
        # Nothing names a fed embedding, so it serves for recomputation but not for sharing.
        history.places.append(len(history.tokens))
        history.embeddings.append(row.window.items[0])
        history.shareable = False
    history.tokens.append((*codes, row.condition))


def _end_at_stop_token(
    dataflow: Dataflow, task: CallTask, logprobs: TokenLogprobs | None = None
) -> bool:
    sampling = task.call.sampling
    if stops := bool(sampling and first_code(task.latest) in sampling.stop_tokens):
        token = task.latest if isinstance(task.latest, int) else None
        _finish(dataflow, task, wire.End("stop", token, stop_logprobs=logprobs))
    return stops


def finish_if_exhausted(dataflow: Dataflow, task: CallTask) -> None:
    """End a loop that has no step in flight and no step left to take."""
    loop, reader = task.call.loop, task.reader
    if not loop or task.launched > task.collected or _end_at_stop_token(dataflow, task):
        return
    if reader and reader.end and (reader.exhausted or (loop.conditions and reader.is_empty)):
        # Output that was cut upstream is reported as cut.
        _finish(dataflow, task, wire.End(reader.end.reason))
    elif task.launched >= task.limit:
        _finish(dataflow, task, wire.End("length"))


def _roll_back(task: CallTask, steps: int) -> None:
    task.launched -= steps
    for table, use in zip(task.sequences, task.call.segments, strict=True):
        if use.commit:
            table.manager.advance(table, -steps * use.length, -steps * use.advance)


def _finish(dataflow: Dataflow, task: CallTask, end: wire.End | None) -> None:
    _roll_back(task, overshoot := task.launched - task.collected)
    tokens_read = task.sequences[0].length if task.history and not overshoot else None
    for table in task.sequences:
        table.manager.finish_call(table, tokens_read)
    if task.history:
        cache = task.sequences[0]
        cache.history = task.history
        cache.manager.cache_blocks(cache)
    if end:
        dataflow.emit(task, [], end=end)
    dataflow.resolve(task.request, task.call.result, task.latest)
    dataflow.finish(task)
