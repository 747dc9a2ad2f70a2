"""A call is four loops, each fed by the one before: hear, answer, speak, and make the sound."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from mstar import graph
from mstar.graph.options import OutputLength, RepetitionPenalty, Temperature, TopK, TopP
from mstar.model.nemotron_duplex.config import (
    FRAME_SAMPLES,
    FRAME_SECONDS,
    INPUT_RATE,
    TEXT_FOLDER,
    Config,
    Flags,
    LLMConfig,
)
from mstar.model.nemotron_duplex.framing import Spans
from mstar.model.nemotron_duplex.vocabulary import Vocabulary

MAX_PROMPT_TOKENS = 4096
# A long prompt is read in pieces, between which the calls under way keep their clock.
_PROMPT_PIECE = 128


class DuplexOptions(graph.Options, kw_only=True):
    voice: str | None = None
    # In frames, each of which has one token.
    max_output_tokens: OutputLength | None = None
    # None is 1 beside a top_k or top_p, and otherwise 0.
    temperature: Temperature | None = None
    top_k: TopK = 0
    top_p: TopP = 1.0
    repetition_penalty: RepetitionPenalty = 1.0
    hush_between_turns: bool = False


class DuplexSettings(Struct, kw_only=True):
    max_session_s: Annotated[float, Meta(ge=FRAME_SECONDS, le=86_400)] = 120


@dataclass(kw_only=True)
class CallPrompt(graph.Prompt):
    ids: list[int]
    max_frames: int
    sampling: graph.Sampling
    hush: bool


class NemotronDuplex(graph.Model):
    default_weights = "nvidia/NVIDIA-NemotronLabs-VoiceChat-11B"
    companions: ClassVar = {TEXT_FOLDER: "nvidia/NVIDIA-Nemotron-Nano-9B-v2"}
    input_modalities = ("audio", "text")
    output_modalities = ("text", "audio")
    tasks = ("chat",)
    client_streams = ("audio_in",)
    former_resources = ("text_state", "talker_state")
    options_type = DuplexOptions
    settings_type = DuplexSettings

    def declare(self) -> None:
        config = self.config = self.checkpoint.read("config.json", Config)
        text = self.checkpoint.part(TEXT_FOLDER)
        self.llm_config = text.read_optional("config.json", LLMConfig)
        self.voices = graph.Voices([config.voice], config.voice)
        self.sample_rate = config.sample_rate
        frames = math.ceil(round(self.settings.max_session_s * INPUT_RATE) / FRAME_SAMPLES)
        # Within its window the talker's sliding attention is the plain attention that it runs on.
        most = config.speaker.tts_config.backbone_config.sliding_window - config.voice_frames
        if frames > most:
            raise graph.ConfigError(
                f"model_kwargs.max_session_s may be at most {most * FRAME_SECONDS:g}, "
                "which is as far as the talker's attention reaches"
            )
        self.stream_limits["audio_in"] = frames
        # The spare frame leaves it to the stream's limit to end a call that goes on too long.
        self._max_frames = frames + 1
        self._declare_listener()
        self._declare_speaker()

    def _declare_listener(self) -> None:
        encoder, llm = self.config.listener.perception.encoder, self.llm_config
        layers, heads, width = encoder.n_layers, encoder.n_heads, encoder.d_model
        recent = [
            graph.StateSlots(
                name="encoder_kv", shape=(layers, 2, heads, encoder.window, width // heads)
            ),
            graph.StateSlots(
                name="encoder_state", shape=(layers, encoder.conv_kernel_size - 1, width)
            ),
        ]
        cache = graph.PagedCache(
            name="kv_cache",
            layers=llm.hybrid_override_pattern.count("*"),
            kv_heads=llm.num_key_value_heads,
            head_dim=llm.head_dim,
            max_seq_len=MAX_PROMPT_TOKENS + self._max_frames,
        )
        memory: list[Any] = [
            cache.attention("attn", llm.num_attention_heads),
            graph.RecurrentState(name="recurrent_state", shape=llm.state_shape),
        ]
        conformer = graph.lazy("mstar.model.nemotron_duplex.encoder:load_encoder", self.config, llm)
        self.conformer_encoder = graph.Node("conformer_encoder", conformer, recent)
        nano = graph.lazy(
            "mstar.model.nemotron_duplex.llm:load_llm", llm, self.config, lambda: self.vocabulary
        )
        self.nano_llm = graph.FrameNode(
            "nano_llm",
            nano,
            memory,
            codes=2,
            vocab_size=llm.vocab_size,
            prefill="prefill_text",
            feed_width=llm.hidden_size,
            max_prefill_tokens=_PROMPT_PIECE,
        )
        self.encode = self.conformer_encoder.walk("encode")
        self.transcribe = self.nano_llm.walk("decode", "transcribe")

    def _declare_speaker(self) -> None:
        talker, codec = self.config.speaker.tts_config, self.config.speaker.codec_config
        backbone, head_dim = talker.backbone_config, talker.backbone_config.padded_head_dim
        # Twice the heads: those of the stream conditioned on the text, and of the one that is not.
        cache = graph.PagedCache(
            name="talker_kv",
            layers=backbone.num_hidden_layers,
            kv_heads=2 * backbone.num_key_value_heads,
            head_dim=head_dim,
            max_seq_len=self.config.voice_frames + self._max_frames,
        )
        tails = graph.StateSlots(name="codec_state", shape=(codec.state_size,))
        eartts = graph.lazy(
            "mstar.model.nemotron_duplex.talker:load_talker", self.config, lambda: self.vocabulary
        )
        self.eartts_talker = graph.FrameNode(
            "eartts_talker",
            eartts,
            [cache.attention("talker_attn", 2 * backbone.num_attention_heads)],
            codes=talker.num_quantizers + 1,
            vocab_size=talker.mog_head_config.num_predictions,
            prefill="talker_decode",
            decode="talker_decode",
            max_prefill_tokens=_PROMPT_PIECE,
        )
        decoder = graph.lazy("mstar.model.nemotron_duplex.codec:load_codec", codec)
        self.audio_codec = graph.Node("audio_codec", decoder, [tails])
        self.codec_chunk = self.audio_codec.walk("codec_chunk")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        lent = self.checkpoint.part(TEXT_FOLDER)
        folder = lent if lent.has("tokenizer.json") else self.checkpoint
        return Vocabulary(folder, self.config.listener, self.llm_config.vocab_size)

    def warm_up(self) -> None:
        self._prompt_ids("warm")

    def prepare(self, request: graph.GenerateRequest, options: DuplexOptions) -> CallPrompt:
        self.voices.resolve(options.voice)
        if options.hush_between_turns and "audio" not in (request.output_modalities or ()):
            raise graph.BadRequest("hush_between_turns needs audio among the outputs")
        if any(message.role not in ("system", "user") for message in request.messages):
            raise graph.BadRequest("a call starts afresh, from instructions and the user's audio")
        ids = self._prompt_ids(request.raw_prompt or request.text)
        self.output_budget("kv_cache", len(ids), None)
        self.output_budget("talker_kv", self.config.voice_frames, None)
        truncates = options.top_k > 0 or options.top_p < 1
        temperature = float(truncates) if options.temperature is None else options.temperature
        return CallPrompt(
            prompt_tokens=len(ids),
            ids=ids,
            max_frames=min(options.max_output_tokens or self._max_frames, self._max_frames),
            sampling=graph.Sampling(
                temperature=temperature,
                top_k=max(options.top_k, 0),
                top_p=options.top_p,
                repetition_penalty=options.repetition_penalty,
            ),
            hush=options.hush_between_turns,
        )

    def open_input(self, stream: str) -> Spans:
        return Spans(self.settings.max_session_s)

    async def run(self, request: graph.Request, prompt: CallPrompt) -> None:
        sequence, limit = request.sequence, prompt.max_frames
        sound = request.client_stream("audio_in")
        heard = self.encode.map(sound, sequence("encoder_kv"), sequence("encoder_state"))

        state, pad = (sequence("kv_cache"), sequence("recurrent_state")), self.vocabulary.pad
        if prompt.ids:
            self.nano_llm.prefill([(pad, pad, token) for token in prompt.ids], *state)
        tokens = request.stream("tokens")
        self.nano_llm.decode(
            [pad, pad], *state, sampling=prompt.sampling, limit=limit, feed=heard, emit=tokens
        )
        if "text" in request.output_modalities:
            request.output("text", self.transcribe.map(tokens))
        if "audio" in request.output_modalities:
            codes = self._talk(request, prompt, tokens)
            speech = self.codec_chunk.map(codes, sequence("codec_state"))
            request.output("audio", speech, sample_rate=self.sample_rate)

    def _talk(self, request: graph.Request, prompt: CallPrompt, text: graph.Stream) -> graph.Stream:
        talker = self.eartts_talker
        kv, codes = request.sequence("talker_kv"), request.stream("codes")
        voice = range(self.config.voice_frames)
        talker.prefill([[self.llm_config.vocab_size + frame] for frame in voice], kv)
        # The first step reads no sound, and not even silence.
        first = [graph.NO_TOKEN] * (talker.codes - 1) + [Flags.HUSHES * prompt.hush]
        kept = self.config.speaker.inference_top_p_or_k
        top_k, top_p = (kept, 1.0) if isinstance(kept, int) else (0, kept)
        sampling = graph.Sampling(temperature=1.0, top_k=top_k, top_p=top_p)
        talker.decode(first, kv, sampling=sampling, limit=prompt.max_frames, feed=text, emit=codes)
        return codes

    def _prompt_ids(self, text: str | list[int]) -> list[int]:
        if not isinstance(text, str):
            raise graph.BadRequest("the instructions must be text, not token ids")
        if not text.strip():
            return []
        words = self.tokenizer.encode(self.tokenizer.escape(text), limit=MAX_PROMPT_TOKENS)
        ids = [self.vocabulary.start, *words, self.vocabulary.end]
        if len(ids) > MAX_PROMPT_TOKENS:
            raise graph.BadRequest(
                f"the instructions have {len(ids)} tokens, and may have {MAX_PROMPT_TOKENS}"
            )
        return ids
