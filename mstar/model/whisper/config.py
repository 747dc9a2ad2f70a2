"""The parts of a Whisper checkpoint's config files that we use."""

from typing import Literal

from msgspec import Struct, field

from mstar.graph import Checkpoint, Ref, StartupError
from mstar.graph.transcription import language_code
from mstar.model.common.qwen_audio.config import LayerConfig

SAMPLE_RATE = 16_000
# One position of the encoder, and one step of the timestamp tokens.
POSITION_SECONDS = 0.02


class WhisperConfig(LayerConfig, kw_only=True):
    vocab_size: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    max_source_positions: int
    max_target_positions: int
    median_filter_width: int
    tie_word_embeddings: bool

    @property
    def window_seconds(self) -> float:
        return self.max_source_positions * POSITION_SECONDS


class GenerationConfig(Struct, kw_only=True):
    """English-only checkpoints list no languages or tasks.

    The vocabulary has text, then the end token and other controls, then timestamps.
    """

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    prev_sot_token_id: int | None = None
    lang_to_id: dict[str, int] = field(default_factory=dict)
    task_to_id: dict[str, int] = field(default_factory=dict)
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    max_initial_timestamp_index: int | None = None
    # The (layer, head) pairs whose cross-attention follows the speech.
    alignment_heads: list[tuple[int, int]] | None = None
    # A fine-tune's defaults. Older ones give them as (position, token) pairs.
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None

    def forced(self) -> tuple[str | None, str | None]:
        """The language's code and the task that `forced_decoder_ids` names."""
        ids = {token for _, token in self.forced_decoder_ids or ()}
        codes = (name[2:-2] for name, token in self.lang_to_id.items() if token in ids)
        tasks = (name for name, token in self.task_to_id.items() if token in ids)
        return next(codes, None), next(tasks, None)

    def opening(self, language: str | Ref, task: str, timed: bool) -> list[int | Ref]:
        """The tokens that tell the decoder what to do."""
        ids: list[int | Ref] = [self.decoder_start_token_id]
        if self.lang_to_id:
            token = self.lang_to_id[f"<|{language}|>"] if isinstance(language, str) else language
            ids += [token, self.task_to_id[task]]
        return ids if timed else [*ids, self.no_timestamps_token_id]

    def language_of(self, token: int) -> str:
        return next(name[2:-2] for name, known in self.lang_to_id.items() if known == token)

    @property
    def no_speech(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token_id + 1


class _ForcedIds(Struct):
    forced_decoder_ids: list[tuple[int, int | None]] | None = None


def read_generation(checkpoint: Checkpoint) -> GenerationConfig:
    tokens = checkpoint.generation(GenerationConfig)
    if tokens.forced_decoder_ids is None:
        tokens.forced_decoder_ids = checkpoint.read("config.json", _ForcedIds).forced_decoder_ids
    if tokens.language and tokens.lang_to_id:
        # It may be a token, a code or a name.
        named, tokens.language = tokens.language, language_code(tokens.language.strip("<|>"))
        if f"<|{tokens.language}|>" not in tokens.lang_to_id:
            raise StartupError(
                f"{checkpoint.folder / 'generation_config.json'} has the language {named!r}, "
                "which is not in its lang_to_id"
            )
    return tokens
