"""What a request asks for, and one pass of the model over one of its clips."""

import asyncio
import math
import statistics
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from msgspec.structs import replace

from mstar import graph
from mstar.graph import Ref, Request, Sampling, Stream, Tokenizer, TokenNode, Transcript, Walk
from mstar.media.recording import Clip, Recording
from mstar.model.whisper.config import GenerationConfig, WhisperConfig


class WhisperOptions(graph.TranscriptionOptions, kw_only=True):
    # None leaves it to the checkpoint.
    task: Literal["transcribe", "translate"] | None = None


@dataclass(kw_only=True)
class SpeechPrompt(graph.Prompt):
    recording: Recording
    options: WhisperOptions
    sampling: Sampling
    # The tokens that go before every window's opening.
    hint: list[int]
    # None has it detected in each window.
    language: str | None
    task: str
    # Whether the decoder writes timestamps.
    timed: bool
    # The most tokens that one window can give.
    room: int


class Mode(NamedTuple):
    """How a window, or a part of it, is heard."""

    # Set when the windows before it are done.
    earlier: asyncio.Event
    timed: bool
    # The model or the voice detector has passed over it before.
    doubted: bool = False
    # It was cut where the speech begins and ends.
    trimmed: bool = False
    # The model sees the request's prompt.
    hinted: bool = True


class Graph(Protocol):
    """What transcribing needs from the model."""

    config: WhisperConfig
    tokens: GenerationConfig
    decoder: TokenNode
    encode: Walk
    write_context: Walk
    align: Walk

    @property
    def tokenizer(self) -> Tokenizer: ...


@dataclass
class Attempt:
    """What the decoder made of a clip."""

    clip: Clip
    piece: Transcript
    no_speech: float
    # The probability of the language, which is 1 if that was given.
    certainty: float
    # The encoder's output, when words are to be timed.
    audio: Ref | None


@dataclass
class Decoder:
    model: Graph
    request: Request
    prompt: SpeechPrompt

    async def attempt(self, clip: Clip, how: Mode, language: str | None, limit: int) -> Attempt:
        stream = self.request.stream("new_token")
        audio = self._enqueue(clip, how, language, limit, stream)
        got, probes = await self.request.collect(stream), 1 if language else 2
        piece = Transcript(
            token_ids=got.items[probes:],
            logprobs=got.logprobs[probes:],
            finish_reason=got.finish_reason,
            stop_token=got.stop_token,
            language=language or self.model.tokens.language_of(got.items[1]),
        )
        certainty = 1 if language else math.exp(got.logprobs[1].chosen)
        return Attempt(clip, piece, math.exp(got.logprobs[0].chosen), certainty, audio)

    def mean_logprob(self, piece: Transcript) -> float:
        scored = zip(piece.token_ids, piece.logprobs, strict=True)
        first = self.model.tokens.first_timestamp
        text = [entry.chosen for token, entry in scored if token < first]
        return statistics.fmean(text) if text else -math.inf

    def _enqueue(
        self, clip: Clip, how: Mode, language: str | None, limit: int, stream: Stream
    ) -> Ref | None:
        """`stream` gets the no-speech token, the language if that is unknown, and the transcript.

        The sequences go when this returns, so no page is held while the program waits.
        """
        model, prompt, decoder = self.model, self.prompt, self.model.decoder
        context = self.request.sequence("cross_kv_cache")
        kv = self.request.sequence("kv_cache", f"at {clip.start:.2f} s")
        audio = model.encode(samples=clip.samples)
        model.write_context(context.segment(model.config.max_source_positions), audio=audio)

        def probe(mask: str) -> Ref:
            start, scratch = [model.tokens.decoder_start_token_id], kv.segment(commit=False)
            greedy = Sampling(mask=mask, logprobs=0)
            return decoder.prefill(start, scratch, context, sampling=greedy, emit=stream)

        probe("no speech")
        hint, sampling = prompt.hint if how.hinted else [], prompt.sampling
        if how.doubted and sampling.logprobs is None:
            # Its text is judged by its log-probabilities, even if the request asks for none.
            sampling = replace(sampling, logprobs=0)
        ids = [*hint, *model.tokens.opening(language or probe("language"), prompt.task, how.timed)]
        masks = ("first timestamp", "timed") if how.timed else ("first text", "text")
        opening, rest = (replace(sampling, mask=mask) for mask in masks)
        first = decoder.prefill(ids, kv, context, sampling=opening, emit=stream)
        decoder.decode.loop(first, kv, context, sampling=rest, limit=limit - 1, emit=stream)
        return audio if "word" in prompt.options.timestamps else None
