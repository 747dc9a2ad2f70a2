"""The copies of pages that a step makes before it runs its rows."""

from typing import Any

from msgspec import Struct


class CopyPage(Struct, tag=True):
    resource: str
    source: int
    target: int


class GatherPages(Struct, tag=True):
    resource: str
    pages: list[int]
    request: int


class ScatterPages(Struct, tag=True):
    resource: str
    pages: list[int]
    data: Any
    request: int


class SwapPages(Struct, tag=True):
    resource: str
    pages: list[int]
    host_pages: list[int]
    to_host: bool


CacheOp = CopyPage | GatherPages | ScatterPages | SwapPages
