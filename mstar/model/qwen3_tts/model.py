"""Text in, speech out: each passage is a prefill and a loop whose frames stream to the codec."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from mstar import graph
from mstar.model.common.speech import MAX_CHARACTERS, ChunkSettings
from mstar.model.common.talker.node import talker_node, talker_sampling
from mstar.model.qwen3_tts.config import (
    CODEC_FOLDER,
    CodecFile,
    Config,
    GenerationConfig,
)
from mstar.model.qwen3_tts.prompt import Passage, lay_out, opening

# Passages are this long at most. A designed voice differs with each, so there they are longer.
_PASSAGE_CHARACTERS = {"custom_voice": 400, "voice_design": 1500}
# A talker that misses its end is stopped at 4 s plus 1.3 s a token, far beyond slow speech.
_SPARE_FRAMES, _FRAMES_PER_TOKEN = 50, 16
MIN_FRAMES = 2
_ALIASES = {
    "alloy": "vivian", "ash": "aiden", "ballad": "ryan", "cedar": "ryan", "coral": "serena",
    "echo": "aiden", "fable": "ryan", "marin": "serena", "nova": "vivian", "onyx": "uncle_fu",
    "sage": "sohee", "shimmer": "ono_anna", "verse": "aiden",
}  # fmt: skip

_Temperature = Annotated[float, Meta(ge=0, le=100)]
_TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
_TopP = Annotated[float, Meta(gt=0, le=1)]


class Qwen3TTSOptions(graph.Options, kw_only=True):
    """Those left as None take the checkpoint's defaults. The subtalker is the code predictor."""

    voice: str | None = None
    language: str = "auto"
    instructions: Annotated[str, Meta(max_length=2000)] = ""
    non_streaming_mode: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    ignore_eos: bool = False
    do_sample: bool | None = None
    temperature: _Temperature | None = None
    top_k: _TopK | None = None
    top_p: _TopP | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    subtalker_dosample: bool | None = None
    subtalker_temperature: _Temperature | None = None
    subtalker_top_k: _TopK | None = None
    subtalker_top_p: _TopP | None = None


class Qwen3TTSSettings(ChunkSettings, kw_only=True):
    passage_characters: Annotated[int, Meta(ge=20, le=MAX_CHARACTERS)] | None = None


@dataclass(kw_only=True)
class SpeechPrompt(graph.Prompt):
    passages: list[Passage]
    # The most frames of all the passages together, if the client set that.
    max_frames: int | None
    sampling: graph.Sampling


