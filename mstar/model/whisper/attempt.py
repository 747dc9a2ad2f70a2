"""One pass of the model over one clip."""

import math
import statistics
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from mstar.graph import Ref, Request, Sampling, Stream, Tokenizer, TokenNode, Transcript, Walk
from mstar.media.recording import Clip
from mstar.model.whisper.config import GenerationConfig, WhisperConfig
from mstar.model.whisper.prompt import SpeechPrompt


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
    def opening(self, language: str | Ref, task: str, timed: bool) -> list[int | Ref]: ...
    def language_of(self, token: int) -> str: ...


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

    async def attempt(
        self,
        clip: Clip,
        language: str | None,
        limit: int,
        *,
        timed: bool,
        hinted: bool,
        scored: bool,
    ) -> Attempt:
        """`scored` gets log-probabilities even if the request asks for none."""
        sampling, stream = self.prompt.sampling, self.request.stream("new_token")
        if scored and sampling.logprobs is None:
            sampling = replace(sampling, logprobs=0)
        hint = self.prompt.hint if hinted else []
        audio = self._enqueue(clip, hint, language, limit, timed, sampling, stream)
        got, probes = await self.request.collect(stream), 1 if language else 2
        piece = Transcript(
            token_ids=got.items[probes:],
            logprobs=got.logprobs[probes:],
            finish_reason=got.finish_reason,
            stop_token=got.stop_token,
            language=language or self.model.language_of(got.items[1]),
        )
        certainty = 1 if language else math.exp(got.logprobs[1].chosen)
        return Attempt(clip, piece, math.exp(got.logprobs[0].chosen), certainty, audio)

    def mean_logprob(self, piece: Transcript) -> float:
        scored = zip(piece.token_ids, piece.logprobs, strict=True)
        first = self.model.tokens.first_timestamp
        text = [entry.chosen for token, entry in scored if token < first]
        return statistics.fmean(text) if text else -math.inf

    def _enqueue(
        self,
        clip: Clip,
        hint: list[int],
        language: str | None,
        limit: int,
        timed: bool,
        sampling: Sampling,
        stream: Stream,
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
            how = Sampling(mask=mask, logprobs=0)
            return decoder.prefill(start, scratch, context, sampling=how, emit=stream)

        probe("no speech")
        ids = [*hint, *model.opening(language or probe("language"), prompt.task, timed)]
        masks = ("first timestamp", "timed") if timed else ("first text", "text")
        opening, rest = (replace(sampling, mask=mask) for mask in masks)
        first = decoder.prefill(ids, kv, context, sampling=opening, emit=stream)
        decoder.decode.loop(first, kv, context, sampling=rest, limit=limit - 1, emit=stream)
        return audio if "word" in prompt.options.timestamps else None
