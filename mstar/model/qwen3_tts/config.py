"""The configs of a Qwen3-TTS checkpoint."""

from typing import Annotated

from msgspec import Meta, Struct

from mstar.graph import StartupError
from mstar.model.common.codec.config import CodecConfig
from mstar.model.common.talker.config import TalkerConfig

CODEC_FOLDER = "speech_tokenizer"


class Config(Struct, kw_only=True):
    talker_config: TalkerConfig
    tts_model_type: str
    tts_model_size: str
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int

    def __post_init__(self) -> None:
        if self.tts_model_type not in ("custom_voice", "voice_design"):
            raise StartupError(
                f"this Qwen3-TTS checkpoint is of type {self.tts_model_type!r}; voice cloning is "
                "not supported, so use a CustomVoice or VoiceDesign checkpoint"
            )


class GenerationConfig(Struct, kw_only=True):
    do_sample: bool = True
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.05
    subtalker_dosample: bool = True
    subtalker_temperature: float = 0.9
    subtalker_top_k: int = 50
    subtalker_top_p: float = 1.0
    max_new_tokens: Annotated[int, Meta(ge=1)] = 2048


class CodecFile(Struct, kw_only=True):
    decoder_config: CodecConfig
    output_sample_rate: int = 24_000
