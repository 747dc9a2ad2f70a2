"""The configs of a VoiceChat checkpoint, and the names of its parts.

`config.json` is NeMo's training config. A `Literal` marks a choice that the code is written for.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, yaml

# The language model's own repository, which has its sizes and its tokenizer.
TEXT_FOLDER = "tokenizer"
INPUT_RATE, FRAME_SAMPLES, FRAME_SECONDS = 16_000, 1280, 0.08

_Positive = Annotated[int, Meta(ge=1)]


class Flags:
    """The bits of the last code in a frame of the talker."""

    # The next step reads that this one made silence.
    SILENT = 1
    IN_TURN = 2
    # The call has `hush_between_turns`.
    HUSHES = 4


class LLMConfig(Struct, kw_only=True):
    """The defaults are those of Nemotron Nano 9B v2."""

    hybrid_override_pattern: Annotated[str, Meta(pattern=r"\A[M*-]+\Z")] = (
        "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"
    )
    vocab_size: _Positive = 131_072
    hidden_size: _Positive = 4480
    intermediate_size: _Positive = 15_680
    num_attention_heads: _Positive = 40
    num_key_value_heads: _Positive = 8
    head_dim: _Positive = 128
    mamba_num_heads: _Positive = 128
    mamba_head_dim: _Positive = 80
    ssm_state_size: _Positive = 128
    n_groups: _Positive = 8
    layer_norm_epsilon: float = 1e-5
    conv_kernel: Literal[4] = 4
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"
    sliding_window: None = None

    @property
    def mamba_width(self) -> int:
        return self.mamba_num_heads * self.mamba_head_dim

    @property
    def conv_width(self) -> int:
        return self.mamba_width + 2 * self.n_groups * self.ssm_state_size

    @property
    def state_shape(self) -> tuple[int, int]:
        """Per Mamba layer: its state, then the last inputs of its convolution."""
        size = self.mamba_width * self.ssm_state_size + (self.conv_kernel - 1) * self.conv_width
        return self.hybrid_override_pattern.count("M"), size


class MelConfig(Struct, kw_only=True):
    features: _Positive
    sample_rate: Literal[16_000] = 16_000
    n_fft: Literal[512] | None = None
    normalize: Literal["NA"] | None
    window_size: Annotated[float, Meta(ge=0.025, le=0.025)]


class ConformerConfig(Struct, kw_only=True):
    n_layers: _Positive
    d_model: _Positive
    n_heads: _Positive
    subsampling_conv_channels: _Positive
    conv_kernel_size: _Positive
    # Frames back and ahead. Of several such pairs the first is for inference.
    att_context_size: Annotated[list[int | list[int]], Meta(min_length=1)]
    ff_expansion_factor: _Positive = 4
    xscaling: bool = True
    use_bias: bool = True
    subsampling: Literal["dw_striding"]
    subsampling_factor: Literal[8]
    causal_downsampling: bool
    conv_context_size: Literal["causal"]
    conv_norm_type: Literal["layer_norm"]
    self_attention_model: Literal["rel_pos"] = "rel_pos"

    def __post_init__(self) -> None:
        if not (self.causal_downsampling and self._context[1:] == [0] and self._context[0] > 0):
            raise ValueError("the encoder must see a fixed span of the past, and nothing ahead")

    @property
    def window(self) -> int:
        """The frames that each attends to, itself included."""
        return self._context[0] + 1

    @property
    def _context(self) -> Any:
        first = self.att_context_size[0]
        return first if isinstance(first, list) else self.att_context_size


class PerceptionConfig(Struct):
    preprocessor: MelConfig
    encoder: ConformerConfig


class ListenerConfig(Struct, kw_only=True):
    perception: PerceptionConfig
    duplex_user_channel_weight: float = 1.0
    duplex_text_channel_weight: float = 1.0
    duplex_function_channel_weight: float = 1.0
    bos_token: str = "<s>"
    eos_token: str = "</s>"
    pad_token: str = "<SPECIAL_12>"
    fuse_method: Literal["add"] | None = None


class GemmaConfig(Struct, kw_only=True):
    """The defaults are those of transformers' Gemma 3 and T5Gemma, which the makers rely on."""

    hidden_size: _Positive
    intermediate_size: _Positive
    num_hidden_layers: _Positive
    num_attention_heads: _Positive
    num_key_value_heads: _Positive
    head_dim: Annotated[int, Meta(ge=2, le=256)]
    rms_norm_eps: float = 1e-6
    query_pre_attn_scalar: float = 256
    sliding_window: _Positive = 4096
    sliding_window_pattern: _Positive = 6
    rope_theta: float | None = None
    rope_local_base_freq: float = 10_000
    # Only T5Gemma applies it.
    attn_logit_softcapping: float | None = 50

    @property
    def padded_head_dim(self) -> int:
        """The least that FlashInfer has a kernel for."""
        return max(64, 1 << (self.head_dim - 1).bit_length())


