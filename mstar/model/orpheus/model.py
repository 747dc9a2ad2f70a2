"""Text in, speech out: per passage, one decode loop whose tokens stream into the codec."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct, field

from mstar import graph
from mstar.graph.options import OutputLength, RepetitionPenalty, Temperature, TopK, TopP
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.speech import Passage, SpeechPrompt, prepare_passages, speak_passages
from mstar.model.orpheus import config
from mstar.model.orpheus.config import END_OF_SPEECH, FRAME_TOKENS, PROMPT_END, PROMPT_START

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
    max_output_tokens: OutputLength | None = None
    temperature: Temperature = 0.6
    top_k: TopK = 0
    top_p: TopP = 0.8
    repetition_penalty: RepetitionPenalty = 1.3
    ignore_eos: bool = False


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
        self.LLM = graph.TokenNode(
            "LLM",
            graph.lazy("mstar.model.orpheus.network:CodeWriter.load", self.config),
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

    @property
    def text_vocab_size(self) -> int:
        return self.config.vocab_size

    def prepare(self, request: graph.GenerateRequest, options: OrpheusOptions) -> SpeechPrompt:
        voice = self.voices.resolve(options.voice)
        sampling = graph.Sampling(
            temperature=options.temperature,
            top_k=max(0, options.top_k),
            top_p=options.top_p,
            repetition_penalty=options.repetition_penalty,
            stop_tokens=frozenset([END_OF_SPEECH]),
            mask="endless" if options.ignore_eos else None,
        )
        # A fine-tune may add tokens of its own, such as <whisper>.
        tags = range(config.CODE_TOKENS.stop, self.config.vocab_size)

        def read(text: str, asked: int | None) -> Passage:
            words = self.tokenizer.encode_text(f"{voice}: {text}", special=True, allowed=tags)
            ids = [*PROMPT_START, *words, *PROMPT_END]
            self.output_budget("kv_cache", len(ids), asked)
            limit = (_SPARE_FRAMES + _FRAMES_PER_CHARACTER * len(text)) * FRAME_TOKENS
            return Passage(prompt_tokens=len(ids), prefill=ids, sampling=sampling, limit=limit)

        return prepare_passages(request.text, _PASSAGE_CHARACTERS, options.max_output_tokens, read)

    async def run(self, request: graph.Request, prompt: SpeechPrompt) -> None:
        await speak_passages(request, prompt, self.sample_rate, self._speak)

    def _speak(self, request: graph.Request, name: str, passage: Passage, limit: int) -> graph.Ref:
        kv, sampling = request.sequence("kv_cache", name), passage.sampling
        codes, audio = request.stream("new_token"), request.stream("audio")
        first = self.LLM.prefill(passage.prefill, kv, sampling=sampling, emit=codes)
        self.LLM.decode.loop(first, kv, sampling=sampling, limit=limit - 1, emit=codes)
        stride = self.settings.chunk_frames * FRAME_TOKENS
        windows = codes.window(stride + self.snac.context_frames * FRAME_TOKENS, stride, flush=True)
        request.output("audio", audio, sample_rate=self.sample_rate)
        return self.snac_chunk.loop(0, feed=windows, emit=audio)
