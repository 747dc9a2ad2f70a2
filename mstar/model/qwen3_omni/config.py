"""A Qwen3-Omni checkpoint's config, as the configs of the shared networks that are its parts."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from mstar.graph import Checkpoint, StartupError, check_log_mel
from mstar.model.common.codec.config import CodecConfig
from mstar.model.common.moe.config import SparseConfig
from mstar.model.common.qwen_audio.config import EncoderConfig
from mstar.model.common.qwen_vision.config import VisionConfig
from mstar.model.common.talker import config as tts

SAMPLE_RATE = 24_000
# What transformers assumes where a config is silent.
_ROPE = {"mrope_section": [24, 20, 20]}
_NOT_OURS = "Qwen3-Omni-30B-A3B-Instruct has one; the Thinking and Captioner checkpoints do not"


class ThinkerConfig(Struct, kw_only=True):
    text_config: SparseConfig
    audio_config: EncoderConfig
    vision_config: VisionConfig
    audio_token_id: int
    image_token_id: int
    video_token_id: int
    audio_start_token_id: int
    audio_end_token_id: int = 151670
    position_id_per_seconds: float

    @property
    def taps(self) -> int:
        return len(self.vision_config.deepstack_visual_indexes)

    @property
    def spare_layers(self) -> int:
        """How many layers of keys and values it takes to hold one hidden state."""
        text = self.text_config
        return -(-text.hidden_size // (2 * text.kv_heads * text.head_size))


class TalkerConfig(tts.TalkerConfig, kw_only=True):
    """The checkpoint's `talker_config` and its `text_config` in one."""

    accept_hidden_layer: int
    speaker_id: Annotated[dict[str, int], Meta(min_length=1)]
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    num_experts: int
    num_experts_per_tok: int
    norm_topk_prob: bool
    # It has no tags for languages.
    codec_think_id: int = 0
    codec_language_id: dict[str, int] = field(default_factory=dict)


class Config(Struct, kw_only=True):
    thinker_config: ThinkerConfig
    talker_config: TalkerConfig
    code2wav_config: CodecConfig
    im_start_token_id: int
    im_end_token_id: int
    user_token_id: int
    assistant_token_id: int
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int

    def __post_init__(self) -> None:
        talker, text = self.talker_config, self.thinker_config.text_config
        if not 0 < talker.accept_hidden_layer < text.num_hidden_layers:
            raise StartupError("accept_hidden_layer must lie between two of the Thinker's layers")
        talker.check_codebooks(self.code2wav_config, "code2wav_config")


class TalkerDefaults(Struct, kw_only=True):
    """The Talker's part of generation_config.json."""

    talker_temperature: float = 0.9
    talker_top_k: int = 50
    talker_top_p: float = 1.0
    talker_repetition_penalty: float = 1.05
    talker_max_new_tokens: Annotated[int, Meta(ge=1)] = 4096


def read_config(checkpoint: Checkpoint) -> Config:
    stated, path = checkpoint.read("config.json", dict), checkpoint.folder / "config.json"
    if not (stated.get("enable_audio_output", True) and stated.get("talker_config")):
        raise StartupError(f"{checkpoint.folder} has no Talker. {_NOT_OURS}")
    check_log_mel(checkpoint)
    given = checkpoint.config(dict, content=stated)
    try:
        return checkpoint.convert("config.json", given | _reshaped(given), Config)
    except KeyError as error:
        raise StartupError(f"cannot use {path}: it lacks {error}") from None
    except TypeError as error:
        raise StartupError(f"cannot use {path}: {error}") from None


def _reshaped(given: dict[str, Any]) -> dict[str, Any]:
    thinker, talker, codec = (given[f"{part}_config"] for part in ("thinker", "talker", "code2wav"))
    text = _decoder(thinker["text_config"], "qwen3_moe")
    text["tie_word_embeddings"] = thinker["tie_word_embeddings"]
    voice = _decoder(talker["text_config"], tts.TalkerConfig.model_types[0])
    predictor = talker["code_predictor_config"] | {"model_type": tts.PredictorConfig.model_types[0]}
    borrowed = {
        "num_experts": voice.get("num_local_experts") or voice["num_experts"],
        "code_predictor_config": predictor,
        "text_vocab_size": text["vocab_size"],
        "text_hidden_size": text["hidden_size"],
    }
    implied = {
        # There is no convolution before its transformer, and no projection around it.
        "codebook_dim": 0,
        "latent_dim": codec["hidden_size"],
        "head_dim": codec.get("head_dim") or codec["hidden_size"] // codec["num_attention_heads"],
    }
    return {
        "thinker_config": thinker | {"text_config": text},
        "talker_config": talker | voice | borrowed,
        "code2wav_config": codec | (codec.get("rope_parameters") or {}) | implied,
    }


def _decoder(given: dict[str, Any], model_type: str) -> dict[str, Any]:
    return given | {"model_type": model_type, "rope_parameters": _ROPE | given["rope_parameters"]}
