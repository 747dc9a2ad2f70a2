"""A request's tensors as an engine request."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from mstar.api.fields import Json, nested_fields
from mstar.api.openai.choices import Choices
from mstar.api.openai.messages import decode_base64
from mstar.api.options import TokenLimits, parse_request
from mstar.errors import BadRequest
from mstar.graph import Model
from mstar.integrations.kserve.signature import (
    FILE_MODALITIES,
    Form,
    Tensors,
    inputs_of,
    numeric_options,
)
from mstar.media.raw import frames_file, picture_file, sound_file
from mstar.protocol import Detail, GenerateRequest, Media, Message

# The engine's limit on files. It and the next are checked before anything is done per element.
_MAX_ELEMENTS = 64
_MAX_NUMBERS = 2**20
_MAX_SAMPLE_RATE = 768_000

_inputs_of: Callable[[Any], dict[str, Form]] = functools.cache(inputs_of)
_numeric_options: Callable[[Any], dict[str, Form]] = functools.cache(numeric_options)


class _Parameters(Choices):
    detail: Detail = "auto"
    lora_name: str = ""
    # Triton's routes copy these into a request's parameters.
    id: Any = None
    stream: Any = None


class InferRequest:
    """Raises `BadRequest`, naming the input at fault."""

    def __init__(self, model: Model, inputs: Tensors, parameters: Mapping[str, Any]) -> None:
        _check_forms(model, inputs)
        self._model = model
        self._inputs = inputs
        self.text = self._string("text_input")
        self.stream = self.flag("stream")
        own, self.options = parse_request(model, self._fields(parameters), _Parameters)
        self.media, self.count = self._media(own.detail), own.n
        self.adapter = own.lora_name or None
        self.parts: list[str | Media] = [*self.media, self.text] if self.text else [*self.media]
        self.modalities = [
            name.decode(errors="replace") for name in inputs.get("output_modalities", ())
        ] or [model.output_modalities[0]]
        if self.count > 1 and self.modalities != ["text"]:
            raise BadRequest("n above 1 is for text output only")
        if self.options.get("timestamps") and not self.flag("return_metadata"):
            raise BadRequest("timestamps come in the metadata output; set return_metadata")
        if "prompt_logprobs" in self.options and not self.flag("return_metadata"):
            raise BadRequest("prompt_logprobs come in the metadata output; set return_metadata")
        # Files need a place in the prompt: unless the text marks one, the template gives it.
        marked = any(mark in self.text for mark in model.placeholders.values())
        continues = "completions" in model.tasks and (marked or not self.media)
        self._templated = self.flag("apply_chat_template", not continues)
        if self.options.get("tools") and not self._templated:
            raise BadRequest("'tools' need the chat template; set apply_chat_template")
        # A prompt that we put in the chat template is not what the reply continues.
        self.echoes = not self.flag("exclude_input_in_output", self.stream or self._templated)
        if self.echoes and self.stream:
            raise BadRequest("exclude_input_in_output cannot be false when streaming")

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._inputs[name][0]) if name in self._inputs else default

    def departs_from(self, first: "InferRequest") -> bool:
        """Whether it asks for other options or outputs than its sequence began with."""
        flags = (name for name in self._inputs if name.startswith("return_"))
        return (
            self.options not in ({}, first.options)
            or self.adapter not in (None, first.adapter)
            or ("output_modalities" in self._inputs and self.modalities != first.modalities)
            or any(self.flag(name) != first.flag(name) for name in flags)
        )

    def require_input(self) -> None:
        family = type(self._model)
        if not (self.parts or self.options.keys() & _numeric_options(family).keys()):
            takes = family.input_modalities
            names = ["text_input" if kind == "text" else kind for kind in takes]
            raise BadRequest(f"the request needs {' or '.join(names)}")

    def to_engine(self) -> GenerateRequest:
        options = dict(self.options)
        if self.flag("return_cumulative_logprob"):
            options.setdefault("logprobs", 0)
        return GenerateRequest(
            messages=[Message("user", self.parts)],
            raw_prompt=None if self._templated else self.text,
            output_modalities=self.modalities,
            options=options,
            adapter=self.adapter,
        )

    def _media(self, detail: Detail) -> list[Media]:
        files = []
        for modality in FILE_MODALITIES:
            contents = [_file(modality, element) for element in self._inputs.get(modality, ())]
            if modality == "image":
                contents += map(picture_file, self._inputs.get("image_pixels", ()))
            elif modality == "audio":
                contents += self._sampled_audio()
            elif "video_pixels" in self._inputs:
                contents.append(frames_file(self._inputs["video_pixels"]))
            files += [Media(modality, content, detail=detail) for content in contents]
        return files

    def _sampled_audio(self) -> list[bytes]:
        samples, rate = (self._inputs.get(f"audio_{name}") for name in ("samples", "sample_rate"))
        if samples is None and rate is None:
            return []
        if samples is None or rate is None:
            raise BadRequest("audio_samples and audio_sample_rate go together")
        if not 1 <= rate[0] <= _MAX_SAMPLE_RATE:
            raise BadRequest(f"audio_sample_rate must be an integer from 1 to {_MAX_SAMPLE_RATE}")
        return [sound_file(samples, int(rate[0]))]

    def _fields(self, parameters: Mapping[str, Any]) -> Json:
        given = nested_fields(self._string("sampling_parameters") or "{}", "sampling_parameters")
        fields = {name: self._typed(name, value) for name, value in {**parameters, **given}.items()}
        for name in _numeric_options(type(self._model)).keys() & self._inputs.keys():
            if name in fields:
                raise BadRequest(f"{name} is given both as an input and as a parameter")
            if not np.isfinite(self._inputs[name]).all():
                raise BadRequest(f"{name} holds values that are not finite")
            fields[name] = self._inputs[name].tolist()
        return fields

    def _typed(self, name: str, value: Any) -> Any:
        """Clients of the vLLM backend write numbers as strings, as gRPC once required."""
        if isinstance(value, str):
            types = _field_types(self._model.options_type)
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(value, types.get(name, str), strict=False)
        return value

    def _string(self, name: str) -> str:
        try:
            return self._inputs[name][0].decode() if name in self._inputs else ""
        except UnicodeDecodeError:
            raise BadRequest(f"{name} is not UTF-8") from None


@functools.cache
def _field_types(options: type[msgspec.Struct]) -> dict[str, Any]:
    shapes = (TokenLimits, Choices, options)
    return {field.name: field.type for shape in shapes for field in msgspec.structs.fields(shape)}


def _file(modality: str, element: bytes) -> bytes:
    """A file's own bytes, which gRPC can carry, are never plain ASCII as base64 is."""
    is_binary = b"\0" in element or not element.isascii()
    return element if is_binary else decode_base64(element, f"{modality} input")


def _check_forms(model: Model, inputs: Tensors) -> None:
    """Triton checks most of this against config.pbtxt; Dynamo checks nothing."""
    forms = _inputs_of(type(model))
    for name, array in inputs.items():
        if name not in forms:
            raise BadRequest(f"unknown input {name!r}; this model takes {', '.join(forms)}")
        dtype, dims = forms[name]
        lengths = zip(dims, array.shape, strict=False)
        fits = array.ndim == len(dims) and all(wanted in (-1, got) for wanted, got in lengths)
        if array.dtype != dtype or not fits:
            kind = "bytes" if dtype == "object" else dtype
            raise BadRequest(f"input {name!r} must be {kind} with the shape {list(dims)}")
        # With a length of 0 in one dimension, the others can be of any size at no cost.
        if array.ndim > 1 and not array.size:
            raise BadRequest(f"input {name!r} is empty")
        if (dtype == "object" or name == "image_pixels") and len(array) > _MAX_ELEMENTS:
            raise BadRequest(f"input {name!r} may have {_MAX_ELEMENTS} elements, not {len(array)}")
        if name in _numeric_options(type(model)) and array.size > _MAX_NUMBERS:
            raise BadRequest(f"input {name!r} may hold {_MAX_NUMBERS:,} numbers")
