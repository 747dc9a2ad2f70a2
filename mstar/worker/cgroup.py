"""The host memory that this process may use, which in a container its cgroup decides."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

# By controller list, which is empty under cgroup v2: the mount, the files with limits, and the
# entry of memory.stat that counts what the kernel cannot reclaim.
_HIERARCHIES = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high"), "anon"),
    "memory": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "total_rss"),
}


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """In bytes, the lowest limit and the least room left under any limit."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [(installed, 0), *_cgroup_limits(root)]
    return min(limit for limit, _ in limits), min(limit - used for limit, used in limits)


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the use of our cgroup and of each above it. A container mounts only some."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _HIERARCHIES:
            continue
        mount, files, counter = _HIERARCHIES[controllers]
        own = Path(path.lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):
            for name in files:
                # The file is absent, or says "max".
                with contextlib.suppress(OSError, ValueError):
                    yield int((folder / name).read_text()), _used(folder, counter)


def _used(folder: Path, counter: str) -> int:
    # Sandboxes such as gVisor give a limit but no statistics.
    with contextlib.suppress(OSError):
        words = (folder / "memory.stat").read_text().split()
        return int(dict(zip(words[::2], words[1::2], strict=True)).get(counter, 0))
    return 0
