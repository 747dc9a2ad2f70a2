"""What one engine tells another about a handoff."""

from typing import Annotated

from msgspec import Meta, Struct


class TransferDescriptor(Struct):
    """Where another engine has left a value."""

    peer: str
    address: Annotated[int, Meta(ge=0, lt=2**62)]
    size: Annotated[int, Meta(ge=0, lt=2**40)]
    # The offset of its msgpack.
    contents: int
    nonce: str
