"""Notices the deaths under a `tritonserver` that it would outlive, still reporting good health."""

import asyncio

from mstar.processes import arguments_of, children_of, look_up

# The Python backend's processes: one for the streaming model, and one for the unary.
_STUBS = 2
_POLL_SECONDS = 0.2


async def lost_a_stub(server: int) -> None:
    stubs: set[int] = set()
    while all(map(look_up, stubs)):
        if len(stubs) < _STUBS:
            # Triton also runs the stub's program for a moment with no model, to see that it can.
            stubs |= _running(b"/model.py", children_of({server}))
        await asyncio.sleep(_POLL_SECONDS)


async def lost_a_worker(server: int) -> None:
    """For a server that is ready. Only an engine that has failed is left with no worker."""
    while workers := _running(b"mstar.worker", children_of(children_of({server}))):
        while all(map(look_up, workers)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)


def _running(ending: bytes, pids: set[int]) -> set[int]:
    return {pid for pid in pids if any(word.endswith(ending) for word in arguments_of(pid))}
