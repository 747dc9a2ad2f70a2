"""Inflates WebSocket messages in steps. The library does it in one, on the event loop, and a few
kilobytes may inflate to the largest message allowed. A test of that is
`test_a_deflate_bomb_is_refused_without_holding_up_the_event_loop`.
"""

import zlib
from collections import deque
from collections.abc import Iterator

from websockets.extensions import Extension
from websockets.frames import Frame, Opcode

_STEP_BYTES = 1 << 18
# RFC 7692: the sender cuts this off each message.
MESSAGE_END = b"\0\0\xff\xff"


class Inflater(Extension):
    """Stands in for permessage-deflate, and passes incoming frames on as they are."""

    def __init__(self, deflate: Extension) -> None:
        self.name, self._deflate = deflate.name, deflate
        # Of each message that has begun to arrive.
        self.are_deflated: deque[bool] = deque()
        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)

    def encode(self, frame: Frame) -> Frame:
        return self._deflate.encode(frame)

    def decode(self, frame: Frame, *, max_size: int | None = None) -> Frame:
        if frame.opcode in (Opcode.TEXT, Opcode.BINARY):
            self.are_deflated.append(frame.rsv1)
            frame.rsv1 = False
        return frame

    def at_once(self, message: bytes, limit: int) -> bytes | None:
        """None if it is damaged or inflates to `limit` bytes, and then nothing has changed."""
        trial = self._stream.copy()
        try:
            data = trial.decompress(message + MESSAGE_END, limit)
        except zlib.error:
            return None
        if len(data) == limit or trial.eof:
            return None
        self._stream = trial
        return data

    def in_steps(self, data: bytes) -> Iterator[bytes]:
        """Give it a message's parts and then `MESSAGE_END`, and call `end_message`."""
        for start in range(0, len(data), _STEP_BYTES):
            rest = data[start : start + _STEP_BYTES]
            while not self._stream.eof and (piece := self._stream.decompress(rest, _STEP_BYTES)):
                rest = self._stream.unconsumed_tail
                yield piece

    def end_message(self) -> None:
        # A sender may end its stream with each message.
        if self._stream.eof:
            self._stream = zlib.decompressobj(-zlib.MAX_WBITS)