class Qwen3TTS(graph.Model):
    default_weights = "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice"
    extra_files = (f"{CODEC_FOLDER}/*.safetensors",)
    output_modalities = ("audio",)
    tasks = ("speech",)
    options_type = Qwen3TTSOptions
    settings_type = Qwen3TTSSettings

    def declare(self) -> None:
        self.config = self.checkpoint.read("config.json", Config)
        self.defaults = self.checkpoint.read("generation_config.json", GenerationConfig)
        codec_file = self.checkpoint.read(f"{CODEC_FOLDER}/config.json", CodecFile)
        talker, codec = self.config.talker_config, codec_file.decoder_config
        written = talker.num_code_groups, talker.code_predictor_config.vocab_size
        if written != (codec.num_quantizers, codec.codebook_size):
            raise graph.StartupError(f"the codebooks in {CODEC_FOLDER} are not the talker's")
        self.codec_config, self.sample_rate = codec, codec_file.output_sample_rate
        names = sorted(talker.spk_id or ["designed"])
        self.voices = graph.Voices(names, "vivian" if "vivian" in names else names[0], _ALIASES)

        cache = graph.PagedCache(
            name="talker_kv",
            layers=talker.num_hidden_layers,
            kv_heads=talker.kv_heads,
            head_dim=talker.head_size,
            max_seq_len=talker.max_position_embeddings,
        )
        attention = graph.Attention(
            name="talker_attn",
            heads=talker.num_attention_heads,
            head_dim=talker.head_size,
            cache=cache,
        )
        state = graph.StateSlots(name="codec_state", shape=(codec.state_size,))
        load_talker = graph.lazy("mstar.model.qwen3_tts.talker:load_talker", self.config)
        self.Talker = talker_node(talker, load_talker, attention)
        load_codec = graph.lazy(
            "mstar.model.qwen3_tts.codec:load_codec", codec, self.settings.chunk_sizes
        )
        self.Codec = graph.Node("Codec", load_codec, [state], max_batch=32, max_cpu_batch=4)
        self.codec_chunk = self.Codec.walk("codec_chunk", gathers=True)

    def warm_up(self) -> None:
        self.tokenizer.encode_text("warm")

    @property
    def text_vocab_size(self) -> int:
        return self.config.talker_config.text_vocab_size

    def prepare(self, request: graph.GenerateRequest, options: Qwen3TTSOptions) -> SpeechPrompt:
        config, text = self.config, request.raw_prompt or request.text
        if not isinstance(text, str):
            raise graph.BadRequest("this model speaks text, not token ids")
        if len(text) > MAX_CHARACTERS:
            raise graph.BadRequest(
                f"the text has {len(text)} characters, and may have {MAX_CHARACTERS}"
            )
        if (instructions := options.instructions.strip()) and not config.takes_instructions:
            raise graph.BadRequest("the 0.6B checkpoint takes no instructions; the 1.7B ones do")
        voice = options.voice
        voice = self.voices.resolve(
            voice if voice in self.voices.names else voice and voice.lower()
        )
        start = opening(config, self.tokenizer, voice, options.language, instructions)
        size = self.settings.passage_characters or _PASSAGE_CHARACTERS[config.tts_model_type]
        passages = [
            lay_out(config, start, self.tokenizer.encode_text(piece), options.non_streaming_mode)
            for piece in graph.split_passages(graph.strip_markdown(text), size)
        ]
        if not text.strip():
            raise graph.BadRequest("the text is empty")
        for passage in passages:
            asked = options.max_output_tokens if len(passages) == 1 else None
            self.output_budget("talker_kv", passage.prefill_tokens, asked)
        return SpeechPrompt(
            prompt_tokens=sum(p.prefill_tokens + len(p.trailing) for p in passages),
            passages=passages,
            max_frames=options.max_output_tokens,
            sampling=self._sampling(options),
        )

    async def run(self, request: graph.Request, prompt: SpeechPrompt) -> None:
        if not prompt.passages:
            graph.output_silence(request, self.sample_rate)
            return
        # One slot serves all the passages in turn, so a request never waits on itself for one.
        state, settings, left = request.sequence("codec_state"), self.settings, prompt.max_frames
        async for number, passage in request.pace(prompt.passages):
            limit = left or self._most_frames(passage)
            frames = self._talk(request, number, passage, limit, prompt.sampling)
            chunks = frames.window(settings.chunk_frames, first=settings.first_chunk_frames)
            audio = self.codec_chunk.map(chunks, state)
            request.output("audio", audio, sample_rate=self.sample_rate)
            # Passages that share one limit must take turns.
            if left and number + 1 < len(prompt.passages):
                left -= len((await request.collect(frames)).items)
                if not left:
                    break

    def _talk(
        self,
        request: graph.Request,
        number: int,
        passage: Passage,
        limit: int,
        sampling: graph.Sampling,
    ) -> graph.Stream:
        # A sequence's name seeds its sampling.
        kv, frames = request.sequence("talker_kv", f"passage {number}"), request.stream("frames")
        first = [self.config.talker_config.codec_bos_id]
        text = [*passage.trailing, self.config.tts_pad_token_id]
        self.Talker.prefill(passage.opening + passage.body, kv)
        self.Talker.decode(first, kv, sampling=sampling, limit=limit, conditions=text, emit=frames)
        return frames

    def _most_frames(self, passage: Passage) -> int:
        plausible = _SPARE_FRAMES + _FRAMES_PER_TOKEN * passage.text_tokens
        return min(plausible, self.defaults.max_new_tokens)

    def _sampling(self, options: Qwen3TTSOptions) -> graph.Sampling:
        given = {
            name: value
            for name in GenerationConfig.__struct_fields__
            if (value := getattr(options, name, None)) is not None
        }
        chosen = msgspec.structs.replace(self.defaults, **given)

        def read(prefix: str, switch: str, **more: Any) -> graph.Sampling:
            names = [f"{prefix}{name}" for name in ("temperature", "top_k", "top_p")]
            temperature, top_k, top_p = (getattr(chosen, name) for name in names)
            if given.get(switch) is False and given.get(names[0]):
                raise graph.BadRequest(f"{names[0]} cannot be above 0 with {switch} off")
            samples = getattr(chosen, switch) or names[0] in given
            return graph.Sampling(
                temperature=temperature * samples, top_k=max(top_k, 0), top_p=top_p, **more
            )

        first = read("", "do_sample", repetition_penalty=chosen.repetition_penalty)
        residual, talker = read("subtalker_", "subtalker_dosample"), self.config.talker_config
        return talker_sampling(talker, first, residual, options.ignore_eos, MIN_FRAMES)
