"""The sizes and the special codes of a talker and its code predictor."""

from typing import Annotated, ClassVar

from msgspec import Meta

from mstar.graph import StartupError
from mstar.model.common.codec.config import CodecConfig
from mstar.model.common.decoder.config import DecoderConfig


class PredictorConfig(DecoderConfig, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_tts_talker_code_predictor",)

    model_type: str = "qwen3_tts_talker_code_predictor"


class TalkerConfig(DecoderConfig, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_tts_talker",)

    model_type: str = "qwen3_tts_talker"
    max_position_embeddings: int = 32768
    code_predictor_config: PredictorConfig
    num_code_groups: Annotated[int, Meta(ge=2)]
    text_vocab_size: int
    text_hidden_size: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int]
    spk_id: dict[str, int] | None = None
    # Per voice, the language that it speaks in place of Chinese, or False.
    spk_is_dialect: dict[str, str | bool] | None = None

    def check_codebooks(self, codec: CodecConfig, source: str) -> None:
        written = self.num_code_groups, self.code_predictor_config.vocab_size
        if written != (codec.num_quantizers, codec.codebook_size):
            raise StartupError(f"the codebooks in {source} are not the talker's")
