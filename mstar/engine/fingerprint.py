"""Identifies a checkpoint by its content, so that engines know if they run the same one."""

import asyncio
import hashlib
import json
import zlib
from pathlib import Path

from mstar.graph import Model

_PIECE_BYTES, _READ_BYTES = 64 << 20, 1 << 20
# These have no say in a prompt's state once it is tokens.
_UNRELATED = ("generation_config.json", "tokenizer_config.json")


async def fingerprint(model: Model) -> str:
    """Covers every byte, since a fine-tune may change a few rows alone.

    It runs in threads while the workers load the same files, so the disk is read once.
    """
    checkpoint = model.checkpoint
    folder = checkpoint.folder
    names = sorted({path.name for path in folder.glob("*config.json")}.difference(_UNRELATED))
    configs = [checkpoint.read(name, dict) for name in names]
    extra = [path for pattern in model.extra_files for path in sorted(folder.glob(pattern))]
    sums = await asyncio.gather(
        *(
            asyncio.to_thread(_checksum, path, start)
            for path in dict.fromkeys([*checkpoint.weight_files(), *extra])
            for start in range(0, path.stat().st_size, _PIECE_BYTES)
        )
    )
    facts = json.dumps([configs, sums], sort_keys=True)
    return hashlib.blake2b(facts.encode(), digest_size=16).hexdigest()


def _checksum(path: Path, start: int) -> int:
    total = 0
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            total = zlib.crc32(file.read(_READ_BYTES), total)
    return total
