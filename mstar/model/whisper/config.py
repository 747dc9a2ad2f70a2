"""The parts of a Whisper checkpoint's config files that we use."""

from msgspec import Struct, field

from mstar.graph import Checkpoint, write_toy_tokenizer

SAMPLE_RATE = 16_000
HOP = 160


class WhisperConfig(Struct, kw_only=True):
    vocab_size: int = 51865
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    num_mel_bins: int = 80
    max_source_positions: int = 1500
    max_target_positions: int = 448
    activation_function: str = "gelu"
    model_type: str = "whisper"

    @property
    def window_samples(self) -> int:
        return self.max_source_positions * 2 * HOP


class SpecialTokens(Struct, kw_only=True):
    """From generation_config.json. English-only checkpoints list no languages or tasks."""

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    prev_sot_token_id: int | None = None
    lang_to_id: dict[str, int] = field(default_factory=dict)
    task_to_id: dict[str, int] = field(default_factory=dict)
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None


def write_configs(checkpoint: Checkpoint, tiny: bool) -> None:
    """The published sizes are those of whisper-small."""
    width, layers, vocab_size = (128, 2, 512) if tiny else (768, 12, 51865)
    config = WhisperConfig(
        vocab_size=vocab_size,
        d_model=width,
        encoder_layers=layers,
        encoder_attention_heads=width // 64,
        encoder_ffn_dim=4 * width,
        decoder_layers=layers,
        decoder_attention_heads=width // 64,
        decoder_ffn_dim=4 * width,
    )
    names = [
        "startoftranscript",
        "en",
        "fr",
        "translate",
        "transcribe",
        "startofprev",
        "notimestamps",
        "endoftext",
    ]
    ids = {name: vocab_size - len(names) + index for index, name in enumerate(names)}
    tokens = SpecialTokens(
        decoder_start_token_id=ids["startoftranscript"],
        eos_token_id=ids["endoftext"],
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "fr")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
    )
    checkpoint.write("config.json", config)
    checkpoint.write("generation_config.json", tokens)
    write_toy_tokenizer(checkpoint, vocab_size, [f"<|{name}|>" for name in names])
