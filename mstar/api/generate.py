"""The model-independent request that /generate and its WebSocket share."""

from collections.abc import Sequence
from typing import Any

from mstar.errors import BadRequest
from mstar.media.detect import detect_modality
from mstar.protocol import Chunk, Media, Message

_MAX_ENTRIES = 1024


def comma_list(value: str | list[str]) -> list[str]:
    entries = value.split(",", _MAX_ENTRIES) if isinstance(value, str) else value
    if len(entries) > _MAX_ENTRIES:
        raise BadRequest(f"a list of names may have {_MAX_ENTRIES} entries")
    return [entry.strip() for entry in entries if entry.strip()]


def user_turn(
    text: str, files: Sequence[tuple[str, bytes]], order: list[str], accepted: tuple[str, ...]
) -> Message:
    """`order` names the modality of each part. Left empty, the files come before the text."""
    if not order:
        order = [detect_modality(*file, accepted) for file in files] + ["text"] * bool(text)
    elif order.count("text") != bool(text) or len(order) != len(files) + bool(text):
        raise BadRequest("input_modalities needs one entry per file, and 'text' if there is text")
    uploads = iter(files)

    def next_upload(modality: str) -> Media:
        name, data = next(uploads)
        return Media(modality, data, name)

    return Message("user", [text if kind == "text" else next_upload(kind) for kind in order])


def describe_chunk(chunk: Chunk) -> dict[str, Any]:
    metadata = chunk.metadata
    if chunk.logprobs:
        metadata["logprobs"] = [
            {"token_id": token, "logprob": entry.chosen, "top": entry.top}
            for token, entry in zip(chunk.token_ids, chunk.logprobs, strict=True)
        ]
    if chunk.usage:
        metadata |= {"finish_reason": chunk.finish_reason, "usage": chunk.usage.as_dict()}
    return {"modality": chunk.modality, "data": chunk.data, "metadata": metadata}
