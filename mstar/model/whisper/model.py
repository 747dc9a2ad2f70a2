"""Speech in, text out. Any text in the request is a hint at spelling and style."""

import math
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from mstar import graph
from mstar.graph.transcription import language_code
from mstar.media.recording import Recording, ready_clip
from mstar.model.whisper.attempt import SpeechPrompt, WhisperOptions
from mstar.model.whisper.config import SAMPLE_RATE, WhisperConfig, read_generation
from mstar.model.whisper.transcriber import Transcriber


class Whisper(graph.Recogniser):
    default_weights = "openai/whisper-small"
    tasks = ("transcription", "translation", "chat")
    timestamps = ("segment", "word")
    options_type = WhisperOptions

    def declare(self) -> None:
        config = self.config = self.checkpoint.config(WhisperConfig)
        graph.check_log_mel(self.checkpoint)
        self.tokens = read_generation(self.checkpoint)
        self.audio_encoder = graph.Node(
            "audio_encoder",
            graph.lazy("mstar.model.whisper.network:load_encoder", config),
            [config.attention()],
            max_batch=16,
            max_cpu_batch=2,
            parallel=("tp",),
        )
        self.encode = self.audio_encoder.walk("prefill")

        heads = config.decoder_attention_heads
        head_dim = config.d_model // heads
        shape: dict[str, Any] = {
            "layers": config.decoder_layers,
            "kv_heads": heads,
            "head_dim": head_dim,
        }
        own = graph.PagedCache(name="kv_cache", max_seq_len=config.max_target_positions, **shape)
        cross = graph.ContextCache(
            name="cross_kv_cache", max_seq_len=config.max_source_positions, **shape
        )
        self.decoder = graph.TokenNode(
            "decoder",
            graph.lazy("mstar.model.whisper.network:load_decoder", config, self.tokens),
            [own.attention("attn", heads), cross.attention("cross_attn", heads)],
            vocab_size=config.vocab_size,
            masks=self._masks(),
            max_batch=16,
            parallel=("tp",),
        )
        self.write_context = self.decoder.walk("prefill", forward="write_context")
        self.align = self.decoder.walk("prefill", forward="align")

    @cached_property
    def tokenizer(self) -> graph.Tokenizer:
        """Checkpoints list timestamps as ordinary tokens, which would show in the text."""
        tokenizer = graph.Tokenizer(self.checkpoint, vocab_size=self.config.vocab_size)
        added = tokenizer.backend.get_added_tokens_decoder()
        times = [t.content for number, t in added.items() if number >= self.tokens.first_timestamp]
        tokenizer.backend.add_special_tokens(times)
        return tokenizer

    def prepares_quickly(self, request: graph.GenerateRequest) -> bool:
        seconds = self.config.window_seconds
        ready = all(ready_clip(media, SAMPLE_RATE, seconds) for media in request.media)
        return ready and self.is_brief(request)

    def prepare(self, request: graph.GenerateRequest, options: WhisperOptions) -> SpeechPrompt:
        media, config = self.recording_of(request, options), self.config
        language, task = self._language_and_task(options)
        hint = self._hint(str(request.raw_prompt or request.text))
        window = config.window_seconds
        recording = Recording(media, SAMPLE_RATE, window, self.settings.max_audio_seconds)
        windows = math.ceil(recording.duration / window) if recording.is_long else 1
        self.check_segments("encoder_attn", [config.max_source_positions] * windows)
        # Timestamps show what a window left out, so long recordings always have them.
        timed = bool(options.timestamps) or recording.is_long
        if timed and options.stop_token_ids:
            raise graph.BadRequest(
                f"stop_token_ids cannot go with timestamps or audio over {window:g} s"
            )
        length = len(hint) + 1 + 2 * bool(self.tokens.lang_to_id) + (not timed)
        asked = None if recording.is_long else options.max_output_tokens
        sampling = self.sampling(options)
        if "segment" in options.timestamps:
            sampling = replace(sampling, logprobs=options.logprobs or 0)
        return SpeechPrompt(
            prompt_tokens=length,
            recording=recording,
            options=options,
            sampling=sampling,
            hint=hint,
            language=language,
            task=task,
            timed=timed,
            room=self.output_budget("kv_cache", length, asked),
        )

    async def run(self, request: graph.Request, prompt: SpeechPrompt) -> None:
        transcribe = Transcriber(self, request, prompt).transcribe
        limited = prompt.options.max_output_tokens is not None
        windows, duration = prompt.recording.windows(), prompt.recording.duration
        await self.output_windows(request, windows, transcribe, limited=limited, duration=duration)

    def _masks(self) -> dict[str, set[int]]:
        tokens, everything = self.tokens, set(range(self.config.vocab_size))
        times = range(tokens.first_timestamp, self.config.vocab_size)
        latest = tokens.max_initial_timestamp_index
        suppressed = set(tokens.suppress_tokens or ())
        return {
            "no speech": everything - {tokens.no_speech},
            "language": everything - set(tokens.lang_to_id.values()),
            "first text": {*suppressed, *times, *(tokens.begin_suppress_tokens or ())},
            "text": {*suppressed, *times},
            "first timestamp": everything - set(times if latest is None else times[: latest + 1]),
            "timed": {*suppressed, tokens.no_timestamps_token_id},
        }

    def _hint(self, text: str) -> list[int]:
        if not text.strip():
            return []
        if self.tokens.prev_sot_token_id is None:
            raise graph.BadRequest("this checkpoint takes no text prompt")
        most = self.config.max_target_positions // 2 - 1
        return [self.tokens.prev_sot_token_id, *self.last_tokens(f" {text.strip()}", most)]

    def check_language(self, language: str) -> None:
        self._language_and_task(WhisperOptions(language=language))

    def _language_and_task(self, options: WhisperOptions) -> tuple[str | None, str]:
        """As in transformers, forced tokens count only if nothing names a language or a task."""
        tokens, code = self.tokens, options.language and language_code(options.language)
        if not tokens.lang_to_id:
            if (options.language and code != "en") or options.task == "translate":
                raise graph.BadRequest("this checkpoint only transcribes English")
            return "en", "transcribe"
        if options.language and f"<|{code}|>" not in tokens.lang_to_id:
            raise graph.BadRequest(
                f"language {options.language[:40]!r} is not a code that this model knows, "
                "such as 'en' or 'fr'"
            )
        language = code or tokens.language
        task: str | None = options.task or tokens.task
        if not (language or task):
            language, task = tokens.forced()
        return language, task or "transcribe"


class WhisperLarge(Whisper):
    default_weights = "openai/whisper-large-v3"


class WhisperLargeV3Turbo(Whisper):
    default_weights = "openai/whisper-large-v3-turbo"