class _SpellerBackbone(Struct):
    encoder: GemmaConfig


class _Speller(Struct):
    backbone_config: _SpellerBackbone
    backbone_type: Literal["t5gemma"] = "t5gemma"


class MixtureConfig(Struct, kw_only=True):
    intermediate_size: _Positive
    num_layers: _Positive
    num_predictions: _Positive
    low_rank: _Positive = 64
    min_log_std: float = -4.0
    eps: float = 1e-6


class TalkerConfig(Struct, kw_only=True):
    backbone_type: Literal["gemma3_text"]
    backbone_config: GemmaConfig
    cas_config: _Speller
    mog_head_config: MixtureConfig
    latent_size: _Positive
    codebook_size: _Positive
    num_quantizers: _Positive
    exponent: Annotated[float, Meta(gt=0)]


class CodecConfig(Struct, kw_only=True):
    latent_size: _Positive
    codebook_size: _Positive
    num_quantizers: _Positive
    n_fft: _Positive
    hop_length: _Positive
    base_hidden_size: _Positive
    channel_mult: list[_Positive]
    rates: list[_Positive]
    num_blocks: _Positive
    kernel_size: _Positive
    groups: Literal[1] = 1

    @property
    def frame_samples(self) -> int:
        return self.hop_length * math.prod(self.rates)

    @property
    def spectra_held(self) -> int:
        """How many of a frame's last spectra the next frame overlaps with."""
        return 2 * math.ceil((self.n_fft - self.hop_length) // 2 / self.hop_length)

    @property
    def state_size(self) -> int:
        channels = self.num_blocks * self.base_hidden_size * sum(self.channel_mult)
        return (self.kernel_size - 1) * channels + self.spectra_held * self.n_fft


class SpeakerConfig(Struct, kw_only=True):
    tts_config: TalkerConfig
    codec_config: CodecConfig
    inference_guidance_scale: Annotated[float, Meta(ge=0)] = 0.5
    # An integer is a top-k.
    inference_top_p_or_k: int | float = 0.8
    inference_noise_scale: float = 0.8
    inference_force_speech_silence_on_eos: bool = True


class _SpeechData(Struct):
    audio_prompt_duration: float
    target_sample_rate: _Positive


class _Listening(Struct):
    model: ListenerConfig


class _Speaking(Struct):
    model: SpeakerConfig
    data: _SpeechData


class _Halves(Struct):
    stt: _Listening
    speech_generation: _Speaking
    inference_speaker_name: str | None = None


class Config(Struct):
    model: _Halves

    def __post_init__(self) -> None:
        if self.speaker.codec_config.frame_samples != round(self.sample_rate * FRAME_SECONDS):
            raise ValueError("the codec's frames are not 80 ms long")

    @property
    def listener(self) -> ListenerConfig:
        return self.model.stt.model

    @property
    def speaker(self) -> SpeakerConfig:
        return self.model.speech_generation.model

    @property
    def voice(self) -> str:
        return self.model.inference_speaker_name or "Aria"

    @property
    def sample_rate(self) -> int:
        return self.model.speech_generation.data.target_sample_rate

    @property
    def voice_frames(self) -> int:
        seconds = self.model.speech_generation.data.audio_prompt_duration
        return int(seconds * self.sample_rate // self.speaker.codec_config.frame_samples)


def keys_beside(part: str) -> tuple[str, ...]:
    """What a node whose weights lie under `part` may leave unread."""
    groups = yaml.decode(Path(__file__).with_name("weight_names.yaml").read_bytes())
    return tuple(prefix for group in groups.values() for prefix in group if prefix != part)
