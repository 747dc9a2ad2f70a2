"""The model-independent request that /generate and its WebSocket share."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from mstar.api.fields import comma_list, nested_fields
from mstar.api.models import choose_adapter
from mstar.api.options import parse_options
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.media.detect import detect_modality
from mstar.protocol import Chunk, GenerateRequest, Media, Message


class GenerateFields(Struct):
    text: str = ""
    input_modalities: str | list[str] = ""
    output_modalities: str | list[str] = ""
    streaming: bool = True
    model_kwargs: str | dict[str, Any] = "{}"
    request_id: str = ""
    model: str = ""

    def request(
        self, engine: Engine, name: str, files: Sequence[tuple[str, bytes]]
    ) -> GenerateRequest:
        model, order = engine.model, comma_list(self.input_modalities)
        return GenerateRequest(
            messages=[_user_turn(self.text, files, order, model.input_modalities)],
            output_modalities=comma_list(self.output_modalities),
            options=parse_options(model, nested_fields(self.model_kwargs, "model_kwargs")),
            request_id=self.request_id or None,
            adapter=choose_adapter(engine, name, self.model),
        )


def _user_turn(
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
    if chunk.reasoning:
        metadata["reasoning"] = chunk.reasoning
    if chunk.usage:
        metadata |= {"finish_reason": chunk.finish_reason, "usage": chunk.usage.as_dict()}
    return {"modality": chunk.modality, "data": chunk.data, "metadata": metadata}
