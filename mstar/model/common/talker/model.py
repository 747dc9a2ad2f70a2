"""Serves a talker and its codec: a prefill, and then a loop whose frames stream to the codec."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from mstar import graph
from mstar.model.common.speech import Passage, SpeechPrompt, speak_passages
from mstar.model.common.talker.config import TalkerConfig

# A talker that misses its end is stopped at 4 s plus 1.3 s a token, far beyond slow speech.
_SPARE_FRAMES, _FRAMES_PER_TOKEN = 50, 16


class ChunkSettings(Struct, kw_only=True):
    first_chunk_frames: Annotated[int, Meta(ge=1, le=64)] = 1
    chunk_frames: Annotated[int, Meta(ge=1, le=64)] = 8

    def __post_init__(self) -> None:
        if self.first_chunk_frames > self.chunk_frames:
            raise ValueError("first_chunk_frames cannot be more than chunk_frames")

    @property
    def chunk_sizes(self) -> list[int]:
        first, most = self.first_chunk_frames, self.chunk_frames
        return sorted({min(first << doublings, most) for doublings in range(most.bit_length() + 1)})


@dataclass(kw_only=True)
class TalkerPassage(Passage):
    # One goes with each frame, and the last with all further frames.
    text: list[int]
    # Gives the prefill its positions.
    segment: Callable[[graph.Sequence], graph.Segment] = graph.Sequence.segment


class TalkerModel(graph.Model):
    """Its settings are `ChunkSettings`. `declare` sets `codec_chunk`, the codec's walk."""

    codec_chunk: graph.Walk

    def declare_talker(
        self, config: TalkerConfig, build: Callable[[Any], Any], axes: int = 1, **options: Any
    ) -> None:
        self.talker_config = config
        # The first codebook's table also has the tags of the prompt, and the end.
        tags = set(range(config.code_predictor_config.vocab_size, config.vocab_size))
        self.Talker = graph.FrameNode(
            "Talker",
            build,
            [config.attention("talker_attn", "talker_kv", position_axes=axes)],
            codes=config.num_code_groups,
            vocab_size=config.vocab_size,
            masks={"may end": tags - {config.codec_eos_token_id}, "must go on": tags},
            prefill="talker_prefill",
            decode="talker_decode",
            max_batch=128,
            max_cpu_batch=32,
            **options,
        )

    def resolve_voice(self, name: str | None) -> str:
        return self.voices.resolve(name if name in self.voices.names else name and name.lower())

    def talker_sampling(
        self, first: graph.Sampling, residual: graph.Sampling, ignore_eos: bool, min_frames: int = 0
    ) -> graph.Sampling:
        return structs.replace(
            first,
            residual=residual,
            stop_tokens=frozenset([self.talker_config.codec_eos_token_id]),
            mask="must go on" if ignore_eos else "may end",
            opening_mask="must go on",
            opening_steps=min_frames,
        )

    async def read_aloud(self, request: graph.Request, prompt: SpeechPrompt) -> None:
        # One slot serves all the passages in turn, so a request never waits on itself for one.
        speak = partial(self.speak, state=request.sequence("codec_state"))
        await speak_passages(request, prompt, self.sample_rate, speak)

    def speak(
        self,
        request: graph.Request,
        name: str,
        passage: TalkerPassage,
        limit: int,
        state: graph.Sequence,
        splice: graph.Splice | None = None,
        feed: graph.Stream | None = None,
    ) -> graph.Stream:
        """Outputs the sound, and gives the frames. `feed` has text that precedes the passage's."""
        kv, frames = request.sequence("talker_kv", name), request.stream("frames")
        self.Talker.prefill(passage.prefill, passage.segment(kv), splice=splice)
        self.Talker.decode(
            [self.talker_config.codec_bos_id],
            kv,
            sampling=passage.sampling,
            limit=limit,
            feed=feed,
            conditions=passage.text,
            emit=frames,
        )
        chunks = frames.window(self.settings.chunk_frames, first=self.settings.first_chunk_frames)
        request.output("audio", self.codec_chunk.map(chunks, state), sample_rate=self.sample_rate)
        return frames


def plausible_frames(text_tokens: int) -> int:
    return _SPARE_FRAMES + _FRAMES_PER_TOKEN * text_tokens
