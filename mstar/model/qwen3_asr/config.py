"""A Qwen3-ASR checkpoint's config, in the makers' layout or in that of transformers."""

from msgspec import Struct

from mstar.graph import Checkpoint, StartupError, check_log_mel
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.qwen_audio.config import EncoderConfig


class Qwen3ASRConfig(Struct, kw_only=True):
    audio_config: EncoderConfig
    text_config: DecoderConfig
    audio_token_id: int
    # The makers nest their config, and name their weights, under "thinker".
    makers_layout: bool = False
    tie_word_embeddings: bool

    def __post_init__(self) -> None:
        self.text_config.tie_word_embeddings = self.tie_word_embeddings


def read_config(checkpoint: Checkpoint) -> Qwen3ASRConfig:
    outer = checkpoint.read("config.json", dict)
    given = outer.get("thinker_config", outer)
    if "classify_num" in given or "TokenClassification" in str(outer.get("architectures")):
        raise StartupError(f"{checkpoint.folder} is a forced aligner, which cannot transcribe")
    check_log_mel(checkpoint)
    if given is not outer:
        # Their M-RoPE has the same position on every axis here, which makes it plain RoPE.
        text = (given.get("text_config") or {}) | {"model_type": "qwen3"}
        given = {
            "model_type": "qwen3_asr",
            "audio_token_id": given.get("audio_token_id", 151676),
            "makers_layout": True,
            "text_config": text,
            "audio_config": (given.get("audio_config") or {}) | {"model_type": "qwen3_asr_encoder"},
            "tie_word_embeddings": text.get("tie_word_embeddings", False),
        }
    return checkpoint.config(Qwen3ASRConfig, content=given)
