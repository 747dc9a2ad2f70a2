"""Text in, speech out: per passage, one decode loop whose tokens stream into the codec."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from msgspec import Meta, Struct, field

from mstar import graph
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.orpheus import config
from mstar.model.orpheus.config import END_OF_SPEECH, FRAME_TOKENS, PROMPT_END, PROMPT_START

_MAX_CHARACTERS = 20_000
_PASSAGE_CHARACTERS = 200
# A passage that outlasts 4 s plus a third of a second per character has lost its way.
_SPARE_FRAMES, _FRAMES_PER_CHARACTER = 48, 4
_VOICES = ("tara", "leah", "jess", "leo", "dan", "mia", "zac", "zoe")
_ALIASES = {"ash": "dan", "ballad": "zac", "cedar": "leo", "coral": "jess", "echo": "zac"}
_ALIASES |= {"fable": "dan", "marin": "leah", "nova": "mia", "onyx": "leo", "sage": "leah"}
_ALIASES |= {"shimmer": "zoe", "verse": "zac"}


class OrpheusSettings(Struct):
    # Those of a fine-tune. The first is the default.
    voices: Annotated[list[str], Meta(min_length=1)] = field(default_factory=lambda: [*_VOICES])
    chunk_frames: Annotated[int, Meta(ge=1, le=64)] = 4


class OrpheusOptions(graph.Options, kw_only=True):
    voice: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.6
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.8
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.3
    ignore_eos: bool = False


@dataclass(kw_only=True)
class Script(graph.Prompt):
    # Each passage's tokens, and how many codes it may take unless `max_tokens` is set.
    passages: list[tuple[list[int], int]]
    sampling: graph.Sampling
    max_tokens: int | None


class Orpheus(graph.Model):
    default_weights = "canopylabs/orpheus-3b-0.1-ft"
    companions: ClassVar = {"snac": "hubertsiuzdak/snac_24khz"}
    extra_files = ("snac/pytorch_model.bin",)
    tasks = ("speech",)
    output_modalities = ("audio",)
    options_type = OrpheusOptions
    settings_type = OrpheusSettings

    def declare(self) -> None:
        self.config = self.checkpoint.config(DecoderConfig)
        if self.config.vocab_size < config.CODE_TOKENS.stop:
            raise graph.StartupError(f"{self.checkpoint.folder} has no audio tokens")
        self.snac = self.checkpoint.read("snac/config.json", config.SnacConfig)
        self.voices = graph.Voices(self.settings.voices, self.settings.voices[0], _ALIASES)
        self.sample_rate = self.snac.sampling_rate
        llm = graph.lazy("mstar.model.orpheus.network:CodeWriter.load", self.config)
        self.LLM = graph.TokenNode(
            "LLM",
            llm,
            [self.config.attention()],
            vocab_size=self.config.vocab_size,
            masks={"endless": [END_OF_SPEECH]},
            parallel=("tp", "sp"),
        )
        snac = graph.lazy(
            "mstar.model.orpheus.snac:load_snac", self.snac, self.settings.chunk_frames
        )
        self.snac_decoder = graph.Node("snac_decoder", snac, max_cpu_batch=8)
        self.snac_chunk = self.snac_decoder.walk("snac_chunk")

    def warm_up(self) -> None:
        self.tokenizer.encode_text("warm")

    @property
    def text_vocab_size(self) -> int:
        return self.config.vocab_size

    def prepare(self, request: graph.GenerateRequest, options: OrpheusOptions) -> Script:
        voice, text = self.voices.resolve(options.voice), request.text
        if not text.strip() or len(text) > _MAX_CHARACTERS:
            raise graph.BadRequest(f"the text must have 1 to {_MAX_CHARACTERS} characters")
        texts, passages = graph.split_passages(graph.strip_markdown(text), _PASSAGE_CHARACTERS), []
        # A fine-tune may add tokens of its own, such as <whisper>.
        tags = range(config.CODE_TOKENS.stop, self.config.vocab_size)
        for passage in texts:
            words = self.tokenizer.encode_text(f"{voice}: {passage}", special=True, allowed=tags)
            ids = [*PROMPT_START, *words, *PROMPT_END]
            self.output_budget(
                "kv_cache", len(ids), None if texts[1:] else options.max_output_tokens
            )
            frames = _SPARE_FRAMES + _FRAMES_PER_CHARACTER * len(passage)
            passages.append((ids, frames * FRAME_TOKENS))
        sampling = graph.Sampling(
            temperature=options.temperature,
            top_k=max(0, options.top_k),
            top_p=options.top_p,
            repetition_penalty=options.repetition_penalty,
            stop_tokens=frozenset([END_OF_SPEECH]),
            mask="endless" if options.ignore_eos else None,
        )
        read, limit = sum(len(ids) for ids, _ in passages), options.max_output_tokens
        return Script(prompt_tokens=read, passages=passages, sampling=sampling, max_tokens=limit)

    async def run(self, request: graph.Request, script: Script) -> None:
        if not script.passages:
            graph.output_silence(request, self.sample_rate)
        left = script.max_tokens
        async for number, (ids, limit) in request.pace(script.passages):
            spent = self._speak(request, f"passage {number}", ids, script.sampling, left or limit)
            # Passages that share one limit must take turns.
            if left and not (left := left - await spent):
                break

    def _speak(
        self,
        request: graph.Request,
        name: str,
        ids: list[int],
        sampling: graph.Sampling,
        limit: int,
    ) -> graph.Ref:
        kv = request.sequence("kv_cache", name)
        codes, audio = request.stream("new_token"), request.stream("audio")
        first = self.LLM.prefill(ids, kv, sampling=sampling, emit=codes)
        self.LLM.decode.loop(first, kv, sampling=sampling, limit=limit - 1, emit=codes)
        stride = self.settings.chunk_frames * FRAME_TOKENS
        windows = codes.window(stride + self.snac.context_frames * FRAME_TOKENS, stride, flush=True)
        request.output("audio", audio, sample_rate=self.sample_rate)
        return self.snac_chunk.loop(0, feed=windows, emit=audio)
