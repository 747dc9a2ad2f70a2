"""What the scheduler tells the runner to do in one step, and what comes back. Plain data."""

from typing import Any

from msgspec import Struct, field

from mstar.errors import RequestError
from mstar.graph.handles import Window
from mstar.kv_cache.hashing import Token
from mstar.kv_cache.ops import CacheOp
from mstar.kv_cache.pool import Span
from mstar.protocol import TokenLogprobs
from mstar.transport.messages import Sampling


class NewRequestData(Struct, array_like=True):
    """Comes with a task's first row. The runner keeps it until told to forget the task."""

    seed: int
    inputs: dict[str, Any]
    tokens: list[Token]
    # The cache indices of the tokens that a splice replaces.
    places: list[int]
    sampling: Sampling | None
    history: list[int]
    is_loop: bool
    speculates: bool = False


class ScheduledRequest(Struct, array_like=True, gc=False):
    task: int
    # The row of the node's device tables; token walks only.
    slot: int
    step: int
    spans: list[Span]
    # None means the token that this task sampled last, which only the device knows yet.
    tokens: list[Token] | None
    # False for all but the last chunk of a prefill.
    gives_result: bool
    window: Window | None = None
    start: NewRequestData | None = None
    # For a step of a frame loop, what goes with the latest codes.
    condition: int = 0
    # The number of its LoRA adapter, or 0 if none changes this node.
    adapter: int = 0


class SchedulerOutput(Struct):
    """The runner forgets, then does the cache ops in order, then runs the rows as one batch."""

    forget: list[int] = field(default_factory=list)
    cache_ops: list[CacheOp] = field(default_factory=list)
    node: str = ""
    forward: str | None = None
    causal: bool = True
    rows: list[ScheduledRequest] = field(default_factory=list)


class RowOutput(Struct, gc=False):
    value: Any = None
    item: Any = None
    done: bool = False
    logprobs: TokenLogprobs | None = None
    error: Exception | None = None
    # For a row that speculates: the tokens that it advances by, and the drafts that may follow.
    accepted: list[int] | None = None
    drafts: list[int] | None = None
    # For a chunk of a prompt: see `PROMPT_SCORES`.
    prompt_scores: bytes = b""


class ModelRunnerOutput(Struct):
    rows: list[RowOutput]
    # One entry per GatherPages.
    gathered: list[Any]
    # By request, why its gather or scatter failed.
    failed_moves: dict[int, RequestError] = field(default_factory=dict)
