"""Runs the config's `warmup_requests`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from mstar.config.strict import convert
from mstar.errors import ConfigError, StartupError
from mstar.media.detect import detect_modality
from mstar.protocol import Chunk, GenerateRequest, Media, Message

log = logging.getLogger(__name__)

_HUB = "hf://"


class _File(Struct):
    path: str
    modality: str | None = None


class _Warmup(Struct):
    text: str = ""
    repeat: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    files: list[str | _File] = field(default_factory=list)
    output_modalities: str | list[str] | None = None
    model_kwargs: dict[str, Any] = field(default_factory=dict)


async def run_warmups(
    entries: list[Any],
    accepted: tuple[str, ...],
    cache_dir: Path | None,
    generate: Callable[[GenerateRequest], AsyncIterator[Chunk]],
    health: Callable[[], str | None],
) -> None:
    """One that fails is skipped, unless it took the engine down."""
    for number, entry in enumerate(entries):
        log.info("Running warmup_requests[%d]", number)
        try:
            request = await asyncio.to_thread(load_warmup, entry, accepted, cache_dir)
            async for _ in generate(request):
                pass
        except Exception as error:
            if reason := health():
                raise StartupError(reason) from error
            log.warning("warmup_requests[%d] was skipped: %s", number, error)


def load_warmup(entry: Any, accepted: tuple[str, ...], cache_dir: Path | None) -> GenerateRequest:
    warmup = convert(entry, _Warmup, ConfigError)
    parts: list[str | Media] = []
    for given in warmup.files:
        file = _File(given) if isinstance(given, str) else given
        data = _locate(file.path, cache_dir).read_bytes()
        modality = file.modality or detect_modality(file.path, data, accepted)
        parts.append(Media(modality, data, file.path))
    if isinstance(outputs := warmup.output_modalities, str):
        outputs = outputs.replace(" ", "").split(",")
    return GenerateRequest(
        messages=[Message("user", [*parts, warmup.text * warmup.repeat])],
        output_modalities=outputs,
        # A repeat must run in full, or it would warm nothing.
        options={"prefix_cache": False} | warmup.model_kwargs,
    )


def _locate(path: str, cache_dir: Path | None) -> Path:
    if not path.startswith(_HUB):
        return Path(path).expanduser()
    from huggingface_hub import hf_hub_download

    owner, name, file = path.removeprefix(_HUB).split("/", 2)
    return Path(hf_hub_download(f"{owner}/{name}", file, cache_dir=cache_dir))
