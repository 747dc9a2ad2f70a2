"""The engine's chunks as a response's tensors."""

import asyncio
import base64
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from mstar.errors import BadRequest
from mstar.graph import Model
from mstar.integrations.kserve.request import InferRequest
from mstar.integrations.kserve.signature import Tensors
from mstar.media.raw import sound_file
from mstar.protocol import Chunk, TokenLogprobs


@dataclass
class _Sequence:
    unsent: list[Chunk] = field(default_factory=list)
    finish_reason: str | None = None
    tokens: int = 0
    sent_tokens: int = 0
    logprob: float = 0.0
    # Per token, its log-probabilities as JSON. Encoded all at once they would stall the loop.
    unsent_logprobs: list[str] = field(default_factory=list)


class InferResponse:
    """Collects chunks. Each `take` gives a response with what came since the one before."""

    def __init__(self, model: Model, request: InferRequest) -> None:
        # Of several sequences, it is known only once one has ended.
        self.prompt_tokens: int | None = None
        self._model = model
        self._request = request
        self._sequences = [_Sequence() for _ in range(request.count)]
        self._truncated = False
        self._echo = request.text.encode() if request.echoes else b""

    @property
    def is_complete(self) -> bool:
        return all(sequence.finish_reason for sequence in self._sequences)

    @property
    def hides_truncation(self) -> bool:
        """Whether speech was cut, and the request asks for no output that says so."""
        return self._truncated and not self._request.flag("return_finish_reason")

    def add(self, index: int, chunk: Chunk) -> None:
        sequence = self._sequences[index]
        sequence.unsent.append(chunk)
        sequence.finish_reason = chunk.finish_reason
        sequence.tokens += len(chunk.token_ids)
        sequence.logprob += sum(entry.chosen for entry in chunk.logprobs)
        if chunk.logprobs and self._request.flag("return_logprobs"):
            sequence.unsent_logprobs += map(self._position, chunk.token_ids, chunk.logprobs)
        chunk.logprobs = []
        if chunk.usage:
            self.prompt_tokens = chunk.usage.prompt_tokens
            sequence.tokens = chunk.usage.completion_tokens
            self._truncated = "truncated" in chunk.metadata

    async def take(self) -> Tensors:
        # Chunks go on arriving during an await, so all state is read before the first.
        outputs = self._summary()
        news = [sequence.unsent for sequence in self._sequences]
        logprobs = [sequence.unsent_logprobs for sequence in self._sequences]
        for sequence in self._sequences:
            sequence.unsent, sequence.unsent_logprobs = [], []
            sequence.sent_tokens = sequence.tokens
        encoded = self._request.flag("return_base64")
        for modality in self._request.modalities:
            chunks = [chunk for chunk in news[0] if chunk.modality == modality and chunk.data]
            if modality == "text":
                outputs |= self._text(news, logprobs)
            elif modality == "audio" and chunks:
                outputs |= _audio(chunks, encoded)
            elif modality == "image" and chunks:
                outputs |= await asyncio.to_thread(_images, chunks, encoded)
            elif chunks:
                outputs |= _arrays(modality, chunks, encoded)
        return outputs

    def _summary(self) -> Tensors:
        sequences, flag, outputs = self._sequences, self._request.flag, {}
        if flag("return_finish_reason"):
            outputs["finish_reason"] = _strings(str(s.finish_reason).encode() for s in sequences)
        if flag("return_cumulative_logprob"):
            outputs["cumulative_logprob"] = np.array([s.logprob for s in sequences], np.float32)
        if flag("return_num_input_tokens") and self.prompt_tokens is not None:
            outputs["num_input_tokens"] = np.array([self.prompt_tokens], np.uint32)
        if flag("return_num_output_tokens"):
            counts = [s.tokens - s.sent_tokens for s in sequences]
            outputs["num_output_tokens"] = np.array(counts, np.uint32)
        return outputs

    def _text(self, news: list[list[Chunk]], logprobs: list[list[str]]) -> Tensors:
        echo, self._echo = self._echo, b""
        texts = (echo + b"".join(c.data for c in chunks if c.modality == "text") for chunks in news)
        outputs = {"text_output": _strings(texts)}
        if self._request.flag("return_logprobs"):
            asked = "logprobs" in self._request.options
            lists = (f"[{', '.join(tokens)}]" if asked else "null" for tokens in logprobs)
            outputs["logprobs"] = _strings(map(str.encode, lists))
        if self._request.flag("return_metadata"):
            outputs["metadata"] = _strings(map(_metadata, news))
        return outputs

    def _position(self, chosen: int, entry: TokenLogprobs) -> str:
        """The chosen token and then the likeliest. One outside those has no rank."""
        decode = self._model.tokenizer.decode
        ranks = {token: rank for rank, (token, _) in enumerate(entry.top, 1)}
        return json.dumps(
            {
                token: {
                    "logprob": logprob,
                    "rank": ranks.get(token),
                    "decoded_token": decode([token], special=True),
                }
                for token, logprob in [(chosen, entry.chosen), *entry.top]
            }
        )


def _strings(values: Iterable[bytes]) -> np.ndarray:
    return np.array(list(values), object)


def _metadata(chunks: list[Chunk]) -> bytes:
    """What a recogniser found beside the text: the language, the duration, the times.

    For a chat model it has the reasoning.
    """
    texts = [chunk for chunk in chunks if chunk.modality == "text"]
    whole = Chunk.join_text(texts or [Chunk("text")])
    reasoning = {"reasoning": whole.reasoning} if whole.reasoning else {}
    return json.dumps(whole.metadata | reasoning).encode()


def _audio(chunks: list[Chunk], encoded: bool) -> Tensors:
    samples = np.frombuffer(b"".join(chunk.data for chunk in chunks), "<i2")
    rate = chunks[0].metadata["sample_rate"]
    outputs = {"sample_rate": np.array([rate], np.uint32)}
    if encoded:
        return outputs | {"audio_base64": _strings([base64.b64encode(sound_file(samples, rate))])}
    return outputs | {"audio_output": samples}


def _images(chunks: list[Chunk], encoded: bool) -> Tensors:
    if encoded:
        return {"image_base64": _strings(base64.b64encode(chunk.data) for chunk in chunks)}
    pixels = _stack("image", [np.asarray(Image.open(io.BytesIO(c.data))) for c in chunks])
    return {"image_output": pixels, "image_shape": np.array(pixels.shape, np.int64)}


def _arrays(modality: str, chunks: list[Chunk], encoded: bool) -> Tensors:
    items = [
        np.frombuffer(c.data, c.metadata["dtype"]).reshape(c.metadata["shape"]) for c in chunks
    ]
    stacked = _stack(modality, items)
    outputs = {f"{modality}_shape": np.array(stacked.shape, np.int64)}
    if encoded:
        return outputs | {f"{modality}_base64": _strings(base64.b64encode(c.data) for c in chunks)}
    return outputs | {f"{modality}_output": stacked.astype(np.float32, copy=False)}


def _stack(modality: str, items: list[np.ndarray]) -> np.ndarray:
    if len({item.shape for item in items}) > 1:
        raise BadRequest(f"the {modality} outputs differ in shape, so they must be streamed")
    return np.stack(items)
