"""Translates between Triton's tensors and the engine's requests, with vLLM's backend's names."""

import contextlib
import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import numpy as np

from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.protocol import Chunk, GenerateRequest, Media, Message
from mstar.tasks.messages import decode_base64

Tensors = dict[str, np.ndarray]
# Triton's HTTP routes copy these into a request's parameters.
_NOT_OPTIONS = ("id", "stream")


class Inference:
    """One request. `inputs` holds the elements of each tensor that the client sent."""

    def __init__(self, engine: Engine, inputs: Mapping[str, list[Any]], parameters: str) -> None:
        self._engine = engine
        self._inputs = inputs
        self._parameters = parameters

    async def responses(self) -> AsyncGenerator[tuple[Tensors, bool]]:
        """Each response, and whether it is the last."""
        text, stream = self._text("text_input"), self._flag("stream", False)
        request = self._request(text)
        # A prompt that we put in the chat template is not what the reply continues.
        echoes = not self._flag("exclude_input_in_output", stream or request.raw_prompt is None)
        if echoes and stream:
            raise BadRequest("exclude_input_in_output cannot be false when streaming")
        async with contextlib.aclosing(self._engine.generate(request)) as chunks:
            if stream:
                counted = 0
                async for chunk in chunks:
                    yield self._outputs(chunk, "", counted), chunk.usage is not None
                    counted += len(chunk.token_ids)
            else:
                reply = Chunk.join_text([chunk async for chunk in chunks])
                yield self._outputs(reply, text if echoes else "", 0), True

    def _request(self, text: str) -> GenerateRequest:
        media = [
            Media(modality, decode_base64(element, f"{modality} input"))
            for modality in ("image", "audio")
            for element in self._inputs.get(modality, ())
        ]
        if not (text or media):
            raise BadRequest("the request needs text_input, image or audio")
        options = self._options()
        detail = options.pop("detail", "auto")
        if detail not in ("auto", "low", "high"):
            raise BadRequest("detail must be 'auto', 'low' or 'high'")
        for file in media:
            file.detail = detail
        # Files need a place in the prompt: unless the text marks one, the template gives it.
        marked = any(mark in text for mark in self._engine.model.placeholders.values())
        templated = self._flag("apply_chat_template", bool(media) and not marked)
        return GenerateRequest(
            messages=[Message("user", [*media, text])],
            raw_prompt=None if templated else text,
            output_modalities=["text"],
            options=options,
        )

    def _options(self) -> dict[str, Any]:
        try:
            given = json.loads(self._text("sampling_parameters") or "{}")
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"sampling_parameters is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise BadRequest("sampling_parameters must be a JSON object")
        merged = json.loads(self._parameters or "{}") | given
        options = {k: v for k, v in merged.items() if v is not None and k not in _NOT_OPTIONS}
        if "logprobs" in options:
            raise BadRequest("logprobs are not available through Triton")
        if "max_tokens" in options:
            limit = options["max_output_tokens"] = options.pop("max_tokens")
            if not isinstance(limit, int) or limit < 1:
                raise BadRequest("max_tokens must be an integer of at least 1")
        return options

    def _outputs(self, chunk: Chunk, prefix: str, counted: int) -> Tensors:
        usage = chunk.usage
        outputs = {"text_output": np.array([prefix.encode() + chunk.data], object)}
        if self._flag("return_finish_reason", False):
            outputs["finish_reason"] = np.array([str(chunk.finish_reason).encode()], object)
        if self._flag("return_num_input_tokens", False) and usage:
            outputs["num_input_tokens"] = np.array([usage.prompt_tokens], np.uint32)
        if self._flag("return_num_output_tokens", False):
            count = usage.completion_tokens - counted if usage else len(chunk.token_ids)
            outputs["num_output_tokens"] = np.array([count], np.uint32)
        return outputs

    def _flag(self, name: str, default: bool) -> bool:
        return bool(self._inputs[name][0]) if self._inputs.get(name) else default

    def _text(self, name: str) -> str:
        try:
            return self._inputs[name][0].decode() if self._inputs.get(name) else ""
        except UnicodeDecodeError:
            raise BadRequest(f"{name} is not UTF-8") from None
