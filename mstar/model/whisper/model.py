"""Speech in, text out. Any text in the request is a hint at spelling and style."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from mstar.graph import (
    Attention,
    BadRequest,
    Checkpoint,
    ContextCache,
    GenerateRequest,
    Node,
    PagedCache,
    Ref,
    Request,
    Sampling,
    TextModel,
    TextOptions,
    TextPrompt,
    TokenNode,
)
from mstar.media import decode_audio
from mstar.model.whisper.config import SAMPLE_RATE, SpecialTokens, WhisperConfig, write_configs


class WhisperOptions(TextOptions, kw_only=True):
    # An ISO 639-1 code. None detects the language.
    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"


@dataclass(kw_only=True)
class SpeechPrompt(TextPrompt):
    samples: np.ndarray
    # Where in `ids` the detected language goes, when the client named none.
    language_at: int | None


class Whisper(TextModel):
    default_weights = "openai/whisper-small"
    input_modalities = ("audio", "text")
    tasks = ("transcription", "chat")
    options_type = WhisperOptions

    @classmethod
    def write_configs(cls, checkpoint: Checkpoint, tiny: bool) -> None:
        write_configs(checkpoint, tiny)

    def declare(self) -> None:
        config = self.config = self.checkpoint.read("config.json", WhisperConfig)
        self.tokens = self.checkpoint.read("generation_config.json", SpecialTokens)
        heads = config.encoder_attention_heads
        encoder_attn = Attention(name="encoder_attn", heads=heads, head_dim=config.d_model // heads)
        self.audio_encoder = Node(
            "audio_encoder",
            self._build_encoder,
            [encoder_attn],
            max_batch=16,
            max_cpu_batch=2,
            parallel=("tp",),
        )
        self.encode = self.audio_encoder.walk("prefill")

        heads = config.decoder_attention_heads
        head_dim = config.d_model // heads
        shape = {"layers": config.decoder_layers, "kv_heads": heads, "head_dim": head_dim}
        own = PagedCache(name="kv_cache", max_seq_len=config.max_target_positions, **shape)
        cross = ContextCache(
            name="cross_kv_cache", max_seq_len=config.max_source_positions, **shape
        )
        self.decoder = TokenNode(
            "decoder",
            self._build_decoder,
            [
                Attention(name="attn", heads=heads, head_dim=head_dim, cache=own),
                Attention(name="cross_attn", heads=heads, head_dim=head_dim, cache=cross),
            ],
            vocab_size=config.vocab_size,
            masks=self._masks(),
            max_batch=16,
            parallel=("tp",),
        )
        self.write_context = self.decoder.walk("prefill", forward="write_context")

    def prepare(self, request: GenerateRequest, options: WhisperOptions) -> SpeechPrompt:
        if len(request.media) != 1:
            raise BadRequest(f"this model takes one recording, not {len(request.media)}")
        if isinstance(request.raw_prompt, list):
            raise BadRequest("this model takes its prompt as text, not as token ids")
        self.check_segments("encoder_attn", [self.config.max_source_positions])
        ids = [*self._hint(request.raw_prompt or request.text), self.tokens.decoder_start_token_id]
        detects = options.language is None and bool(self.tokens.lang_to_id)
        language_at = len(ids) if detects else None
        ids += [*self._language_and_task(options), self.tokens.no_timestamps_token_id]
        length = len(ids) + detects
        max_seconds = self.config.window_samples / SAMPLE_RATE
        return SpeechPrompt(
            ids=ids,
            language_at=language_at,
            prompt_tokens=length,
            max_tokens=self.output_budget("kv_cache", length, options.max_output_tokens),
            sampling=self.sampling(options),
            samples=decode_audio(request.media[0], SAMPLE_RATE, max_seconds),
        )

    async def run(self, request: Request, prompt: SpeechPrompt) -> None:
        context, kv = request.sequence("cross_kv_cache"), request.sequence("kv_cache")
        audio = self.encode(samples=prompt.samples)
        self.write_context(context.segment(self.config.max_source_positions), audio=audio)
        ids: list[int | Ref] = [*prompt.ids]
        if prompt.language_at is not None:
            start, scratch = [self.tokens.decoder_start_token_id], kv.segment(commit=False)
            language = self.decoder.prefill(
                start, scratch, context, sampling=Sampling(mask="language")
            )
            ids.insert(prompt.language_at, language)
        tokens = request.stream("new_token")
        opening, rest = (replace(prompt.sampling, mask=mask) for mask in ("opening", "text"))
        first = self.decoder.prefill(ids, kv, context, sampling=opening, emit=tokens)
        limit = prompt.max_tokens - 1
        self.decoder.decode.loop(first, kv, context, sampling=rest, limit=limit, emit=tokens)
        request.output("text", tokens)

    def _masks(self) -> dict[str, set[int]]:
        suppressed = set(self.tokens.suppress_tokens or ())
        return {
            "language": set(range(self.config.vocab_size)) - set(self.tokens.lang_to_id.values()),
            "opening": suppressed | set(self.tokens.begin_suppress_tokens or ()),
            "text": suppressed,
        }

    def _hint(self, text: str) -> list[int]:
        if not text.strip():
            return []
        if self.tokens.prev_sot_token_id is None:
            raise BadRequest("this checkpoint takes no text prompt")
        most = self.config.max_target_positions // 2 - 1
        ids = self.tokenizer.encode(f" {text.strip()}", limit=most)
        if len(ids) > most:
            raise BadRequest(f"the prompt has {len(ids)} tokens, and may have {most}")
        return [self.tokens.prev_sot_token_id, *ids]

    def _language_and_task(self, options: WhisperOptions) -> list[int]:
        languages = self.tokens.lang_to_id
        if not languages:
            if options.language not in (None, "en") or options.task != "transcribe":
                raise BadRequest("this checkpoint only transcribes English")
            return []
        task = self.tokens.task_to_id[options.task]
        if options.language is None:
            return [task]
        # Browsers and phones send tags such as "en-US".
        token = f"<|{options.language.lower().replace('_', '-').partition('-')[0]}|>"
        if token not in languages:
            raise BadRequest(
                f"language {options.language[:40]!r} is not a code such as 'en' or 'fr'"
            )
        return [languages[token], task]

    def _build_encoder(self, weights: Any) -> Any:
        from mstar.model.whisper.network import load_encoder

        return load_encoder(self.config, weights)

    def _build_decoder(self, weights: Any) -> Any:
        from mstar.model.whisper.network import load_decoder

        return load_decoder(self.config, weights)
