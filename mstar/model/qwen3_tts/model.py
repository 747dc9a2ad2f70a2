"""Text in, speech out: each passage is a prefill and a loop whose frames stream to the codec."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from mstar import graph
from mstar.graph.options import OutputLength, RepetitionPenalty, Temperature, TopK, TopP
from mstar.model.common.speech import MAX_CHARACTERS, SpeechPrompt, prepare_passages
from mstar.model.common.talker.model import (
    ChunkSettings,
    TalkerModel,
    TalkerPassage,
    plausible_frames,
)
from mstar.model.qwen3_tts.config import CODEC_FOLDER, CodecFile, Config, GenerationConfig
from mstar.model.qwen3_tts.prompt import opening

# Passages are this long at most. A designed voice differs with each, so there they are longer.
_PASSAGE_CHARACTERS = {"custom_voice": 400, "voice_design": 1500}
MIN_FRAMES = 2
_ALIASES = {
    "alloy": "vivian", "ash": "aiden", "ballad": "ryan", "cedar": "ryan", "coral": "serena",
    "echo": "aiden", "fable": "ryan", "marin": "serena", "nova": "vivian", "onyx": "uncle_fu",
    "sage": "sohee", "shimmer": "ono_anna", "verse": "aiden",
}  # fmt: skip


class Qwen3TTSOptions(graph.Options, kw_only=True):
    """Those left as None take the checkpoint's defaults. The subtalker is the code predictor."""

    voice: str | None = None
    language: str = "auto"
    instructions: Annotated[str, Meta(max_length=2000)] = ""
    non_streaming_mode: bool = True
    max_output_tokens: OutputLength | None = None
    ignore_eos: bool = False
    do_sample: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    repetition_penalty: RepetitionPenalty | None = None
    subtalker_dosample: bool | None = None
    subtalker_temperature: Temperature | None = None
    subtalker_top_k: TopK | None = None
    subtalker_top_p: TopP | None = None


class Qwen3TTSSettings(ChunkSettings, kw_only=True):
    passage_characters: Annotated[int, Meta(ge=20, le=MAX_CHARACTERS)] | None = None


class Qwen3TTS(TalkerModel):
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
        talker.check_codebooks(codec, CODEC_FOLDER)
        self.codec_config, self.sample_rate = codec, codec_file.output_sample_rate
        names = sorted(talker.spk_id or ["designed"])
        self.voices = graph.Voices(names, "vivian" if "vivian" in names else names[0], _ALIASES)

        state = graph.StateSlots(name="codec_state", shape=(codec.state_size,))
        load_talker = graph.lazy("mstar.model.qwen3_tts.network:load_talker", self.config)
        self.declare_talker(talker, load_talker, parallel=("tp",))
        load_codec = graph.lazy(
            "mstar.model.qwen3_tts.network:load_codec", codec, self.settings.chunk_sizes
        )
        self.Codec = graph.Node("Codec", load_codec, [state], max_batch=32, max_cpu_batch=4)
        self.codec_chunk = self.Codec.walk("codec_chunk", gathers=True)

    @property
    def text_vocab_size(self) -> int:
        return self.config.talker_config.text_vocab_size

    def follows_hint(self, option: str, value: str) -> bool:
        is_too_small = option == "instructions" and self.config.tts_model_size == "0b6"
        return not is_too_small and super().follows_hint(option, value)

    def prepare(self, request: graph.GenerateRequest, options: Qwen3TTSOptions) -> SpeechPrompt:
        config, voice = self.config, self.resolve_voice(options.voice)
        instructions = options.instructions.strip()
        if instructions and not self.follows_hint("instructions", instructions):
            raise graph.BadRequest("the 0.6B checkpoint takes no instructions; the 1.7B ones do")
        start = opening(config, self.tokenizer, voice, options.language, instructions)
        sampling, padding = self._sampling(options), config.talker_config.codec_pad_id

        def read(piece: str, asked: int | None) -> TalkerPassage:
            text = [*self.tokenizer.encode_text(piece), config.tts_eos_token_id]
            # The talker reads all the text before it speaks, or else one token with each frame.
            ahead = text if options.non_streaming_mode else []
            self.output_budget("talker_kv", len(start) + len(ahead), asked)
            return TalkerPassage(
                prompt_tokens=len(start) + len(text),
                prefill=start + [(padding, token) for token in ahead],
                text=[*text[len(ahead) :], config.tts_pad_token_id],
                sampling=sampling,
                limit=min(plausible_frames(len(text) - 1), self.defaults.max_new_tokens),
            )

        size = self.settings.passage_characters or _PASSAGE_CHARACTERS[config.tts_model_type]
        text = request.raw_prompt or request.text
        return prepare_passages(text, size, options.max_output_tokens, read)

    async def run(self, request: graph.Request, prompt: SpeechPrompt) -> None:
        await self.read_aloud(request, prompt)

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
        residual = read("subtalker_", "subtalker_dosample")
        return self.talker_sampling(first, residual, options.ignore_eos, MIN_FRAMES)
